"""The engine as a model of lm-eval. An item's context is its prompt, so no plan reads what is scored.

Text is tokenized and cut as lm-eval's transformers back end does it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from bypath.checkpoint.source import generation_settings
from bypath.checkpoint.tokenizer import special_tokens
from bypath.engine.request import Request
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.text import TextGeneration
from bypath.errors import UsageError

CACHED_PREFIXES = 64  # an item's choices share a context, and items share examples
SAMPLING_OPTIONS = {"temperature", "top_k", "top_p", "repetition_penalty"}  # the model's own are the defaults
GENERATION_OPTIONS = {"until", "max_gen_toks", "do_sample", *SAMPLING_OPTIONS}


class BypathLM(TemplateLM):
    def __init__(
        self,
        pretrained: str,
        weights: str = "f32",
        threads: int | None = None,
        *,
        device: Any = None,
        backend: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        trust_remote_code: Any = None,
        **options: Any,
    ) -> None:
        """The engine batches by itself and runs no remote code, so lm-eval's settings for those change nothing.

        `options` are the further fields of `EngineConfig`.
        lm-eval's `device` defaults to a GPU even where there is none, so it counts only with a `backend` for it.
        """
        super().__init__()
        options |= {"backend": backend, "device": device if device and backend not in (None, "native") else "cpu"}
        self.runtime = Runtime(pretrained, weights, threads, cached_prefixes=CACHED_PREFIXES, **options)
        self.encoder, self.max_length = self.runtime.encoder, self.runtime.context
        self.cost = Counter[str]()
        stored = generation_settings(self.runtime.folder)
        self._sampling = {name: stored[name] for name in SAMPLING_OPTIONS if stored.get(name) is not None}
        named = special_tokens(self.runtime.folder)
        self._start = named.get("bos_token") or named.get("eos_token")

    @property
    def eot_token_id(self) -> int:
        return min(self.runtime.stop_ids, default=0)

    @property
    def prefix_token_id(self) -> int:
        return self.tok_encode(self._start, False)[0] if self._start else self.eot_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.runtime.folder).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.encoder.template.text if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        text = self.encoder.template.render(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        # The answer goes on from here, with its white space if the template kept that.
        begun = chat_history[-1]["content"]
        begun = begun if begun in text else begun.strip()
        return text[: text.rfind(begun) + len(begun)]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not (self._start and string.startswith(self._start))
        return self.encoder.tokenizer.encode(string, add_special_tokens=add_special_tokens).ids

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        totals = []
        for item in tqdm(requests, disable=disable_tqdm or None):
            windows = get_rolling_token_windows(self.tok_encode(item.args[0]), self.prefix_token_id, self.max_length, 1)
            pairs = map(make_disjoint_window, windows)
            scores = self._loglikelihood_tokens([(None, context, rest) for context, rest in pairs], True)
            totals.append(sum(score for score, _ in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", item.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        generations = [self._generation(number, *item.args) for number, item in enumerate(requests)]
        self._finish(generations, disable_tqdm)
        texts = [generation.pop_text() for generation in generations]
        for item, text in zip(requests, texts):
            self.cache_hook.add_partial("generate_until", item.args, text)
        return texts

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False, **options: Any
    ) -> list[tuple[float, bool]]:
        scorings = {
            number: self.runtime.scoring(context[-max(1, self.max_length + 1 - len(continuation)) :], continuation)
            for number, (_, context, continuation) in enumerate(requests)
            if continuation
        }
        self._finish(list(scorings.values()), disable_tqdm)
        found = {number: (sum(each.logprobs), each.is_greedy) for number, each in scorings.items()}
        results = [found.get(number, (0.0, True)) for number in range(len(requests))]
        for (key, _, _), result in zip(requests, results):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def _generation(self, seed: int, context: str, given: dict[str, Any]) -> TextGeneration:
        options = self._sampling | normalize_gen_kwargs(given)
        if options.get("num_beams") == 1:  # which is no beam search
            del options["num_beams"]
        if unknown := options.keys() - GENERATION_OPTIONS:
            raise UsageError(f"The engine cannot honour the task's {', '.join(sorted(unknown))}. Remove that option.")
        most = options["max_gen_toks"]
        if most >= self.max_length:
            raise UsageError(f"The task asks for {most} new tokens, and the context is only {self.max_length}.")
        prompt = self.tok_encode(context)[most - self.max_length :] or [self.prefix_token_id]
        params = SamplingParams(
            max_new_tokens=most,
            temperature=options.get("temperature", 1.0) if options["do_sample"] else 0,
            seed=seed,
            top_k=options.get("top_k") or None,
            top_p=options.get("top_p"),
            stop=options["until"],
            repetition_penalty=options.get("repetition_penalty", 1),
        )
        return self.runtime.text_generations(prompt, params)[0]

    def _finish(self, requests: Sequence[Request], quiet: bool) -> None:
        with self.runtime.submitted(requests):
            for request in tqdm(requests, disable=quiet or None):
                self.runtime.wait(request)
                self.cost.update(self.runtime.usage(request))
