"""The bodies of responses and of their chunks, in the two forms that the two endpoints have."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from bypath.engine.reply import Delta, Odds

Json = dict[str, Any]
LEAST_LOG_PROB = -9999.0  # OpenAI's stand-in for minus infinity


class Form:
    prefix, whole, chunk = "", "", ""

    def __init__(self, model: str, spellings: Sequence[bytes], logprobs: bool) -> None:
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.spellings, self.logprobs = spellings, logprobs

    def body(self, choices: list[Json], streams: bool) -> Json:
        return self.head | {"object": self.chunk if streams else self.whole, "choices": choices}

    def choice(self, index: int, deltas: list[Delta], reason: str | None, streams: bool, first: bool) -> Json:
        odds = [each for delta in deltas for each in delta.odds]
        text = self.text(index, "".join(delta.text for delta in deltas), streams, first)
        logprobs = self.odds(odds) if self.logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def text(self, index: int, text: str, streams: bool, first: bool) -> Json:
        raise NotImplementedError

    def odds(self, odds: list[Odds]) -> Json:
        raise NotImplementedError

    def spelling(self, token: int) -> bytes:
        return self.spellings[token] if token < len(self.spellings) else b""  # an embedding may have spare rows

    def name(self, token: int) -> str:
        return self.spelling(token).decode(errors="backslashreplace")


class ChatForm(Form):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def text(self, index: int, text: str, streams: bool, first: bool) -> Json:
        if not streams:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": ({"role": "assistant"} if first else {}) | ({"content": text} if text or first else {})}

    def odds(self, odds: list[Odds]) -> Json:
        content = [
            self._entry(each.token, each.log_prob) | {"top_logprobs": [self._entry(*other) for other in each.best]}
            for each in odds
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, log_prob: float) -> Json:
        return {"token": self.name(token), "logprob": max(LEAST_LOG_PROB, log_prob), "bytes": [*self.spelling(token)]}


class CompletionForm(Form):
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"
    echoes: Sequence[str] = ()  # each choice's prompt, if it was asked for

    def text(self, index: int, text: str, streams: bool, first: bool) -> Json:
        return {"text": self.echoes[index] + text if first and self.echoes else text}

    def odds(self, odds: list[Odds]) -> Json:
        tops = [[*each.best, (each.token, each.log_prob)] for each in odds]
        return {
            "tokens": [self.name(each.token) for each in odds],
            "token_logprobs": [max(LEAST_LOG_PROB, each.log_prob) for each in odds],
            "top_logprobs": [{self.name(token): max(LEAST_LOG_PROB, value) for token, value in top} for top in tops],
            "text_offset": [each.offset for each in odds],
        }
