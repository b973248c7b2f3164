"""The bodies of responses and of their chunks, in the two forms that the two endpoints have."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from typing import Any

from bypath.engine.request import TokenLogprob
from bypath.engine.text import Delta

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class Form:
    prefix, whole, chunk = "", "", ""

    def __init__(self, model: str, spellings: Sequence[bytes], logprobs: bool) -> None:
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.spellings, self.wants_logprobs = spellings, logprobs

    def body(self, choices: list[Json], streams: bool) -> Json:
        return self.head | {"object": self.chunk if streams else self.whole, "choices": choices}

    def choice(self, index: int, deltas: list[Delta], reason: str | None, streams: bool, first: bool) -> Json:
        scored = [each for delta in deltas for each in delta.logprobs]
        calls = [call for delta in deltas for call in delta.tool_calls]
        text = self.text(index, "".join(delta.text for delta in deltas), calls, streams, first)
        logprobs = self.logprobs(scored) if self.wants_logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def text(self, index: int, text: str, calls: list[Json], streams: bool, first: bool) -> Json:
        raise NotImplementedError

    def logprobs(self, scored: list[tuple[int, TokenLogprob]]) -> Json:
        raise NotImplementedError

    def spelling(self, token: int) -> bytes:
        return self.spellings[token] if token < len(self.spellings) else b""  # an embedding may have spare rows

    def name(self, token: int) -> str:
        return self.spelling(token).decode(errors="backslashreplace")


class ChatForm(Form):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, spellings: Sequence[bytes], logprobs: bool) -> None:
        super().__init__(model, spellings, logprobs)
        self._calls_sent = Counter[int]()  # by choice

    def text(self, index: int, text: str, calls: list[Json], streams: bool, first: bool) -> Json:
        if not streams:
            message = {"role": "assistant", "content": text, "refusal": None}
            return {"message": message | {"content": text or None, "tool_calls": calls} if calls else message}
        delta: Json = ({"role": "assistant"} if first else {}) | ({"content": text} if text or first else {})
        numbered = [{"index": number} | call for number, call in enumerate(calls, self._calls_sent[index])]
        self._calls_sent[index] += len(calls)
        return {"delta": delta | {"tool_calls": numbered} if calls else delta}

    def logprobs(self, scored: list[tuple[int, TokenLogprob]]) -> Json:
        content = [
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*other) for other in each.top]}
            for _, each in scored
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.name(token), "logprob": max(LEAST_LOGPROB, logprob), "bytes": [*self.spelling(token)]}


class CompletionForm(Form):
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"
    echoes: Sequence[str] = ()  # each choice's prompt, if it was asked for

    def text(self, index: int, text: str, calls: list[Json], streams: bool, first: bool) -> Json:
        return {"text": self.echoes[index] + text if first and self.echoes else text}

    def logprobs(self, scored: list[tuple[int, TokenLogprob]]) -> Json:
        tops = [[*each.top, (each.token, each.logprob)] for _, each in scored]
        return {
            "tokens": [self.name(each.token) for _, each in scored],
            "token_logprobs": [max(LEAST_LOGPROB, each.logprob) for _, each in scored],
            "top_logprobs": [{self.name(token): max(LEAST_LOGPROB, value) for token, value in top} for top in tops],
            "text_offset": [offset for offset, _ in scored],
        }
