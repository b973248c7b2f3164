"""Every error leaves in the form of its API. None is logged with its message, which may quote a prompt."""

import json
import traceback
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from bypath.engine.sampling import SchemaError
from bypath.errors import log

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
ANTHROPIC_PATH = "/v1/messages"
ANTHROPIC_KINDS = KINDS | {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, HEADERS.get(status))
        self.param, self.code = param, code

    def body(self) -> dict[str, Any]:
        kind = KINDS.get(self.status_code, "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_KINDS.get(self.status_code, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.detail}}

    def response(self, path: str) -> Response:
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        # ASCII only, since a client can send half a surrogate pair, and UTF-8 cannot send it back.
        return Response(json.dumps(body), self.status_code, self.headers, "application/json")


def failure() -> Refusal:
    return Refusal(500, "The request failed inside the server. Its log has the cause.")


def failure_of(error: Exception) -> Refusal:
    """For a request that the engine failed. A schema can prove too complex in the middle of an answer."""
    if isinstance(error, SchemaError):
        return Refusal(400, str(error), "response_format")
    log_failure(error)
    return failure()


def log_failure(error: BaseException) -> None:
    log.error(f"A request failed with {type(error).__name__}:\n{''.join(traceback.format_tb(error.__traceback__))}")


async def refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, _no_route(request) if error.status_code in (404, 405) else error.detail)
        refusal.headers = error.headers
    else:
        refusal = _invalid(error) if isinstance(error, RequestValidationError) else Refusal(400, str(error))
    return refusal.response(request.scope["path"])


def _no_route(request: Request) -> str:
    routes = [f"{method} {route.path}" for route in request.app.routes for method in route.methods - {"HEAD"}]
    return f"This server has no route {request.method} {request.scope['path'][:200]}. It has {', '.join(routes)}."


def _invalid(error: RequestValidationError) -> Refusal:
    # Of a union's branches, the one that got furthest says most. One of another type altogether says least.
    fault = max(error.errors(), key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    _, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return Refusal(400, f"The body is not valid JSON: {fault['ctx']['error']}, at character {path[0]}.")
    if not path:
        return Refusal(400, "The body must be one JSON object, sent with Content-Type: application/json.")
    place = ".".join(str(part) for part in path if "[" not in str(part) and part not in ("str", "constrained-str"))
    place, param = place[:200] or str(path[0])[:200], str(path[0])[:200]
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"This server does not support {place}. Leave it out.", param, "unsupported_parameter")
    return Refusal(400, f"{place}: {fault['msg']}.", param, "invalid_value")
