"""Anthropic's Messages API, over a chat."""

import re
import uuid
from collections.abc import Iterator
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
from bypath.serve.protocol import MOST_MESSAGES, MOST_STOPS, ChatRequest, StopString, Strict
from bypath.serve.refusals import Refusal
from bypath.serve.sending import Verbatim

Blocks = str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]
TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
DELTAS = {"reasoning": ("thinking_delta", "thinking"), "text": ("text_delta", "text")}
DELTAS["call"] = ("input_json_delta", "partial_json")
# Claude Code starts with this. It changes with each request, so no prefix would ever be reused.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
SIGNATURE = "unsigned"  # clients send reasoning back only if it has one


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(Strict):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    format: OutputFormat | None = None
    effort: str | None = None


class Metadata(Strict):
    user_id: str | None = None


class MessagesRequest(Strict):
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)]
    system: Blocks = ""
    model: str | None = None
    stream: bool = False
    max_tokens: Annotated[int, Field(ge=0, le=2**31)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: Annotated[list[StopString], Field(max_length=MOST_STOPS)] = []
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older spelling of output_config.format
    metadata: Metadata = Metadata()
    cache_salt: str | None = None

    # These change nothing. Every prompt is cached, and the template decides which reasoning stays.
    cache_control: dict[str, Any] = {}
    context_management: dict[str, Any] = {}
    service_tier: str = "auto"

    def as_chat(self) -> ChatRequest:
        if other := next((tool for tool in self.tools if tool.get("type") not in (None, "custom")), None):
            raise Refusal(400, f"This server has only the client's own tools, not {str(other['type'])[:40]}.", "tools")
        choice, wanted, effort = (
            self.tool_choice,
            self.output_config.format or self.output_format,
            self.output_config.effort,
        )
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "default"
        return chat_request(
            **{
                name: getattr(self, name) for name in ("model", "stream", "max_tokens", "temperature", "top_p", "top_k")
            },
            messages=self._messages(),
            stop=self.stop_sequences,
            tools=[function_tool(tool, "input_schema") for tool in self.tools],
            tool_choice=TOOL_CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}},
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=effort,
            thinking_token_budget=self.thinking and self.thinking.budget_tokens,
            response_format=wanted and {"type": "json_schema", "json_schema": {"schema": wanted.value}},
            user=self.metadata.user_id,
            cache_salt=self.cache_salt,
        )

    def _messages(self) -> list[Json]:
        system = BILLING_LINE.sub("", text_of(self.system, "system"))
        messages: list[Json] = [{"role": "system", "content": system}] if system else []
        for turn in self.messages:
            for block in [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content:
                if (kind := block.get("type")) == "tool_result":
                    text = "Error: " * bool(block.get("is_error")) + text_of(block.get("content"), "messages")
                    messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text})
                elif kind == "tool_use":
                    add_call(assistant_turn(messages), block.get("id"), block.get("name"), block.get("input"))
                elif kind in ("thinking", "redacted_thinking"):
                    add_text(assistant_turn(messages), "reasoning_content", text_of(block.get("thinking"), "messages"))
                else:
                    if not messages or messages[-1]["role"] != turn.role:
                        messages.append({"role": turn.role, "content": ""})
                    add_text(messages[-1], "content", text_of(block, "messages"))
        return messages

    def check_ends_with_the_user(self) -> None:
        if self.messages[-1].role == "assistant":
            raise Refusal(400, "This server cannot continue an assistant's message. End with the user's.", "messages")


class MessagesAnswer(BlockAnswer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model}

    def first_events(self) -> Iterator[Json]:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        yield {"type": "message_start", "message": self._head | unfinished}

    def keep_alive(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, piece: str) -> Json:
        kind, key = DELTAS[block.kind]
        return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: piece}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.anthropic_body()

    def finished_body(self) -> Json:
        return self._head | {"content": [*map(_content, self.blocks)], "usage": self._usage()} | self._stop()

    def _stop(self) -> Json:
        choice = self.choices[0]
        string = choice.stop_string if choice.finish_reason == "stop" else None
        return {
            "stop_reason": "stop_sequence" if string else STOP_REASONS[str(choice.finish_reason)],
            "stop_sequence": string,
        }

    def _usage(self) -> Json:
        read, cached, made, _ = self.counts()
        inputs = {"input_tokens": read - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return inputs | {"output_tokens": made}


def _content(block: Block) -> Json:
    if block.call:
        call = {"id": block.call["id"], "name": block.call["function"]["name"], "input": Verbatim(block.text or "{}")}
        return {"type": "tool_use"} | call
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
