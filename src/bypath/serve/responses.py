"""OpenAI's Responses API, over a chat. Nothing is stored, so a request carries its whole conversation."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from bypath.serve.blocks import (
    Block,
    BlockAnswer,
    add_call,
    add_text,
    assistant_turn,
    chat_request,
    function_tool,
    text_of,
)
from bypath.serve.forms import Json
from bypath.serve.protocol import MOST_MESSAGES, ChatRequest, Strict
from bypath.serve.refusals import Refusal

SAME_FIELDS = ("model", "stream", "temperature", "top_p", "parallel_tool_calls")
SCOPE_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
ECHOED_FIELDS = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p")
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class Reasoning(Strict):
    effort: str | None = None
    # The reasoning itself is returned, in place of a summary.
    summary: str | None = None
    generate_summary: str | None = None


class TextFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    name: str = ""
    description: str = ""
    value: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = True  # a schema is always enforced


class Text(Strict):
    format: TextFormat | None = None
    verbosity: str | None = None


class ResponsesRequest(Strict):
    input: str | Annotated[list[dict[str, Any]], Field(max_length=MOST_MESSAGES, fail_fast=True)]
    instructions: str | None = None
    model: str | None = None
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=1, le=2**31)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    # These need a server that stores responses.
    previous_response_id: Any = None
    conversation: Any = None
    background: Literal[False] = False

    # These change nothing.
    include: Annotated[list[Literal["reasoning.encrypted_content"]], Field(fail_fast=True)] = []
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    store: bool = False
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}
    stream_options: dict[str, Any] = {}
    service_tier: str = "auto"
    prompt_cache_retention: str | None = None
    prompt_cache_options: dict[str, Any] = {}

    def as_chat(self) -> ChatRequest:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                message = (
                    f"This server stores nothing, so it cannot follow {name}. Send the whole conversation in input."
                )
                raise Refusal(400, message, name, "unsupported_parameter")
        # Codex always offers a search. A model that may choose its tools is free never to choose that one.
        tools = [tool for tool in self.tools if not str(tool.get("type")).startswith("web_search")]
        if other := next((tool for tool in tools if tool.get("type") != "function"), None):
            raise Refusal(400, f"This server has only function tools, not {str(other.get('type'))[:40]}.", "tools")
        choice, wanted = self.tool_choice, self.text.format
        schema = {"schema": wanted.value} if wanted and wanted.value is not None else None
        return chat_request(
            **{name: getattr(self, name) for name in (*SAME_FIELDS, *SCOPE_FIELDS)},
            messages=self._messages(),
            max_tokens=self.max_output_tokens,
            tools=[function_tool(tool, "parameters") for tool in tools],
            tool_choice=choice if isinstance(choice, str) else {"type": "function", "function": choice},
            reasoning_effort=self.reasoning.effort,
            response_format=wanted and {"type": wanted.type, "json_schema": schema},
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items: list[Json] = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        for item in items:
            kind = item.get("type") or "message"
            if kind == "message" and item.get("role") == "assistant":
                add_text(assistant_turn(messages), "content", text_of(item.get("content"), "input"))
            elif kind == "message":
                messages.append({"role": item.get("role"), "content": text_of(item.get("content"), "input")})
            elif kind == "reasoning":
                text = text_of(item.get("content") or item.get("summary"), "input")
                add_text(assistant_turn(messages), "reasoning_content", text)
            elif kind == "function_call":
                add_call(assistant_turn(messages), item.get("call_id"), item.get("name"), item.get("arguments"))
            elif kind == "function_call_output":
                text = text_of(item.get("output"), "input")
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": text})
            else:
                raise Refusal(
                    400, f"input holds an item of the type {str(kind)[:40]}, which this server lacks.", "input"
                )
        return messages


class ResponsesAnswer(BlockAnswer):
    def __init__(self, given: ResponsesRequest, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._numbers = count()
        self._head = {
            **{"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time())},
            **{name: getattr(given, name) for name in (*ECHOED_FIELDS, "tools", "tool_choice")},
            **{"model": self.model, "store": False, "error": None, "incomplete_details": None},
        }

    def first_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._unfinished_body())
        yield self.keep_alive()

    def keep_alive(self) -> Json:
        """An event, since some clients count no comment as a sign of life."""
        return self._event("in_progress", response=self._unfinished_body())

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=_item(block, is_done=False))
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def grown(self, block: Block, piece: str) -> Json:
        return self._event(f"{EVENT_STEMS[block.kind]}.delta", **_place(block), delta=piece, logprobs=[])

    def closed(self, block: Block) -> Iterator[Json]:
        whole = (
            {"arguments": block.text, "name": block.call["function"]["name"]} if block.call else {"text": block.text}
        )
        yield self._event(f"{EVENT_STEMS[block.kind]}.done", **_place(block), **whole, logprobs=[])
        if block.kind != "call":
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def last_events(self) -> Iterator[Json]:
        body = self.finished_body()
        yield self._event(body["status"], response=body)

    def error_event(self, refusal: Refusal) -> Json:
        error = {"code": "server_error" if refusal.status_code >= 500 else "invalid_prompt", "message": refusal.detail}
        return self._event("failed", response=self._unfinished_body() | {"status": "failed", "error": error})

    def finished_body(self) -> Json:
        read, cached, made, reasoning = self.counts()
        usage: Json = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": reasoning}
        body = self._head | {"status": "completed", "output": [*map(_item, self.blocks)], "usage": usage}
        is_cut = self.choices[0].finish_reason == "length"
        return (
            body | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if is_cut else body
        )

    def _unfinished_body(self) -> Json:
        return self._head | {"status": "in_progress", "output": [], "usage": None}

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return f"{ID_PREFIXES[block.kind]}_{block.key}"


def _place(block: Block) -> Json:
    return {"item_id": _id(block), "output_index": block.index} | ({} if block.call else {"content_index": 0})


def _part(block: Block) -> Json:
    return {"type": EVENT_STEMS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _item(block: Block, is_done: bool = True) -> Json:
    item = {"id": _id(block), "status": "completed" if is_done else "in_progress"}
    if block.call:
        call = {"call_id": block.call["id"], "name": block.call["function"]["name"], "arguments": block.text}
        return item | {"type": "function_call"} | call
    own: Json = (
        {"type": "message", "role": "assistant"} if block.kind == "text" else {"type": "reasoning", "summary": []}
    )
    return item | own | {"content": [_part(block)] * is_done}
