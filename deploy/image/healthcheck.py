"""The image's HEALTHCHECK command. It runs every few seconds, so it keeps its imports minimal."""

import os
import sys
from http.client import HTTPConnection

from knnserve_app.server.platforms.environment import detect_platform, get_default_port

host = os.environ.get("KNNSERVE_HOST", "127.0.0.1")
# A server bound to a wildcard address is reachable on the loopback address.
host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
# A Docker link or Kubernetes Service named knnserve sets KNNSERVE_PORT to "tcp://...". The server
# ignores such a value, so the health check does too.
port = os.environ.get("KNNSERVE_PORT", "")
if not port.isdigit():
    platform = os.environ.get("KNNSERVE_PLATFORM", "auto")
    port = get_default_port(detect_platform() if platform == "auto" else platform)
connection = HTTPConnection(host, int(port), timeout=4)
try:
    connection.request("GET", "/health/ready")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"no response from /health/ready on {host} port {port}: {error}")
if status != 200:
    sys.exit(f"not ready: expected status 200 from /health/ready, found {status}")
