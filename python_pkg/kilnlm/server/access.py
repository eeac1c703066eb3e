"""Who may use the server."""

import hmac
import re
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kilnlm.errors import KilnError
from kilnlm.server.errors import ApiError

NAME = r"\[[0-9a-f:.]+\]|[a-z0-9_.-]+"
HOST = re.compile(rf"({NAME})(:\d+)?")
ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://{HOST.pattern}")
# A browser leaves these out of an origin.
DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class Access:
    """`hosts` are further names of this server, and `origins` the other sites whose pages may call it."""

    def __init__(self, api_key: str | None = None, hosts: Iterable[str] = (), origins: Iterable[str] = ()) -> None:
        self.api_key = None if api_key is None else api_key.strip()
        self.hosts = {host.lower() for host in hosts}
        self.origins = {DEFAULT_PORT.sub(r"\1\2", origin.lower().removesuffix("/")) for origin in origins}
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise KilnError("The API key must be printable ASCII with no spaces, and not empty.")
        for host in self.hosts:
            if not re.fullmatch(NAME, host):
                raise KilnError(f"--allow-host takes a name with no port, such as llm.example.com, not {host!r}.")
        for origin in self.origins:
            if not ORIGIN.fullmatch(origin):
                raise KilnError(f"--allow-origin takes one origin, such as http://localhost:3000, not {origin!r}.")

    def check_caller(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        # Where another program does the listening, nothing else holds it to this machine.
        if not self.api_key and scope.get("client") and not is_loopback(scope["client"][0]):
            return ApiError(403, "A server with no API key answers only its own machine.", "client_not_allowed")
        if not self._is_ours(host):
            message = f"This server does not go by the name {host!r}. Start it with --allow-host to add a name."
            return ApiError(403, message, "host_not_allowed")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}", *self.origins):
            message = f"Pages from {origin!r} may not call this server. Start it with --allow-origin to let them."
            return ApiError(403, message, "origin_not_allowed")
        return None

    def check_key(self, scope: Scope) -> ApiError | None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        if not self.api_key or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), self.api_key.encode())
        ):
            return None
        return ApiError(401, "The API key is missing or wrong. Send `Authorization: Bearer KEY`.", "invalid_api_key")

    def _is_ours(self, host: str) -> bool:
        """Any site can point a name of its own at this machine. It cannot do that with an address."""
        if not (match := HOST.fullmatch(host)):
            return False
        name = match[1].strip("[]")
        return match[1] in self.hosts or is_loopback(name) or bool(self.api_key and as_address(name))


class Gate:
    """Middleware that adds nothing to the path of a reply's chunks."""

    def __init__(self, app: ASGIApp, check: Callable[[Scope], ApiError | None]) -> None:
        self._app, self._check = app, check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check(scope) if scope["type"] == "http" else None
        await (error.response() if error else self._app)(scope, receive, send)


def as_address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host.lower() == "localhost"
