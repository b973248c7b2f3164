"""What every request passes first: the API key, and the limit on its body."""

import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bypath.serve.refusals import Refusal, failure, log_failure

MOST_BODY_BYTES = 2**21


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, count: Callable[[int], None]) -> None:
        """`count` gets each response's status."""
        self.app, self.key, self.count = app, None if api_key is None else api_key.encode(), count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers, received, started = Headers(scope=scope), 0, False

        async def limited() -> Message:
            nonlocal received
            _check_size(int(headers.get("content-length", 0)))
            message = await receive()
            received += len(message.get("body", b""))
            _check_size(received)
            return message

        async def counted(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                self.count(message["status"])
            await send(message)

        if scope["path"] != "/health" and not self._is_allowed(headers.get("authorization", "")):
            refusal = Refusal(401, "Send this server's API key as Authorization: Bearer KEY.", code="invalid_api_key")
            return await refusal.response()(scope, receive, counted)
        try:
            await self.app(scope, limited, counted)
        except Exception as error:  # uvicorn would log its message
            log_failure(error)
            if not started:
                await failure().response()(scope, receive, counted)

    def _is_allowed(self, authorization: str) -> bool:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        return self.key is None or (hmac.compare_digest(key.strip(), self.key) and scheme.lower() == b"bearer")


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(413, f"The body is past the limit of {MOST_BODY_BYTES:,} bytes.", code="request_too_large")
