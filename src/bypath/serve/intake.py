"""From a valid request to the engine's replies: the model's defaults, and the limits that need the tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bypath.checkpoint.source import generation_settings
from bypath.engine.encoder import ContextError, Encoder
from bypath.engine.reply import Reply
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Penalties, Sampler
from bypath.errors import UsageError
from bypath.serve.protocol import Asked, ChatAsked, CompletionAsked
from bypath.serve.refusals import Refusal

COMPLETION_TOKENS = 16  # OpenAI's default


class Intake:
    def __init__(self, runtime: Runtime, most_queued: int) -> None:
        self.runtime, self.most_queued = runtime, most_queued
        self.context = runtime.longest_request
        self.encoder = Encoder(runtime.folder, self.context)
        self.tokenizer = self.encoder.tokenizer
        stored = {name: value for name, value in generation_settings(runtime.folder).items() if value is not None}
        greedy = {"temperature": 0} if stored.get("do_sample") is False else {}
        self.defaults: dict[str, Any] = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
        self.defaults |= stored | greedy

    def chat(self, asked: ChatAsked) -> list[Reply]:
        if asked.top_logprobs and not asked.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if "messages" in asked.chat_template_kwargs:
            raise Refusal(400, "chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        self._check_count(asked.n)
        with self._blamed_on("messages"):
            ids = self.encoder.chat([each.for_template() for each in asked.messages], asked.chat_template_kwargs)
            most = self.defaults.get("max_new_tokens", self.context)
            return self._replies(asked, ids, most, asked.top_logprobs if asked.logprobs else None)

    def completion(self, asked: CompletionAsked) -> list[Reply]:
        if asked.best_of not in (None, asked.n):
            raise Refusal(400, "This server does not support best_of, unless it equals n.", "best_of")
        if asked.echo and asked.logprobs is not None:
            raise Refusal(400, "echo cannot go with logprobs: a plan reads the prompt that they would score.", "echo")
        self._check_count(asked.n * len(asked.prompts()))
        with self._blamed_on("prompt"):
            prompts = [self.encoder.encode(prompt) for prompt in asked.prompts()]
            return [reply for ids in prompts for reply in self._replies(asked, ids, COMPLETION_TOKENS, asked.logprobs)]

    def _replies(self, asked: Asked, prompt: Sequence[int], most: int, alternatives: int | None) -> list[Reply]:
        runtime, limit = self.runtime, asked.max_completion_tokens or asked.max_tokens
        if len(prompt) + (limit or 1) > self.context:
            name = "max_completion_tokens" if asked.max_completion_tokens else "max_tokens"
            raise ContextError(
                f"A prompt of {len(prompt):,} tokens and {name} of {limit or 1:,} do not fit the context of "
                f"{self.context:,} tokens. Shorten one of them."
            )
        chosen = self.defaults | {name: value for name, value in asked if value is not None}
        bias = {int(token): value for token, value in asked.logit_bias.items()}
        if max(bias, default=0) >= runtime.shape.vocab:
            raise Refusal(400, f"logit_bias takes token ids below {runtime.shape.vocab:,}.", "logit_bias")
        penalties = Penalties(asked.frequency_penalty, asked.presence_penalty, chosen["repetition_penalty"], bias)
        top_k = 1 if not chosen["top_p"] else chosen["top_k"] if chosen["top_k"] > 0 else None
        stops = () if asked.ignore_eos else runtime.stops
        stop_strings = [asked.stop] if isinstance(asked.stop, str) else asked.stop
        replies = []
        for choice in range(asked.n):
            seed = None if asked.seed is None else asked.seed % 2**64 + choice * 2**64
            sampler = Sampler(chosen["temperature"], top_k, chosen["top_p"] or None, seed)
            plain = runtime.generation(
                prompt, limit or min(most, self.context - len(prompt)), penalties.around(sampler, prompt), stops
            )
            replies.append(Reply(plain, self.tokenizer, stop_strings, alternatives))
        return replies

    def _check_count(self, replies: int) -> None:
        if replies > self.most_queued:
            raise Refusal(400, f"n times the number of prompts may be at most {self.most_queued}.", "n")

    @contextmanager
    def _blamed_on(self, param: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            message = str(error).replace(str(self.runtime.folder), "This model")
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            raise Refusal(400, message, param, code) from error
