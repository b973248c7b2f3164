"""Which web pages may use a server that has no key, and so is guarded only by who can reach it.

A browser names the page in the Origin header, but sends none with a GET to the page's own site. Any site can point its
own name at this machine, so the name in the Host header is checked too.
"""

import ipaddress
import re
import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers

from bypath.errors import UsageError
from bypath.serve.refusals import Refusal

ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
HOST = re.compile(r"(?:\[(.+)\]|([^:]+?)\.?)(?::\d*)?")
# No site on the internet can own these names.
LOOPBACK_NAME = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal")
PRIVATE_NAME = re.compile(r"[^.]+|.+\.(local|localhost|internal|home\.arpa)")


def named_origin(text: str) -> str:
    """As a browser would send it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if not ORIGIN.fullmatch(origin):
        raise UsageError(
            f"--allow-origin takes one site's scheme and host, such as http://localhost:3000, not {text!r}."
        )
    return origin


@dataclass(frozen=True)
class Sites:
    origins: Collection[str]  # those of --allow-origin, whose hosts are then this server's names too
    is_loopback: bool

    def refusal(self, headers: Headers) -> Refusal | None:
        origin, host = headers.get("origin"), headers.get("host", "localhost").lower()
        if not self._is_own_name(host):
            message = "This server has no key, and so answers only to its own names. Start it with a key, or with "
            return Refusal(403, f"{message}--allow-origin http://{host[:200]}", code="host_not_allowed")
        if origin not in (None, f"http://{host}", *self.origins):
            message = (
                "Pages of other sites may not use this server. Start it with --allow-origin and this page's origin."
            )
            return Refusal(403, message, code="origin_not_allowed")
        return None

    def _is_own_name(self, host: str) -> bool:
        name = _name_in(host)
        with suppress(ValueError):
            return bool(ipaddress.ip_address(name))
        named = {socket.gethostname().lower(), *(_name_in(each.partition("://")[2]) for each in self.origins)}
        return name in named or bool((LOOPBACK_NAME if self.is_loopback else PRIVATE_NAME).fullmatch(name))


def _name_in(host: str) -> str:
    found = HOST.fullmatch(host)
    return found[1] or found[2] if found else "?."
