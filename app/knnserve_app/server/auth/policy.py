"""The access policy, shared by HTTP and gRPC."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hmac import compare_digest

from knnserve.errors import KnnserveError
from knnserve_app.server.auth.local_requests import can_identify_peer_user, is_loopback
from knnserve_app.server.errors import RequestError
from knnserve_app.server.platforms.environment import PLATFORM_NAMES, PREDICTION_PATHS
from knnserve_app.server.settings import Settings

_REMEDIES = "Set KNNSERVE_API_KEY to require a key, or pass --allow-anonymous to allow any client."


@dataclass(frozen=True)
class AccessLevel:
    """The models that a client may access, and whether it may write their rows."""

    can_access_private: bool
    can_access_public: bool
    can_write: bool = False

    def build_access_error(self) -> RequestError:
        """Return the 401 or 403 error for a client that may access no model."""
        if self.can_access_public:
            message = (
                "this model accepts only direct, same-origin requests from the user and machine "
                f"that run the server. {_REMEDIES}"
            )
            return RequestError(403, "forbidden", message)
        return _create_unauthorized_error("a valid key")


WRITE_ACCESS = AccessLevel(can_access_private=True, can_access_public=True, can_write=True)
FULL_ACCESS = AccessLevel(can_access_private=True, can_access_public=True)
PUBLIC_ACCESS = AccessLevel(can_access_private=False, can_access_public=True)
NO_ACCESS = AccessLevel(can_access_private=False, can_access_public=False)


class AccessPolicy:
    """Grants an access level by API key or, if no key is set, by whether a request is local."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = [key.get_secret_value().encode() for key in settings.api_key or ()]
        self._write_keys = [key.get_secret_value().encode() for key in settings.write_key or ()]
        #: Whether access depends on `is_local`. If it does not, callers may skip that check.
        self.is_local_only = not self._keys and not settings.allow_anonymous
        #: The route that needs no key, because the platform has authenticated its callers.
        self.trusted_path = PREDICTION_PATHS[settings.platform] if settings.trust_platform else None

    @cached_property
    def _can_identify_peer_user(self) -> bool:
        return can_identify_peer_user()

    def check_model_exposure(self, *, is_public: bool) -> None:
        """Raise KnnserveError if the settings would expose a private model without a key."""
        settings = self._settings
        if is_public or not self.is_local_only or self.trusted_path:
            return
        if settings.platform in PLATFORM_NAMES and not is_loopback(settings.host):
            raise KnnserveError(
                "this model's responses reveal its rows, so it needs authentication. "
                + self.format_platform_advice()
            )
        if not is_loopback(settings.host):
            exposing_option = f"--host {settings.host}"
        elif settings.root_path:
            exposing_option = "--root-path"
        elif "*" in settings.cors_origin:
            exposing_option = "--cors-origin *"
        elif self._can_identify_peer_user:
            return
        else:
            raise KnnserveError(
                "this system does not report which user opened a connection (that needs Linux's "
                "sock_diag, which macOS and sandboxes such as gVisor lack), so any local user "
                f"could query this model, whose responses reveal its rows. {_REMEDIES}"
            )
        raise KnnserveError(
            f"{exposing_option} would expose this model to other users, and its responses reveal "
            f"its rows. {_REMEDIES}"
        )

    def format_platform_advice(self) -> str:
        """Return the instruction for serving a model behind the platform's authentication."""
        return (
            f"{PLATFORM_NAMES[self._settings.platform]} authenticates its callers and does not "
            "forward KNNSERVE_API_KEY. Set KNNSERVE_TRUST_PLATFORM=true to accept its prediction "
            "requests without a key."
        )

    def authenticate_request(self, authorization: bytes, *, is_local: bool) -> AccessLevel:
        """Return the access level for an Authorization header, which is empty if it is absent."""
        if self._write_keys and _has_valid_token(authorization, self._write_keys):
            return WRITE_ACCESS
        if not self._keys:
            return FULL_ACCESS if is_local or not self.is_local_only else PUBLIC_ACCESS
        return FULL_ACCESS if _has_valid_token(authorization, self._keys) else NO_ACCESS

    def build_write_access_error(self) -> RequestError:
        """Return the 401 or 403 error for a client that may read a model, but has no write key."""
        if self._keys:
            return create_read_only_key_error()
        return _create_unauthorized_error("a key from KNNSERVE_WRITE_KEY")


def _has_valid_token(authorization: bytes, keys: Sequence[bytes]) -> bool:
    scheme, _, token = authorization.partition(b" ")
    token, is_valid_token = token.strip(), False
    # Every key is compared, so that the time taken does not reveal which one matched.
    for key in keys:
        is_valid_token |= compare_digest(token, key)
    return is_valid_token and scheme.lower() == b"bearer"


def _create_unauthorized_error(expected_key: str) -> RequestError:
    message = f"expected {expected_key}. Send the header Authorization: Bearer KEY."
    loc, headers = ["header", "authorization"], {"WWW-Authenticate": "Bearer"}
    return RequestError(401, "unauthorized", message, loc, headers)


def create_read_only_key_error() -> RequestError:
    message = "expected a key from KNNSERVE_WRITE_KEY, found a read-only key."
    return RequestError(403, "forbidden", message, ["header", "authorization"])
