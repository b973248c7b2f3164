"""`bypath.Engine`: text in and out, over the runtime."""

from collections.abc import Generator, Sequence
from typing import Any, Self

from bypath.checkpoint.source import Source
from bypath.engine.encoder import Prompt
from bypath.engine.prefix_cache import USUAL_ENTRIES, chat_keys
from bypath.engine.request import Completion, Generation
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.text import Delta, TextGeneration
from bypath.engine.tools import toolset
from bypath.errors import UsageError
from bypath.progress import with_progress

CHAT_TOKENS = 1024  # the 64 of `generate` would cut most answers short


class Engine:
    """Runs any model that `bypath.load` takes. Threads may share one engine, and their requests are batched.

    `options` are the further fields of `bypath.engine.config.EngineConfig`, such as `context`, `memory_bytes` and
    `adapters`. docs/engine.md has the details.
    """

    def __init__(
        self,
        source: Source,
        weights: str | None = None,
        threads: int | None = None,
        *,
        prefix_cache: bool = True,
        draft: str | None = "auto",
        **options: Any,
    ) -> None:
        cached_prefixes = USUAL_ENTRIES if prefix_cache else 0
        self._runtime = Runtime(source, weights, threads, cached_prefixes=cached_prefixes, draft=draft, **options)
        self._encoder = self._runtime.encoder

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        params: SamplingParams | None = None,
        **fields: Any,
    ) -> list[Completion]:
        """Continue each prompt, as it would be continued alone. Give fields of `SamplingParams`, or `params`.

        With `n`, the result is still one list, prompt by prompt.
        """
        if isinstance(prompts, str):
            raise UsageError("generate takes a list of prompts. Write [prompt] for one.")
        params = _either(params, SamplingParams(max_new_tokens, temperature, seed, ignore_eos, **fields))
        requests, prompts = list[Generation](), list(prompts)
        for index, prompt in enumerate(prompts):
            try:
                requests += self._runtime.generations(self._encoder.encode(prompt), params)
            except UsageError as error:
                raise type(error)(f"prompts[{index}]: {error}" if len(prompts) > 1 else str(error)) from None
        with self._runtime.submitted(requests):
            for request in with_progress(requests, "Generating", "prompts") if len(requests) > 1 else requests:
                self._runtime.wait(request)
        return [
            self._completion(each, each.pop_deltas() if isinstance(each, TextGeneration) else []) for each in requests
        ]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        params: SamplingParams | None = None,
        **fields: Any,
    ) -> Generator[str, None, Completion]:
        """Yield the text that `generate` would give, as it is made. Closing the generator cancels the request."""
        params = _either(params, SamplingParams(max_new_tokens, temperature, seed, ignore_eos, **fields))
        if params.n != 1:
            raise UsageError("stream gives one continuation, so n must be 1. Use generate for several.")
        return self._stream(*self._runtime.text_generations(self._encoder.encode(prompt), params))

    def chat(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        think: bool | None = None,
        *,
        tool_choice: str | dict[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        params: SamplingParams | None = None,
        **fields: Any,
    ) -> Completion:
        """The assistant's next turn. The messages and the tools have OpenAI's forms, as docs/chat.md shows.

        `think` turns a model's reasoning on or off, and None follows its template.
        """
        if params is None:
            fields.setdefault("max_new_tokens", CHAT_TOKENS)
        params = _either(params, SamplingParams(**fields))
        if params.n != 1:
            raise UsageError("chat gives one answer, so n must be 1. Use generate with chat_prompt for several.")
        offered = toolset(tools, tool_choice, parallel_tool_calls)
        prompt = self._encoder.chat(messages, tools=offered.described if offered else None, think=think)
        if (room := self._runtime.longest_request - len(prompt)) > 0:
            params = params.cut_to(room)
        (request,) = self._runtime.text_generations(prompt, params, offered, True)
        request.chat_keys = chat_keys(messages)
        self._runtime.finish([request])
        return self._completion(request, request.pop_deltas())

    def score(self, context: Prompt, continuation: Prompt, *, expert: str | int | None = None) -> list[float]:
        """The logprob of each token of `continuation`, with `context` as the prompt."""
        ids = self._encoder.encode(continuation, continues=True)
        request = self._runtime.scoring(self._encoder.encode(context), ids if len(ids) else [0], expert)
        if len(ids):
            self._runtime.finish([request])
        return request.logprobs

    def chat_prompt(self, messages: list[dict[str, str]]) -> list[int]:
        """The ids that ask for the assistant's turn after `messages`, each with a "role" and a "content"."""
        return self._encoder.chat(messages)

    def close(self) -> None:
        """Give back the engine's threads and memory. Unfinished and later requests raise an error."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stream(self, request: TextGeneration) -> Generator[str, None, Completion]:
        deltas = []
        with self._runtime.submitted([request]):
            for delta in self._runtime.deltas(request):
                deltas.append(delta)
                if delta.text:
                    yield delta.text
        return self._completion(request, deltas)

    def _completion(self, request: Generation, deltas: list[Delta]) -> Completion:
        assert request.usage is not None and request.finish_reason
        ran, tokens = request.usage.ran, len(request.tokens) - 1
        stats: dict[str, Any] = {
            "prompt_tokens": len(request.prompt),
            "cached_tokens": request.cached_tokens,
            "new_tokens": request.predicted,
            "accepted_draft_tokens": request.accepted_draft_tokens,
            "first_token_seconds": request.first_at - request.created_at,
            "decode_seconds": request.finished_at - request.first_at,
            "realised_share": {layer: ran[layer] / tokens for layer in self._runtime.spec.routed_layers},
            "experts": request.usage.experts,
            "adapter": request.expert.name,
        }
        return Completion(
            token_ids=request.tokens[len(request.prompt) :],
            text="".join(delta.text for delta in deltas),
            finish_reason=request.finish_reason,
            stats=stats | self._runtime.usage(request),
            logprobs=[dict([*each.top, (each.token, each.logprob)]) for each in request.logprobs] or None,
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
            reasoning="".join(delta.reasoning for delta in deltas),
        )


def _either(params: SamplingParams | None, from_fields: SamplingParams) -> SamplingParams:
    if params is None:
        return from_fields
    if not isinstance(params, SamplingParams):
        raise UsageError(f"params must be a SamplingParams, not a {type(params).__name__}.")
    if from_fields != SamplingParams():
        raise UsageError("Give either params or its fields, not both.")
    return params
