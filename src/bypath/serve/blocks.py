"""What the Responses and Messages APIs share: a turn as a list of blocks, and the way from their requests to a chat."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from bypath.serve.answer import Answer, Update
from bypath.serve.forms import Json
from bypath.serve.protocol import ChatRequest
from bypath.serve.refusals import Refusal

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call: Json = field(default_factory=dict)
    pieces: list[str] = field(default_factory=list)  # of its text, or of a call's arguments
    key: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """It has one choice. A whole answer is made of the same blocks as a stream."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.blocks: list[Block] = []

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grown(self, block: Block, piece: str) -> Json:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def last_events(self) -> Iterator[Json]:
        raise NotImplementedError

    def finished_body(self) -> Json:
        raise NotImplementedError

    def whole(self) -> Json:
        for _ in self.events((0, self.choices[0].pop_deltas(), None), is_last=False):
            pass
        return self.finished_body()

    def events(self, update: Update, is_last: bool) -> Iterator[Json]:
        for delta in update[1]:
            yield from self._add("reasoning", delta.reasoning)
            yield from self._add("text", delta.text)
            for call in delta.tool_calls:
                yield from self._add("call", call["function"]["arguments"], call)
        if is_last:
            yield from self.closed(self.blocks[-1]) if self.blocks else ()
            yield from self.last_events()

    def _add(self, kind: Kind, piece: str, call: Json | None = None) -> Iterator[Json]:
        if not piece:
            return
        if call or not self.blocks or self.blocks[-1].kind != kind:
            yield from self.closed(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(Block(kind, len(self.blocks), call or {}))
            yield from self.opened(self.blocks[-1])
        self.blocks[-1].pieces.append(piece)
        yield self.grown(self.blocks[-1], piece)


def chat_request(**fields: Any) -> ChatRequest:
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise RequestValidationError([each | {"loc": ("body", *each["loc"])} for each in error.errors()]) from error


def assistant_turn(messages: list[Json]) -> Json:
    """The one that is under way. Both APIs send back a turn's reasoning, text and calls as separate pieces."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def add_text(turn: Json, key: str, text: str) -> None:
    turn[key] = "\n\n".join(filter(None, [turn.get(key), text]))


def add_call(turn: Json, call_id: Any, name: Any, arguments: Any) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    turn.setdefault("tool_calls", []).append(call)


def text_of(content: Any, place: str) -> str:
    """Of a string, or of a list of parts that are all text."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(text := part.get("text", part.get("refusal")) if isinstance(part, dict) else None, str):
            kind = str(part.get("type"))[:40] if isinstance(part, dict) else type(part).__name__
            raise Refusal(400, f"{place} holds a part of the type {kind}, and this server takes only text.", place)
        texts.append(text)
    return "\n".join(texts)


def function_tool(tool: Json, schema_key: str) -> Json:
    names = {"name": "name", "description": "description", schema_key: "parameters", "strict": "strict"}
    return {
        "type": "function",
        "function": {ours: tool[key] for key, ours in names.items() if tool.get(key) is not None},
    }
