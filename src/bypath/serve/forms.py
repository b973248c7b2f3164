"""The bodies of responses and of their chunks, in the two forms that the two endpoints have.

What can be long is an iterator, which is made only as it is sent.
"""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, repeat, starmap
from typing import Any, NamedTuple

from bypath.engine.request import Scoring, TokenLogprob
from bypath.engine.text import Delta
from bypath.serve.protocol import ChatRequest, CompletionRequest

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity


class PromptText(NamedTuple):
    text: str
    ids: list[int]
    offsets: list[int]  # where each token starts in the text, if their logprobs were asked for
    scoring: Scoring | None  # of all tokens but the first


def joined(deltas: list[Delta]) -> Delta:
    """Without their logprobs."""
    calls = [call for delta in deltas for call in delta.tool_calls]
    return Delta("".join(each.text for each in deltas), [], calls, "".join(each.reasoning for each in deltas))


class Form:
    prefix, whole, chunk = "", "", ""

    def __init__(self, model: str, spellings: Sequence[bytes], logprobs: bool) -> None:
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.spellings, self.wants_logprobs = spellings, logprobs

    def body(self, choices: Iterable[Json], streams: bool) -> Json:
        return self.head | {"object": self.chunk if streams else self.whole, "choices": choices}

    def choice(self, index: int, deltas: list[Delta], reason: str | None, streams: bool, first: bool) -> Json:
        scored = [each for delta in deltas for each in delta.logprobs]
        text = self.text(index, joined(deltas), streams, first)
        logprobs = self.logprobs(index, scored, first) if self.wants_logprobs else None
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}

    def text(self, index: int, whole: Delta, streams: bool, first: bool) -> Json:
        raise NotImplementedError

    def logprobs(self, index: int, scored: list[tuple[int, TokenLogprob]], first: bool) -> Json:
        raise NotImplementedError

    def spelling(self, token: int) -> bytes:
        return self.spellings[token] if token < len(self.spellings) else b""  # an embedding may have spare rows

    def name(self, token: int) -> str:
        return self.spelling(token).decode(errors="backslashreplace")


class ChatForm(Form):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, spellings: Sequence[bytes], request: ChatRequest) -> None:
        super().__init__(model, spellings, request.logprobs)
        self._has_functions = bool(request.functions)  # the older spelling of tools, whose answer has its own too
        self._calls_sent = Counter[int]()  # by choice

    def text(self, index: int, whole: Delta, streams: bool, first: bool) -> Json:
        text, calls = whole.text, [*whole.tool_calls]
        fields: Json = {"reasoning_content": whole.reasoning} if whole.reasoning else {}
        if calls and self._has_functions:
            fields["function_call"] = calls[0]["function"]
        elif calls and streams:
            fields["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls, self._calls_sent[index])]
            self._calls_sent[index] += len(calls)
        elif calls:
            fields["tool_calls"] = calls
        if not streams:
            return {
                "message": {"role": "assistant", "content": text or (None if calls else ""), "refusal": None} | fields
            }
        return {
            "delta": ({"role": "assistant"} if first else {}) | ({"content": text} if text or first else {}) | fields
        }

    def choice(self, index: int, deltas: list[Delta], reason: str | None, streams: bool, first: bool) -> Json:
        reason = "function_call" if reason == "tool_calls" and self._has_functions else reason
        return super().choice(index, deltas, reason, streams, first)

    def logprobs(self, index: int, scored: list[tuple[int, TokenLogprob]], first: bool) -> Json:
        content = (
            self._entry(each.token, each.logprob) | {"top_logprobs": [self._entry(*other) for other in each.top]}
            for _, each in scored
        )
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.name(token), "logprob": max(LEAST_LOGPROB, logprob), "bytes": [*self.spelling(token)]}


class CompletionForm(Form):
    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, spellings: Sequence[bytes], request: CompletionRequest, prompts: list[PromptText]
    ) -> None:
        super().__init__(model, spellings, request.logprobs is not None)
        self.echoes, self.prompts = request.echo, [prompt for prompt in prompts for _ in range(request.n)]

    def text(self, index: int, whole: Delta, streams: bool, first: bool) -> Json:
        return {"text": self.prompts[index].text * (first and self.echoes) + whole.text}

    def logprobs(self, index: int, scored: list[tuple[int, TokenLogprob]], first: bool) -> Json:
        prompt = self.prompts[index]
        rows = [(len(prompt.text) + offset, each) for offset, each in scored]
        echoed = [prompt.ids[0]] if first and self.echoes else []  # nothing predicts the first token

        def column(unscored: list[Any], value: Callable[[int, TokenLogprob], Any]) -> Iterator[Any]:
            return chain(unscored, starmap(value, chain(_prompt_rows(prompt) if echoed else (), rows)))

        return {
            "tokens": column([*map(self.name, echoed)], lambda _, each: self.name(each.token)),
            "token_logprobs": column([None] * len(echoed), lambda _, each: max(LEAST_LOGPROB, each.logprob)),
            "top_logprobs": column([None] * len(echoed), lambda _, each: self._top(each)),
            "text_offset": column([0] * len(echoed), lambda offset, _: offset),
        }

    def _top(self, scored: TokenLogprob) -> dict[str, float]:
        """Of tokens that are spelled alike, the likeliest counts."""
        top: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(self.name(token), max(LEAST_LOGPROB, logprob))
        return top


def _prompt_rows(prompt: PromptText) -> Iterable[tuple[int, TokenLogprob]]:
    if not (scoring := prompt.scoring):
        return ()
    return zip(prompt.offsets[1:], map(TokenLogprob, scoring.continuation, scoring.logprobs, scoring.top or repeat([])))
