"""A chat's turn: a generation whose deltas tell reasoning, text and tool calls apart."""

from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from bypath.checkpoint.reasoning import Tags, closes_reasoning, opens_reasoning
from bypath.checkpoint.tokenizer import continuing
from bypath.engine.call_rules import Rules
from bypath.engine.conventions.base import Convention
from bypath.engine.conventions.harmony import NO_REASONING, Harmony
from bypath.engine.conventions.hermes import Hermes
from bypath.engine.grammar import Constrained, Grammar
from bypath.engine.sampling import SchemaError
from bypath.engine.schema import Schema
from bypath.engine.text import BROKEN_ANSWER, Delta, TextGeneration
from bypath.engine.tools import Toolset
from bypath.engine.turn_parser import HarmonyTurn, TaggedTurn
from bypath.errors import UsageError

PROMPT_END_TOKENS = 32
BLANKS, MOST_BLANKS = ("\n", "\n\n"), 2  # a model writes these tokens between its reasoning and its answer


class TurnFormat(NamedTuple):
    """How a model writes its turn, as its template shows."""

    convention: Convention | None  # None for one that we cannot read
    tags: Tags
    has_think_switch: bool  # its template reads `enable_thinking`
    may_reason: bool  # its template knows the tags

    def check(self, tools: Toolset | None) -> Convention:
        if tools and self.convention is None:
            raise UsageError(
                "This model's chat template writes tool calls in a form that Bypath cannot read. Leave out tools."
            )
        return self.convention or Hermes()

    def grammar(self, tokenizer: Tokenizer, tools: Toolset | None, answer: Schema | None) -> Grammar | None:
        schemas = [*(tools.schemas.values() if tools else ()), *filter(None, [answer])]
        return self.check(tools).grammar(Rules(tokenizer, schemas), tools, answer) if schemas else None

    def without_reasoning(self, prompt_end: str) -> str:
        """What to add to a prompt, if its template has not turned reasoning off by itself."""
        if isinstance(self.convention, Harmony):
            return NO_REASONING
        if opens_reasoning(prompt_end, self.tags):
            return f"\n{self.tags.close}\n\n"
        is_off = self.has_think_switch or not self.may_reason or closes_reasoning(prompt_end, self.tags)
        return "" if is_off else self.tags.open + self.tags.close


def prompt_end(tokenizer: Tokenizer, prompt: list[int]) -> str:
    return tokenizer.decode(prompt[-PROMPT_END_TOKENS:], skip_special_tokens=False)


class ChatGeneration(TextGeneration):
    def __init__(self, form: TurnFormat, tools: Toolset | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.reasoning_tokens = 0
        self.reasoning_budget: int | None = None  # after so many, the reasoning is closed for the model
        tokenizer, convention = self._detokenizer.tokenizer, form.check(tools)
        end, self._tools, self._has_called = prompt_end(tokenizer, self.prompt), tools, False
        self._is_parallel = bool(tools and tools.parallel and convention.is_parallel)
        self._turn = (
            HarmonyTurn(convention, tools)
            if isinstance(convention, Harmony)
            else TaggedTurn(convention, tools, form.tags, opens_reasoning(end, form.tags))
        )
        self._markers = {tokenizer.token_to_id(text): given for text, given in self._turn.markers.items() if text[1:]}
        self._turn.is_bound = bool(self._constrained and not self._constrained.is_free)
        opener = None if closes_reasoning(end, form.tags) else tokenizer.token_to_id(form.tags.open)
        self._openers = [] if opener is None else [opener]
        blanks = continuing(tokenizer).encode_batch([*BLANKS], add_special_tokens=False)
        self._blanks, self._since_reasoning = [each.ids[0] for each in blanks], 0
        self._closing: list[int] = []  # the tokens of the closer that have yet to be forced

    def take(self, logits: np.ndarray) -> str | None:
        is_reasoning, constrained = self._turn.is_reasoning, self._constrained
        if constrained and not constrained.grammar.holds_reasoning:
            constrained.is_paused = is_reasoning
            constrained.asides = self._asides(constrained)
        self._since_reasoning = 0 if is_reasoning else self._since_reasoning + 1
        self.reasoning_tokens += is_reasoning
        return super().take(logits)

    def _asides(self, constrained: Constrained) -> list[int]:
        """The tokens that may stand outside the grammar now."""
        if constrained.is_free or not (constrained.has_begun or self.reasoning_tokens):
            return self._openers
        return [] if constrained.has_begun or self._since_reasoning >= MOST_BLANKS else self._blanks

    def _restrict(self, logits: np.ndarray) -> None:
        super()._restrict(logits)
        if not self._turn.is_reasoning:
            return
        if self._turn.is_bound:  # the answer is still to come
            logits[[token for token in self.stop_ids if token < len(logits)]] = -np.inf
        if self.reasoning_budget is not None and self.reasoning_tokens > self.reasoning_budget:
            tokenizer = continuing(self._detokenizer.tokenizer)
            self._closing = self._closing or tokenizer.encode(self._turn.closer, add_special_tokens=False).ids
            logits[:], logits[self._closing.pop(0)], self._turn.must_close = -np.inf, 0, True

    def _text_of(self, token: int) -> str:
        return self._markers.get(token) or super()._text_of(token)

    def _show(self, delta: Delta, reason: str | None) -> str | None:
        reasoning, text, calls = self._turn.push(delta.text, is_last=bool(reason))
        if calls and not self._is_parallel:
            calls, reason = calls[:1], "stop"
        for function in (call["function"] for call in calls):
            schema = self._tools.schemas.get(function["name"]) if self._tools else None
            if schema and not schema.accepts_text(function["arguments"]):
                raise SchemaError(BROKEN_ANSWER)
        self._has_called |= bool(calls)
        reason = "tool_calls" if reason == "stop" and self._has_called else reason
        return super()._show(Delta(text, delta.logprobs, calls, reasoning), reason)

    def _meets_grammar(self, grammar: Grammar) -> bool:
        return not (self._tools and self._tools.must_call) and super()._meets_grammar(grammar)
