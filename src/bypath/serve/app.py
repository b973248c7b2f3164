"""The routes."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

import bypath
from bypath.checkpoint.tokenizer import template_texts, token_spellings
from bypath.engine.runtime import Runtime
from bypath.engine.saved_prefixes import SavedPrefixes
from bypath.errors import UsageError
from bypath.serve.answer import Services
from bypath.serve.completions import CompletionsAnswer
from bypath.serve.forms import ChatForm, CompletionForm
from bypath.serve.guard import MOST_BODY_BYTES, Guard
from bypath.serve.intake import Intake
from bypath.serve.jobs import Jobs
from bypath.serve.messages import MessagesAnswer, MessagesRequest
from bypath.serve.metrics import Metrics
from bypath.serve.origins import Sites
from bypath.serve.page import page_response
from bypath.serve.protocol import MOST_CHOICES, ChatRequest, CompletionRequest
from bypath.serve.refusals import ANTHROPIC_PATH, refuse
from bypath.serve.responses import ResponsesAnswer, ResponsesRequest

REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error in that API's form."}}


def build_app(
    runtime: Runtime,
    name: str,
    api_key: str | None,
    most_queued: int,
    origins: Sequence[str] = (),
    is_loopback: bool = True,
    saved: SavedPrefixes | None = None,
) -> FastAPI:
    """`name` is the model's own, beside its adapters'. The pages of `origins` may call it from a browser."""
    if name.casefold() in map(str.casefold, runtime.adapters.names):
        raise UsageError(f"The model and one of its adapters are both called {name}. Give the model another --name.")
    intake, jobs = Intake(runtime, most_queued, name), Jobs(runtime, most_queued, saved)
    metrics, spellings = Metrics(runtime.scheduler), token_spellings(intake.tokenizer)
    services = Services(name, runtime, jobs, metrics)
    limits = {"context": intake.context, "body_bytes": MOST_BODY_BYTES, "n": MOST_CHOICES, "queue": most_queued}
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "bypath", "limits": limits}
    card["has_chat_template"] = "default" in template_texts(runtime.folder)
    cards = {each.casefold(): card | {"id": each, "parent": name} for each in runtime.adapters.names}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with jobs.running():
            yield

    # FastAPI's own pages would load scripts from the internet.
    app = FastAPI(
        title="Bypath", version=bypath.__version__, lifespan=lifespan, docs_url=None, redoc_url=None, responses=REFUSALS
    )
    app.add_middleware(Guard, api_key=api_key, sites=Sites(origins, is_loopback), count=metrics.count_response)
    if origins:  # outside the guard, since a preflight has no key
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    for kind in (HTTPException, RequestValidationError, UsageError):
        app.add_exception_handler(kind, refuse)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatRequest) -> Response:
        choices = await run_in_threadpool(intake.chat, body)
        return CompletionsAnswer(ChatForm(services.model_of(choices), spellings, body), services, body, choices)

    @app.post("/v1/completions")
    async def complete(body: CompletionRequest) -> Response:
        choices, prompts = await run_in_threadpool(intake.completion, body)
        scorings = [each.scoring for each in prompts if each.scoring]
        return CompletionsAnswer(
            CompletionForm(services.model_of(choices), spellings, body, prompts), services, body, choices, scorings
        )

    @app.post("/v1/responses")
    async def responses(body: ResponsesRequest) -> Response:
        request = await run_in_threadpool(body.as_chat)
        return ResponsesAnswer(body, services, request, await run_in_threadpool(intake.chat, request))

    @app.post(ANTHROPIC_PATH)
    async def messages(body: MessagesRequest) -> Response:
        body.check_ends_with_the_user()
        request = await run_in_threadpool(body.as_chat)
        return MessagesAnswer(services, request, await run_in_threadpool(intake.chat, request))

    @app.post(f"{ANTHROPIC_PATH}/count_tokens")
    def count_tokens(body: MessagesRequest) -> dict[str, int]:
        return {"input_tokens": len(intake.chat_prompt(body.as_chat())[0])}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card, *cards.values()]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        return cards[expert.casefold()] if (expert := intake.expert_of(asked)) else card

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
