"""What every request passes first: the API key or the check on its site, and the limit on its body."""

import asyncio
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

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
        headers, received, has_more, started = Headers(scope=scope), 0, True, False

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
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self.count(message["status"])
            await send(message)

        if refusal := self._refusal(scope["path"], headers):
            return await refusal.response()(scope, receive, counted)
        try:
            await self.app(scope, limited, counted)
        except Exception as error:  # uvicorn would log its message
            log_failure(error)
            if not started:
                await failure().response()(scope, receive, counted)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        if self.key is None:
            return self.sites.refusal(headers)
        if path not in KEYLESS_PATHS and not self._is_allowed(headers.get("authorization", "")):
            return Refusal(401, "Send this server's API key as Authorization: Bearer KEY.", code="invalid_api_key")
        return None

    def _is_allowed(self, authorization: str) -> bool:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        return hmac.compare_digest(key.strip(), self.key or b"") and scheme.lower() == b"bearer"


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(413, f"The body is past the limit of {MOST_BODY_BYTES:,} bytes.", code="request_too_large")
