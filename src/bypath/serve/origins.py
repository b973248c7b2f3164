"""Which web pages may use the server. A browser names the page in the Origin header, and other clients send none."""

import re

from starlette.datastructures import Headers

from bypath.errors import UsageError

ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?")


def named_origin(text: str) -> str:
    """As a browser would send it."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if not ORIGIN.fullmatch(origin):
        raise UsageError(
            f"--allow-origin takes one site's scheme and host, such as http://localhost:3000, not {text!r}."
        )
    return origin


def is_foreign(headers: Headers) -> bool:
    """Whether a page that a loopback server did not serve is asking.

    Agreeing with Host is not enough, since any site can point its own name at this machine.
    """
    origin, host = headers.get("origin"), headers.get("host", "")
    return origin is not None and not (origin == f"http://{host}" and LOOPBACK_HOST.fullmatch(host))
