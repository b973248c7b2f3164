"""What every request passes first: the API key or the check on its site, the limit on its body, and the log."""

import asyncio
import hmac
import time
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bypath.errors import log
from bypath.serve.origins import Sites
from bypath.serve.refusals import Refusal, failure, log_failure

MOST_BODY_BYTES = 2**21
STALL_SECONDS = 30  # for which a client may send no more of its body, or read no more of its answer
KEYLESS_PATHS = ("/", "/health")  # the page holds nothing, and asks for the key


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, sites: Sites, count: Callable[[int], None]) -> None:
        """`count` gets each response's status."""
        self.sites = sites
        self.app, self.key, self.count = app, None if api_key is None else api_key.encode(), count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, received, has_more, status = Headers(scope=scope), 0, True, 0
        path, began = scope["path"], time.perf_counter()

        async def limited() -> Message:
            nonlocal received, has_more
            _check_size(int(headers.get("content-length", 0)))
            try:
                async with asyncio.timeout(STALL_SECONDS if has_more else None):
                    message = await receive()
            except TimeoutError as error:
                raise Refusal(408, f"No more of the body came for {STALL_SECONDS} seconds.") from error
            received, has_more = received + len(message.get("body", b"")), message.get("more_body", False)
            _check_size(received)
            return message

        async def counted(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                self.count(status := message["status"])
            await send(message)

        try:
            refusal = self._refusal(path, headers)
            await (refusal.response(path)(scope, receive, counted) if refusal else self.app(scope, limited, counted))
        except Exception as error:  # uvicorn would log its message
            log_failure(error)
            if not status:
                await failure().response(path)(scope, receive, counted)
        finally:
            _log_request(scope, status, time.perf_counter() - began)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        if self.key is None:
            return self.sites.refusal(headers)
        if path not in KEYLESS_PATHS and not self._is_allowed(headers):
            return Refusal(
                401, "Send this server's API key as Authorization: Bearer KEY, or as x-api-key.", code="invalid_api_key"
            )
        return None

    def _is_allowed(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        keys = [key if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        return any(hmac.compare_digest(each.encode("latin-1").strip(), self.key or b"") for each in keys)


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    """A client's own words may be a prompt, so the path is that of the route, and an unknown one is left out."""
    line = f"{scope['method'][:8]} {getattr(scope.get('route'), 'path', '-')} {status or 'closed'} {seconds:.2f} s"
    if "counts" in scope:
        line += ", {0.prompt:,} tokens in ({0.cached:,} cached), {0.generated:,} out".format(scope["counts"]())
    log.info(line)


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(413, f"The body is past the limit of {MOST_BODY_BYTES:,} bytes.", code="request_too_large")
