"""From a valid request to the engine's choices: the model's defaults, and the limits that need the tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bypath.checkpoint.source import generation_settings
from bypath.engine.encoder import ContextError, Encoder
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.text import TextGeneration
from bypath.errors import UsageError
from bypath.serve.protocol import ChatRequest, CompletionRequest, SamplingRequest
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

    def chat(self, body: ChatRequest) -> list[TextGeneration]:
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if "messages" in body.chat_template_kwargs:
            raise Refusal(400, "chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        self._check_count(body.n)
        with self._blamed_on("messages"):
            ids = self.encoder.chat([each.for_template() for each in body.messages], body.chat_template_kwargs)
            most = self.defaults.get("max_new_tokens", self.context)
            return self._choices(body, ids, most, body.top_logprobs if body.logprobs else None)

    def completion(self, body: CompletionRequest) -> list[TextGeneration]:
        if body.best_of not in (None, body.n):
            raise Refusal(400, "This server does not support best_of, unless it equals n.", "best_of")
        if body.echo and body.logprobs is not None:
            raise Refusal(400, "echo cannot go with logprobs: a plan reads the prompt that they would score.", "echo")
        self._check_count(body.n * len(body.prompts()))
        with self._blamed_on("prompt"):
            prompts = [self.encoder.encode(prompt) for prompt in body.prompts()]
            return [choice for ids in prompts for choice in self._choices(body, ids, COMPLETION_TOKENS, body.logprobs)]

    def _choices(
        self, body: SamplingRequest, prompt: Sequence[int], most: int, logprobs: int | None
    ) -> list[TextGeneration]:
        runtime, limit = self.runtime, body.max_completion_tokens or body.max_tokens
        if len(prompt) + (limit or 1) > self.context:
            name = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
            raise ContextError(
                f"A prompt of {len(prompt):,} tokens and {name} of {limit or 1:,} do not fit the context of "
                f"{self.context:,} tokens. Shorten one of them."
            )
        chosen = self.defaults | {name: value for name, value in body if value is not None}
        bias = {int(token): value for token, value in body.logit_bias.items()}
        if max(bias, default=0) >= runtime.spec.vocab:
            raise Refusal(400, f"logit_bias takes token ids below {runtime.spec.vocab:,}.", "logit_bias")
        params = SamplingParams(
            max_new_tokens=limit or min(most, self.context - len(prompt)),
            temperature=chosen["temperature"],
            seed=None if body.seed is None else body.seed % 2**64,
            ignore_eos=body.ignore_eos,
            top_k=1 if not chosen["top_p"] else chosen["top_k"] if chosen["top_k"] > 0 else None,
            top_p=chosen["top_p"] or None,
            min_p=body.min_p,
            stop=body.stop,
            logprobs=logprobs,
            n=body.n,
            logit_bias=bias,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            repetition_penalty=chosen["repetition_penalty"],
        )
        return runtime.text_generations(prompt, params)

    def _check_count(self, choices: int) -> None:
        if choices > self.most_queued:
            raise Refusal(400, f"n times the number of prompts may be at most {self.most_queued}.", "n")

    @contextmanager
    def _blamed_on(self, param: str) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            message = str(error).replace(str(self.runtime.folder), "This model")
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            raise Refusal(400, message, param, code) from error
