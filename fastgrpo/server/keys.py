"""Says who may call, and where each call goes."""

import hashlib
import ipaddress
import secrets
from urllib.parse import urlsplit

from fastgrpo.server.calls import ApiError, Responder


def wrong_key() -> ApiError:
    message = (
        "The API key is missing, wrong, or that of an episode that has ended. "
        "Send the present one as `Authorization: Bearer KEY`."
    )
    return ApiError(message, status=401, code="invalid_api_key")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Keys:
    """Only digests are compared, so the time that a refusal takes tells nothing of a key."""

    def __init__(self, without_a_key: Responder | None = None) -> None:
        self._without_a_key = without_a_key
        self._responders: dict[bytes, Responder] = {}

    def add(self, responder: Responder, key: str | None = None) -> str:
        key = key or f"sk-{secrets.token_urlsafe(24)}"
        self._responders[_digest(key)] = responder
        return key

    def remove(self, key: str) -> None:
        del self._responders[_digest(key)]

    def responder(self, key: str, host_header: str) -> Responder:
        if self._without_a_key:
            _check_host(host_header)
            return self._without_a_key
        found = self._responders.get(_digest(key))
        if found is None:
            raise wrong_key()
        return found


def _check_host(header: str) -> None:
    """A web page could reach the loopback address by a name of its own, and so could a tunnel."""
    try:
        host = urlsplit(f"//{header}").hostname or ""
    except ValueError:
        host = ""
    if not is_loopback(host):
        message = "Without a key, this server answers only to localhost. Start it with a key."
        raise ApiError(message, status=403)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
