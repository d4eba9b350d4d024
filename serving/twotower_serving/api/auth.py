"""Who may call: with an API key whoever has it, and without one only programs on this machine."""

import hmac
import ipaddress
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_PRIVATE = ("/v1/", "/metrics")


@lru_cache(maxsize=16)
def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Auth:
    """ASGI middleware that refuses calls from other origins, hosts or keys."""

    app: ASGIApp
    api_key: str | None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self.app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host = headers.get(b"host", b"")
        # A page whose own name has been made to resolve to this machine still sends that name.
        if not self.api_key and not _names_loopback(host):
            return _no(403, "Call this server as localhost or 127.0.0.1, or give it an API key.")
        origin = headers.get(b"origin")
        if origin is not None and origin.partition(b"://")[2] != host:
            return _no(403, "A web page on another origin cannot call this server.")
        if self.api_key and scope["path"].startswith(_PRIVATE):
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
            if not hmac.compare_digest(key, self.api_key.encode()):
                return _no(401, "Send the API key as `Authorization: Bearer KEY`.")
        return None


@lru_cache(maxsize=16)
def _names_loopback(host: bytes) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host.decode()}").hostname or "")
    except ValueError:
        return False


def _no(status: int, detail: str) -> JSONResponse:
    challenge = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"detail": detail}, status, challenge)
