"""From a valid request to the engine's choices: the model's defaults, and the limits that need the tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

from bypath.checkpoint.source import generation_settings
from bypath.engine.adapters import ExpertError, RoutedAdapters
from bypath.engine.chat import ChatGeneration
from bypath.engine.detokenizer import Detokenizer
from bypath.engine.encoder import ContextError, Encoder, Prompt
from bypath.engine.prefix_cache import chat_keys
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams, SchemaError
from bypath.engine.stops import special_spellings
from bypath.engine.text import TextGeneration
from bypath.engine.tools import ToolChoiceError, Toolset, toolset
from bypath.errors import UsageError, some_names
from bypath.serve.forms import PromptText
from bypath.serve.protocol import ChatRequest, CompletionRequest, SamplingRequest
from bypath.serve.refusals import Refusal

COMPLETION_TOKENS = 16  # OpenAI's default
LEAST_EFFORTS, NO_LEVELS = ("none", "minimal"), (None, "default")  # which no template knows as levels


class Intake:
    def __init__(self, runtime: Runtime, most_queued: int, name: str) -> None:
        self.runtime, self.most_queued, self.name = runtime, most_queued, name
        self.context = runtime.longest_request
        self.encoder = Encoder(runtime.folder, self.context)
        self.tokenizer = self.encoder.tokenizer
        _ = runtime.grammars  # built now, since building it holds up every thread
        stored = {name: value for name, value in generation_settings(runtime.folder).items() if value is not None}
        greedy = {"temperature": 0} if stored.get("do_sample") is False else {}
        self.defaults: dict[str, Any] = {"temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
        self.defaults |= stored | greedy

    def expert_of(self, model: str | None) -> str | None:
        """With one model, any name reaches it. Beside adapters, a wrong name must not get the base's answer."""
        names = self.runtime.adapters.names
        if not names or not model or model.casefold() == self.name.casefold():
            return None
        try:
            self.runtime.adapters.find(model)
        except ExpertError as error:
            message = f"This server has no model {model[:80]!r}. It has {some_names([self.name, *names], 20)}."
            raise Refusal(404, message, "model", "model_not_found") from error
        return model

    def chat(self, body: ChatRequest) -> list[TextGeneration]:
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if "messages" in body.chat_template_kwargs:
            raise Refusal(400, "chat_template_kwargs cannot replace the messages.", "chat_template_kwargs")
        self._check_count(body.n)
        ids, tools = self.chat_prompt(body)
        with self._blamed_on("messages", "tools" if tools and not body.response_format else "response_format"):
            most = self.defaults.get("max_new_tokens") or self.context
            choices = self._choices(
                body, ids, self._params(body, most, body.top_logprobs if body.logprobs else None), tools
            )
        keys = chat_keys(each.for_template() for each in body.messages)
        for choice in cast(list[ChatGeneration], choices):
            choice.chat_keys, choice.reasoning_budget = keys, body.thinking_token_budget
        return choices

    def chat_prompt(self, body: ChatRequest) -> tuple[list[int], Toolset | None]:
        with self._blamed_on("messages"):
            form = self.runtime.encoder.turn_format
        with self._blamed_on("tools"):
            form.check(tools := _tools(body))
        effort = body.reasoning_effort
        variables = (
            {"reasoning_effort": "low" if effort in LEAST_EFFORTS else effort} if effort not in NO_LEVELS else {}
        )
        with self._blamed_on("messages"):
            messages, described = [each.for_template() for each in body.messages], tools.described if tools else None
            think = None if effort is None else effort != "none"
            return self.encoder.chat(messages, variables | body.chat_template_kwargs, described, think), tools

    def completion(self, body: CompletionRequest) -> tuple[list[TextGeneration], list[PromptText]]:
        if body.best_of not in (None, body.n):
            raise Refusal(400, "This server does not support best_of, unless it equals n.", "best_of")
        has_plan = self.runtime.has_plan or isinstance(
            self.runtime.find_expert(self.expert_of(body.model)), RoutedAdapters
        )
        if body.echo and body.logprobs is not None and has_plan:
            message = "echo cannot go with logprobs on this model: its plan reads the prompt that they would score."
            raise Refusal(400, message, "echo")
        self._check_count(body.n * len(body.prompts()))
        if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in body.prompts())):
            raise Refusal(400, "suffix needs a prompt of text, and cannot go with echo.", "suffix")
        with self._blamed_on("suffix" if body.suffix else "prompt"):
            encode = (
                partial(self.encoder.fill_in_the_middle, suffix=body.suffix) if body.suffix else self.encoder.encode
            )
            prompts = [encode(prompt) for prompt in body.prompts()]
            params = self._params(body, COMPLETION_TOKENS, body.logprobs)
            choices = [choice for ids in prompts for choice in self._choices(body, ids, params)]
            return choices, [self._prompt_text(body, given, list(ids)) for given, ids in zip(body.prompts(), prompts)]

    def _prompt_text(self, body: CompletionRequest, given: Prompt, ids: list[int]) -> PromptText:
        text = given if isinstance(given, str) else self.tokenizer.decode(ids, skip_special_tokens=False)
        if not body.echo or body.logprobs is None or len(ids) == 1:
            return PromptText(text, ids, [], None)
        scoring = self.runtime.scoring(ids[:1], ids[1:], self.expert_of(body.model))
        scoring.top_logprobs, scoring.cache_scope = body.logprobs, body.cache_scope
        return PromptText(text, ids, self._offsets(given), scoring)

    def _offsets(self, prompt: Prompt) -> list[int]:
        """Where each token starts in the prompt's text."""
        if isinstance(prompt, str):
            # Some tokenizers leave a leading space out of a token's span, and a BOS or EOS has none.
            spans = pairwise([(0, 0), *self.tokenizer.encode_batch([prompt])[0].offsets])
            return list(accumulate((min(before[1], span[0]) for before, span in spans), max))
        detokenizer, specials = Detokenizer(self.tokenizer, []), special_spellings(self.tokenizer)
        lengths = (len(detokenizer.push(token) or specials.get(token, "")) for token in prompt[:-1])
        return list(accumulate(lengths, initial=0))

    def _choices(
        self, body: SamplingRequest, prompt: Sequence[int], params: SamplingParams, tools: Toolset | None = None
    ) -> list[TextGeneration]:
        if len(prompt) >= self.context:
            raise ContextError(
                f"The prompt is too long: {len(prompt):,} tokens do not fit the context of {self.context:,}."
            )
        choices = self.runtime.text_generations(
            prompt, params.cut_to(self.context - len(prompt)), tools, isinstance(body, ChatRequest)
        )
        for choice in choices:
            choice.wants_routes, choice.cache_scope = body.routing, body.cache_scope
            choice.scores_end_token = isinstance(body, CompletionRequest)
            choice.finish_reason = "length" if body.token_limit == 0 else None
        return choices

    def _params(self, body: SamplingRequest, most: int, logprobs: int | None) -> SamplingParams:
        """`most` is the limit on tokens if the request sets none."""
        chosen = self.defaults | {name: value for name, value in body if value is not None}
        bias = {int(token): value for token, value in body.logit_bias.items()}
        if max(bias, default=0) >= self.runtime.spec.vocab:
            raise Refusal(400, f"logit_bias takes token ids below {self.runtime.spec.vocab:,}.", "logit_bias")
        return SamplingParams(
            max_new_tokens=self.context if body.token_limit == -1 else body.token_limit or most,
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
            json_schema=_schema(body),
            expert=self.expert_of(body.model),
        )

    def _check_count(self, choices: int) -> None:
        if choices > self.most_queued:
            raise Refusal(400, f"n times the number of prompts may be at most {self.most_queued}.", "n")

    @contextmanager
    def _blamed_on(self, param: str, schema_param: str = "response_format") -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            message = str(error).replace(str(self.runtime.folder), "This model")
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            blamed = {SchemaError: schema_param, ToolChoiceError: "tool_choice"}.get(type(error), param)
            raise Refusal(400, message, blamed, code) from error


def _tools(body: ChatRequest) -> Toolset | None:
    if not body.functions:
        return toolset(body.tools, body.tool_choice, body.parallel_tool_calls)
    if body.tools:
        raise UsageError("Give either tools or their older spelling, functions, and not both.")
    choice = body.function_call if isinstance(body.function_call, str) else {"function": body.function_call}
    return toolset([{"type": "function", "function": each} for each in body.functions], choice, parallel=False)


def _schema(body: SamplingRequest) -> dict[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise Refusal(400, "A response_format of this type needs json_schema.schema.", "response_format")
    return wanted.json_schema.value
