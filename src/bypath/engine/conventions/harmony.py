"""Harmony, as gpt-oss writes it. A turn is several messages, each with a header that names its channel:

    <|channel|>analysis<|message|>reasoning<|end|><|start|>assistant<|channel|>final<|message|>the answer<|return|>

A call is a message whose header has `to=functions.NAME`, and whose body is the arguments.
"""

import re

from bypath.engine.call_rules import Rules, literal
from bypath.engine.conventions.base import Call, Convention, Found, json_arguments_rule, json_call, past
from bypath.engine.grammar import Grammar
from bypath.engine.literals import read_json
from bypath.engine.schema import Schema
from bypath.engine.tools import Toolset

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
ENDS = ("<|end|>", "<|call|>", "<|return|>")
RECIPIENT = "to=functions."
NO_REASONING = f"{CHANNEL}analysis{MESSAGE}{ENDS[0]}{START}assistant"


class Harmony(Convention):
    openers, tags, is_parallel = (RECIPIENT,), (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS), False

    def read(self, text: str, start: int, tools: Toolset, is_last: bool) -> Found:
        head = past(rf"([^\s<]+).*?{re.escape(MESSAGE)}", text, self.past_opener(text, start))
        arguments, end = read_json(text, head.end())
        return [json_call({"name": head[1], "arguments": arguments})], end

    def finds(self, call: Call, text: str, tools: Toolset) -> bool:
        return CHANNEL in text and super().finds(call, text, tools)

    def grammar(self, rules: Rules, tools: Toolset | None, answer: Schema | None) -> Grammar:
        """It holds the reasoning too, so it is never paused."""
        start, channel, constrain, message = map(rules.marker, (START, CHANNEL, CONSTRAIN, MESSAGE))
        is_bound = answer or (tools and tools.must_call)
        channels = '"analysis"' if is_bound else '("analysis" | "commentary")'
        before = rules.add(f'{channel} {channels} {message} {rules.until(ENDS[0])} {start} "assistant"')
        json = rules.add(f'" json" | " " {constrain} "json"')
        endings = []
        for name in tools.functions if tools else ():
            assert tools
            to = literal(f" {RECIPIENT}{name}")
            header = f'({to} {channel} "commentary" | {channel} "commentary" {to}) {json} {message}'
            endings.append(f"{header} {json_arguments_rule(rules, tools, name)}")
        if not (tools and tools.must_call):
            body = f"{message} {rules.add(answer.rule)}" if answer else f"{message} TEXT"
            endings.append(f'{channel} "final" {json + "? " if answer else ""}{body}')
        return rules.grammar(f"{before}* ({' | '.join(endings)})", answer, is_json=False)._replace(holds_reasoning=True)


CONVENTIONS = [Harmony()]
