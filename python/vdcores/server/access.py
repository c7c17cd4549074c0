"""Who may reach the server: API keys, and the Origin and Host that a browser cannot forge."""

import hmac

from starlette.datastructures import Headers

from vdcores.server.errors import Refusal
from vdcores.server.settings import Settings, address_of, host_name, is_loopback


class Access:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = [key.encode(errors="surrogateescape") for key in settings.api_keys]
        self._on_loopback = settings.host is not None and is_loopback(settings.host)

    def owner(self, headers: Headers) -> str | None:
        """Stands for the request's API key, or is None if it has no valid one."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for offered in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for number, key in enumerate(self._keys):
                if hmac.compare_digest(offered.encode("latin-1").strip(), key):
                    return str(number + 1)
        return None

    def require_key(self, headers: Headers) -> str:
        if (owner := self.owner(headers)) is None and self._keys:
            raise Refusal(401, "the API key is missing or wrong", headers={"www-authenticate": "Bearer"})
        return owner or ""

    def check_sender(self, headers: Headers) -> None:
        host, origin = headers.get("host"), headers.get("origin")
        if origin is not None and not {"*", origin} & set(self._settings.allowed_origins):
            # A page whose own name resolves to us has its name in both, so the name must be ours too.
            is_own = host is not None and origin in (f"http://{host}", f"https://{host}")
            if not (is_own and self._is_own_name(host_name(host or ""))):
                message = f"pages from {origin!r:.100} may not use this server; see --allowed-origins"
                raise Refusal(403, message, code="origin_not_allowed")
        if host is None or self._may_be_called(host_name(host)) or self.owner(headers):
            return
        remedy = "send a valid API key, or see" if self._keys else "see"
        message = f"this server does not answer to the Host {host!r:.100}; {remedy} --allowed-hosts"
        raise Refusal(403, message, code="host_not_allowed")

    def _is_own_name(self, name: str) -> bool:
        return is_loopback(name) or name in self._settings.allowed_hosts

    def _may_be_called(self, name: str) -> bool:
        allowed = self._settings.allowed_hosts
        if self._is_own_name(name) or "*" in allowed:
            return True
        return not self._on_loopback and (not allowed or address_of(name) is not None)
