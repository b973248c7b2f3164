"""Sending JSON a block at a time, so that a large answer neither stalls the other requests nor is held whole."""

import asyncio
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from starlette.types import Send

BLOCK_CHARACTERS = 2**15
JSON_HEADERS = [(b"content-type", b"application/json")]


@dataclass
class Verbatim:
    """JSON that is sent as it is, so that its numbers keep their digits."""

    text: str


async def send_json(send: Send, value: Any) -> None:
    """A whole response. It states its length if it is of one block."""
    blocks = _blocks(_pieces(value))
    first = next(blocks)
    length = [(b"content-length", b"%d" % len(first))] if len(first) < BLOCK_CHARACTERS else []
    await send({"type": "http.response.start", "status": 200, "headers": JSON_HEADERS + length})
    await _send_blocks(send, chain([first], blocks))
    await send({"type": "http.response.body"})


async def send_event(send: Send, value: Any, name: str = "") -> None:
    await _send_blocks(send, _blocks(chain([f"event: {name}\n" * bool(name), "data: "], _pieces(value), ["\n\n"])))


async def _send_blocks(send: Send, blocks: Iterable[bytes]) -> None:
    for block in blocks:
        await send({"type": "http.response.body", "body": block, "more_body": True})
        await asyncio.sleep(0)  # the others get their turn, and a lost connection is noticed


def _blocks(pieces: Iterable[str]) -> Iterator[bytes]:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= BLOCK_CHARACTERS:
            yield "".join(held).encode()
            held, size = [], 0
    if held:
        yield "".join(held).encode()


def _pieces(value: Any) -> Iterator[str]:
    """JSON, in which an iterator is an array. It is ASCII, since UTF-8 cannot hold half a surrogate pair."""
    if isinstance(value, Verbatim):
        yield re.sub(r"[^\x00-\x7f]+", lambda found: json.dumps(found[0])[1:-1], value.text)
        return
    try:
        yield json.dumps(value)
        return
    except TypeError:
        if not isinstance(value, dict | list | Iterator):
            raise
    is_object = isinstance(value, dict)
    yield "{" if is_object else "["
    for number, item in enumerate(value):
        yield ", " * (number > 0) + (f"{json.dumps(item)}: " if is_object else "")
        yield from _pieces(value[item] if isinstance(value, dict) else item)
    yield "}" if is_object else "]"
