"""Who may use the server: the API key, and the checks that keep other sites' pages out."""

import hashlib
import hmac
import ipaddress
import re
import socket
from collections.abc import Iterable

from starlette.requests import HTTPConnection

from asr.serving.limits import Rejected
from common.io.console import log

KEY_PROTOCOL = "key."  # A browser can't give a WebSocket headers, so it offers this subprotocol, with the key in hex.

_HOST = re.compile(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<name>[^:]+))(?::\d+)?")


class Access:
    def __init__(self, key: str | None = None, hosts: Iterable[str] = ()) -> None:
        """`hosts` are names by which clients may address the server, besides the machine's own."""
        self.needs_key = key is not None
        self._digest = hashlib.sha256((key or "").encode()).digest()
        self._hosts = {_name_in(host) for host in ("localhost", socket.gethostname(), *hosts)} - {""}

    def warn_if_open(self, listener: socket.socket) -> None:
        address = listener.getsockname()[0]
        if not (self.needs_key or ipaddress.ip_address(address).is_loopback):
            log.warning(f"anyone who can reach {address} can use this server, since it has no key. Set $KEEL_API_KEY.")

    def check(self, connection: HTTPConnection) -> None:
        """Of a request or a WebSocket. The page and /health need no key."""
        host = connection.headers.get("host", "").lower()
        name = _name_in(host)
        # Another site can point its own name at this address, and its pages then count as of the same origin.
        if name not in self._hosts and not _is_address(name):
            message = f"This server is not known as {host!r:.100}. Use its address, or add the name to --allowed_hosts."
            raise Rejected(403, "host_not_allowed", message)
        origin = connection.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Rejected(403, "origin_not_allowed", f"A page of {origin!r:.100} can't use this server.")
        if connection.scope["path"].startswith("/v1/"):
            self.check_key(_key_of(connection))

    def check_key(self, given: bytes) -> None:
        """It compares digests, so the time that it takes tells neither the key's letters nor its length."""
        if self.needs_key and not hmac.compare_digest(hashlib.sha256(given).digest(), self._digest):
            message = "The API key is wrong." if given else "An API key is needed, as `Authorization: Bearer KEY`."
            raise Rejected(401, "invalid_api_key", message)


def _key_of(connection: HTTPConnection) -> bytes:
    for protocol in connection.scope.get("subprotocols", ()):
        if re.fullmatch(rf"{re.escape(KEY_PROTOCOL)}([0-9a-f]{{2}})+", protocol):
            return bytes.fromhex(protocol.removeprefix(KEY_PROTOCOL))
    scheme, _, key = connection.headers.get("authorization", "").partition(" ")
    return key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _name_in(host: str) -> str:
    """Without the port, or an IPv6 address's brackets."""
    parts = _HOST.fullmatch(host.lower())
    return (parts["ipv6"] or parts["name"]) if parts else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
