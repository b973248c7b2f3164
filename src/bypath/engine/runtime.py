"""The engine behind `Engine`, the server and the commands: it checks requests, and runs them to their end."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from numbers import Integral
from operator import mul
from typing import Any, TypeVar

from bypath.checkpoint.adapters.planner import READ_CHARACTERS, read_features
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import Found, Source, find_source, stop_ids, suppressed_ids
from bypath.engine.adapters import BASE, Expert, ExpertError, RoutedAdapters
from bypath.engine.backend import open_backend
from bypath.engine.chat import ChatGeneration
from bypath.engine.config import EngineConfig
from bypath.engine.drafts import Drafter
from bypath.engine.encoder import ChatIds, Encoder
from bypath.engine.grammar import Grammar, GrammarCompiler
from bypath.engine.request import CANCELLED, Generation, Request, Scoring
from bypath.engine.sampling import Sample, SamplingParams
from bypath.engine.scheduler import Scheduler
from bypath.engine.schema import Schema
from bypath.engine.text import Delta, TextGeneration
from bypath.engine.tools import Toolset
from bypath.engine.turns import Turns
from bypath.errors import UsageError, check_choice, check_integer

AnyRequest = TypeVar("AnyRequest", bound=Request)
CLOSED = "This engine is closed. Make a new one."


class Runtime:
    def __init__(self, source: Source | Snapshot | Found, *arguments: Any, **options: Any) -> None:
        """The other arguments are those of `EngineConfig`."""
        config = EngineConfig(*arguments, **options)
        self.folder, self.adapters, self.backend = open_backend(find_source(source, config.revision), config)
        self.spec, self.stop_ids = self.backend.spec, frozenset(stop_ids(self.folder))
        self.stickiness, self.context = config.stickiness, self.backend.context
        self._drafts = config.draft is not None and self.backend.is_batch_invariant
        self.encoder = Encoder(self.folder, self.context)
        self.scheduler = Scheduler(self.backend, config.cached_prefixes)
        cost = self.backend.cache_cost
        self.longest_request = cost.tokens_within(self.backend.cache_bytes, self.context)
        self._suppressed = suppressed_ids(self.folder, self.spec.vocab)
        if config.cached_prefixes and cost.snapshot_bytes:  # which reads the tokenizer
            self.scheduler.prefix_cache.snapshots.turn_end_ids = self.stop_ids | self.encoder.turn_end_ids()
        self._turns, self._closed, self._expert = Turns(self.scheduler), False, config.expert
        self.find_expert(None)  # so that a wrong name is refused now

    @property
    def has_plan(self) -> bool:
        """If so, a prompt's logits depend on the whole prompt, and so are no causal scores of it."""
        return bool(self.spec.planned_experts or self.spec.ffns("neuron_pool") or self.stickiness)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.encoder.tokenizer, self.spec.vocab, self.stop_ids)

    def generations(self, prompt: Iterable[int], params: SamplingParams) -> list[Generation]:
        """One for each of `params.n`. They have text if the model has a tokenizer."""
        if self.encoder.has_tokenizer or params.stop_strings or params.json_schema is not None:
            return list(self.text_generations(prompt, params))
        ids, params, expert, stops = self._checked_generation(prompt, params)
        samplers = (params.penalised(params.sampler(choice), ids) for choice in range(params.n))
        return [
            self._admissible(Generation(ids, params.max_new_tokens, each, stops, params.logprobs), expert)
            for each in samplers
        ]

    def text_generations(
        self, prompt: Iterable[int], params: SamplingParams, tools: Toolset | None = None, is_chat: bool = False
    ) -> list[TextGeneration]:
        """In a chat's turn, the reasoning and the calls to `tools` are taken out of the text."""
        ids, params, expert, stops = self._checked_generation(prompt, params)
        samplers = [params.sampler(choice) for choice in range(params.n)]
        if grammar := self._grammar(params, tools, is_chat):
            samplers = [*map(self.grammars.compile(grammar), samplers)]
        kind = partial(ChatGeneration, self.encoder.turn_format, tools) if is_chat else TextGeneration
        return [self._admissible(kind(ids, params, each, stops, self.encoder.tokenizer), expert) for each in samplers]

    def generation(
        self, prompt: Iterable[int], most: int, sample: Sample, ignore_eos: bool = True, expert: str | None = None
    ) -> Generation:
        """Up to `most` bare tokens, chosen by any function of the logits."""
        params = SamplingParams(most, ignore_eos=ignore_eos, expert=expert)
        ids, params, found, stops = self._checked_generation(prompt, params)
        return self._admissible(Generation(ids, params.max_new_tokens, sample, stops), found)

    def scoring(self, context: Iterable[int], continuation: Iterable[int], expert: str | int | None = None) -> Scoring:
        request = Scoring(self._checked_ids("context", context), self._checked_ids("continuation", continuation))
        if request.longest > self.context:  # the last token does not run
            raise UsageError(
                f"{request.longest + 1:,} tokens do not fit a context of {self.context:,}. Score fewer at once."
            )
        return self._admissible(request, self.expert_for(context, request.prompt, expert))

    def expert_for(self, prompt: Iterable[int], ids: list[int], name: str | int | None) -> Expert:
        """`ids` are the prompt's, once they have been checked."""
        found = self.find_expert(name)
        if isinstance(found, Expert):
            return found
        tokenizer = self.encoder.tokenizer
        text = prompt.opening if isinstance(prompt, ChatIds) else tokenizer.decode(ids[:READ_CHARACTERS])
        return found.plan(read_features(tokenizer, text))

    def find_expert(self, name: str | int | None) -> Expert | RoutedAdapters:
        """An adapter's name wins over the number of one of the model's own experts."""
        name = self._expert if name is None else name
        if not self.spec.planned_experts or not str(name).isdecimal() or str(name) in self.adapters.names:
            return self.adapters.find(None if name is None else str(name))
        if self.spec.experts_per_plan > 1:
            raise ExpertError(f"This model's plan mixes {self.spec.experts_per_plan} experts, so one cannot run alone.")
        check_choice("expert", str(name), [*map(str, range(self.spec.planned_experts))])
        return (self.adapters.default if isinstance(self.adapters.default, Expert) else BASE)._replace(
            number=int(str(name))
        )

    def finish(self, requests: Sequence[Request]) -> None:
        with self.submitted(requests):
            for request in requests:
                self.wait(request)

    @contextmanager
    def submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        """Whatever is unfinished when the block ends is cancelled."""
        caller = object()
        for request in requests:
            request.caller = caller
        try:
            self.scheduler.waiting.extend(requests)
            yield
        finally:
            for request in requests:
                request.finish_reason = request.finish_reason or CANCELLED
            self._turns.sweep_if_idle()

    def wait(self, request: Request, enough: Callable[[], object] = lambda: False) -> None:
        """Run until a submitted request has ended, or until `enough`. Raise its error if it failed."""
        self.run_until(lambda: request.finish_reason or enough())
        if request.error:
            raise request.error

    def deltas(self, request: TextGeneration) -> Iterator[Delta]:
        """Run a submitted request to its end, and yield its text as that is made."""
        while not request.finish_reason or request.has_deltas or request.error:
            self.wait(request, lambda: request.has_deltas)
            yield from request.pop_deltas()

    def run_until(self, done: Callable[[], object]) -> None:
        self._turns.run_until(done, self._step)

    def exclusively(self, work: Callable[[], object]) -> None:
        """Do something to the scheduler, between two steps."""
        done: list[object] = []
        self._turns.run_until(lambda: done, lambda: done.append(work()))

    def close(self) -> None:
        self._turns.run_until(lambda: self._closed, self._close)

    def usage(self, request: Request) -> dict[str, Any]:
        """What a finished request cost. Beside it: the same model with nothing skipped, and its dense twin."""
        assert request.usage is not None
        tokens, spec, usage = len(request.prompt) + request.predicted - 1, self.spec, request.usage
        updates = request.expert.adapter.layout.layer_weights if request.expert.adapter else [0]
        adapted, all_adapted = 2 * sum(map(mul, updates, usage.ran)), 2 * sum(updates) * tokens
        return {
            "flops": spec.flops(tokens, usage.ran, request.predicted, usage.prompt_ran) + adapted,
            "dense_flops": spec.dense_flops(tokens, request.predicted) + all_adapted,
            "twin_flops": spec.twin_flops(tokens, request.predicted) + all_adapted,
            "cache_bytes": self.backend.cache_cost.of(usage.ran),
            "dense_cache_bytes": self.backend.cache_cost.most(tokens),
            "expert_loads": usage.expert_loads,
            "expert_bytes_read": usage.expert_bytes_read,
        }

    def _grammar(self, params: SamplingParams, tools: Toolset | None, is_chat: bool) -> Grammar | None:
        answer = None if params.json_schema is None else Schema(params.json_schema)
        if is_chat:
            return self.encoder.turn_format.grammar(self.encoder.tokenizer, tools, answer)
        return Grammar(f"start: {answer.rule}", [answer], answer) if answer else None

    def _step(self) -> None:
        if self._closed:
            raise UsageError(CLOSED)
        self.scheduler.step()

    def _close(self) -> None:
        if not self._closed:
            self._closed = True
            for request in [*self.scheduler.running, *self.scheduler.waiting.copy()]:
                request.fail(UsageError(CLOSED))
            self.scheduler.sweep()
            self.scheduler.prefix_cache.trim(-1)
            self.backend.close()

    def _checked_generation(
        self, prompt: Iterable[int], params: SamplingParams
    ) -> tuple[list[int], SamplingParams, Expert, Collection[int]]:
        """The prompt's ids, `params` cut to what the context leaves, its expert, and the ids that end the text."""
        ids = self._checked_ids("prompt", prompt)
        if len(ids) >= self.context:
            raise UsageError(
                f"The prompt has {len(ids):,} tokens, which fills the context of {self.context:,}. Shorten it."
            )
        check_integer("Each token id in logit_bias", max(params.logit_bias or [0]), least=0, most=self.spec.vocab - 1)
        expert = self.expert_for(prompt, ids, params.expert)
        stops = self.stop_ids | expert.adapter.stop_ids if expert.adapter else self.stop_ids
        return ids, params.cut_to(self.context - len(ids)), expert, () if params.ignore_eos else stops

    def _checked_ids(self, name: str, ids: Iterable[int]) -> list[int]:
        """A backend trusts these, and native code checks no bounds."""
        listed = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(listed, list | tuple | range):
            raise UsageError(f"The {name} must be text or a list of token ids, not {type(ids).__name__}.")
        if not listed:
            raise UsageError(f"The {name} is empty. Give at least one token.")
        if len(listed) > self.context:
            raise UsageError(
                f"The {name} has {len(listed):,} tokens, past the context of {self.context:,}. Shorten it."
            )
        for token in listed:
            if not isinstance(token, int | Integral) or not 0 <= int(token) < self.spec.vocab:
                raise UsageError(
                    f"The {name} holds {token!r}, outside the vocabulary's ids of 0 to {self.spec.vocab - 1}."
                )
        return [int(token) for token in listed]

    def _admissible(self, request: AnyRequest, expert: Expert) -> AnyRequest:
        if (needed := self.backend.cache_cost.most(request.longest)) > self.backend.cache_bytes:
            raise UsageError(
                f"This request may need {needed:,} bytes of KV cache. Ask for fewer tokens, or raise cache_bytes."
            )
        request.stickiness, request.expert = self.stickiness, expert
        if isinstance(request, Generation):
            request.drafter, request.suppressed = Drafter() if self._drafts else None, self._suppressed
        return request
