"""`bypath.Engine`: text in and out, over the runtime."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

from bypath.checkpoint.source import Source
from bypath.engine.detokenizer import Detokenizer
from bypath.engine.encoder import Encoder, Prompt
from bypath.engine.request import Completion, Generation
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.errors import UsageError


class Engine:
    """Runs any model that `bypath.load` takes on the CPU. Threads may share one engine, and their requests are batched.

    `weights` is "int8", "int4" or "f32". `context` lowers the model's limit on tokens in a request. `cache_bytes`
    bounds all keys and values together. `share` sets the depth routers to run about that share of tokens.
    """

    def __init__(
        self,
        source: Source,
        weights: str = "int8",
        threads: int | None = None,
        *,
        context: int | None = None,
        cache_bytes: int | None = None,
        share: float | None = None,
        revision: str | None = None,
    ) -> None:
        self._runtime = Runtime(source, weights, threads, context, cache_bytes, share, revision)
        self._text = Encoder(self._runtime.folder, self._runtime.context)

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> list[Completion]:
        """Continue each prompt, as it would be continued alone."""
        if isinstance(prompts, str):
            raise UsageError("generate takes a list of prompts. Write [prompt] for one.")
        requests = [
            self._request(prompt, max_new_tokens, Sampler(temperature, top_k, top_p, seed), ignore_eos)
            for prompt in prompts
        ]
        self._runtime.finish(requests)
        has_text = (self._runtime.folder / "tokenizer.json").is_file()
        return [self._completion(request, "".join(self._texts(request)) if has_text else "") for request in requests]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Generator[str, None, Completion]:
        """Yield the text that `generate` would give, as it is made. Closing the generator cancels the request."""
        return self._stream(self._request(prompt, max_new_tokens, Sampler(temperature, top_k, top_p, seed), ignore_eos))

    def score(self, context: Prompt, continuation: Prompt) -> list[float]:
        """The natural-log probability of each token of `continuation`, with `context` as the prompt."""
        ids = self._text.encode(continuation, special_tokens=False)
        request = self._runtime.scoring(self._text.encode(context), ids if len(ids) else [0])
        if len(ids):
            self._runtime.finish([request])
        return request.log_probs

    def chat_prompt(self, messages: list[dict[str, str]]) -> list[int]:
        """The ids that ask for the assistant's turn after `messages`, each with a "role" and a "content"."""
        return self._text.chat(messages)

    def _request(self, prompt: Prompt, most: int, sampler: Sampler, ignore_eos: bool) -> Generation:
        return self._runtime.generation(
            self._text.encode(prompt), most, sampler, () if ignore_eos else self._runtime.stops
        )

    def _stream(self, request: Generation) -> Generator[str, None, Completion]:
        texts = []
        with self._runtime.submitted([request]):
            for text in self._texts(request):
                texts.append(text)
                yield text
        return self._completion(request, "".join(texts))

    def _texts(self, request: Generation) -> Iterator[str]:
        detokenizer, shown = Detokenizer(self._text.tokenizer, request.prompt), len(request.prompt)
        while True:
            self._runtime.run_until(lambda shown=shown: request.finish_reason or len(request.tokens) > shown)  # type: ignore[misc]
            if shown == len(request.tokens) or request.tokens[shown] in request.stops:
                break
            if text := detokenizer.push(request.tokens[shown]):
                yield text
            shown += 1
        self._runtime.run_until(lambda: request.finish_reason)
        if text := detokenizer.rest():
            yield text

    def _completion(self, request: Generation, text: str) -> Completion:
        routed = [layer for layer, is_routed in enumerate(self._runtime.shape.routed) if is_routed]
        stats: dict[str, Any] = {
            "prompt_tokens": len(request.prompt),
            "new_tokens": request.predicted,
            "first_token_seconds": request.first_at - request.created_at,
            "decode_seconds": request.finished_at - request.first_at,
            "realised_share": {layer: request.ran[layer] / (len(request.tokens) - 1) for layer in routed},
            "experts": request.experts,
        }
        return Completion(
            request.tokens[len(request.prompt) :],
            text,
            request.finish_reason or "",
            stats | self._runtime.usage(request),
        )
