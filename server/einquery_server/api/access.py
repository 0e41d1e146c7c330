"""Who may do what: bearer tokens, and, where there are none, keeping other sites' pages out."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping

from pydantic import SecretStr

from einquery_server.errors import RequestError
from einquery_server.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._full = _digest(settings.token)
        self._read = _digest(settings.read_token)
        self._hosts = {name.lower() for name in ("localhost", settings.host, *settings.allowed_hosts)}

    def is_read_only(self, authorization: str | None) -> bool:
        """Whether this Authorization header allows only reading. Raises if it allows nothing."""
        if self._full is None:
            return False
        scheme, _, token = (authorization or "").partition(" ")
        if scheme.lower() != "bearer":
            raise RequestError("unauthorized", "this server needs a token, as `Authorization: Bearer TOKEN`", 401)
        # Digests are all one length, so the time taken tells nothing of a token's length either.
        offered = hashlib.sha256(token.strip().encode(errors="replace")).digest()
        full = hmac.compare_digest(offered, self._full)
        read = hmac.compare_digest(offered, self._read or bytes(len(offered)))
        if not (full or read):
            raise RequestError("unauthorized", "the token is wrong", 401)
        return not full

    def check_site(self, headers: Mapping[str, str]) -> None:
        """Refuse what a browser sends for another site. With a token there is no need: no page can supply it."""
        if self._full is not None:
            return
        host = headers.get("host", "localhost").lower()
        name = re.sub(r":\d*$", "", host)
        # A site can point its own name at this machine, and then passes as the same origin. It cannot be an address.
        if name not in self._hosts and not _is_address(name):
            message = f"this server has no token, so it does not answer to the name {name!r}; see --allowed-hosts"
            raise RequestError("forbidden_host", message, 403)
        origin = headers.get("origin")
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        if foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
            raise RequestError("forbidden_origin", "a page from another site may not use this server", 403)


def require_write(read_only: bool) -> None:
    if read_only:
        raise RequestError("read_only", "this token allows only reading", 403)


def _digest(token: SecretStr | None) -> bytes | None:
    return None if token is None else hashlib.sha256(token.get_secret_value().encode()).digest()


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True
