"""Detection of local requests: from this user and machine, without a proxy or a foreign origin."""

import os
import re
import socket
import struct
import sys
from collections.abc import Collection, Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

#: A host and a port.
SocketAddress = tuple[str, int]

_FORWARDING_HEADER_PATTERN = re.compile(
    rb"^(forwarded|via|x-forwarded.*|x-original-.*|x-envoy-.*|.*(real|client|connecting)-ip)$"
)
# From linux/netlink.h and linux/inet_diag.h; see sock_diag(7).
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_NETLINK_HEADER = struct.Struct("=IHH8x")  # length, type, flags
# family, protocol, states, ports, hosts, cookie
_DIAG_REQUEST = struct.Struct("=BB2xI4s16s16s4x8s")
_DIAG_REPLY = struct.Struct("=xB62xII")  # state, user, inode
_TCP_LISTEN = 10
_PROBE_TIMEOUT_SECONDS = 5


def is_trusted_local_peer(client: SocketAddress, server: SocketAddress) -> bool:
    """Return whether the kernel confirms a loopback connection from this user or from root."""
    if sys.platform != "linux" or not is_loopback(client[0]):
        return False
    return _query_socket_uid(client, server) in (0, os.geteuid())


def can_identify_peer_user() -> bool:
    """Return whether `is_trusted_local_peer` accepts a connection from this process to itself."""
    try:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname(), _PROBE_TIMEOUT_SECONDS) as client,
        ):
            return is_trusted_local_peer(client.getsockname(), listener.getsockname())
    except OSError:
        return False


def _query_socket_uid(client: SocketAddress, server: SocketAddress) -> int | None:
    """Return the UID that owns the client's socket, or None if the kernel does not report it."""
    client_ip, server_ip = _parse_ip_address(client[0]), _parse_ip_address(server[0])
    family = socket.AF_INET if client_ip.version == 4 else socket.AF_INET6
    ports = struct.pack("!HH", client[1], server[1])
    any_state, any_cookie = 2**32 - 1, b"\xff" * 8
    request = _DIAG_REQUEST.pack(
        family, socket.IPPROTO_TCP, any_state, ports, client_ip.packed, server_ip.packed, any_cookie
    )
    header = _NETLINK_HEADER.pack(
        _NETLINK_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    )
    try:
        with socket.socket(
            socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG
        ) as netlink_socket:
            netlink_socket.send(header + request)
            reply = netlink_socket.recv(1024, socket.MSG_DONTWAIT)
    except OSError:
        return None
    if _NETLINK_HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    state, uid, inode = _DIAG_REPLY.unpack_from(reply, _NETLINK_HEADER.size)
    # A closed socket has no inode and is reported with UID 0, so it must not count as root's.
    return uid if inode and state != _TCP_LISTEN else None


def is_direct_request(
    headers: Mapping[bytes, bytes], http_version: str, origins: Collection[str]
) -> bool:
    """Return whether the headers indicate neither a proxy nor a foreign origin.

    The service's own origin and those in `origins` are not foreign.
    """
    host = headers.get(b"host", b"").lower()
    origin = headers.get(b"origin", b"http://" + host).lower()
    return (
        _is_loopback_host_header(host)
        and (origin == b"http://" + host or origin.decode("latin-1") in origins)
        and not any(map(_is_forwarding_header, headers))
        # This identifies a bare proxy_pass before nginx 1.29.7. Later versions send no indicator.
        and (http_version, headers.get(b"connection")) != ("1.0", b"close")
    )


@lru_cache(maxsize=256)
def _is_forwarding_header(header: bytes) -> bool:
    return _FORWARDING_HEADER_PATTERN.match(header) is not None


@lru_cache(maxsize=64)
def _is_loopback_host_header(host: bytes) -> bool:
    """Return whether a Host header names a loopback address, which prevents DNS rebinding."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+))(?::\d+)?", host.decode("latin-1"))
    return match is not None and is_loopback(match[1] or match[2])


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    """Return whether `name` is "localhost" or a loopback IP address."""
    try:
        return _parse_ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


@lru_cache(maxsize=64)
def _parse_ip_address(host: str) -> IPv4Address | IPv6Address:
    """Parse an IP address, converting an IPv4-mapped IPv6 address to IPv4."""
    address = ip_address(host)
    return (address.ipv4_mapped if isinstance(address, IPv6Address) else None) or address
