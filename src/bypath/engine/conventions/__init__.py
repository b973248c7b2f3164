"""The ways in which models write tool calls, a file each. A file's `CONVENTIONS` lists its own.

A model's is found by having its template write a call, and seeing which convention reads that back.
"""

from contextlib import suppress

from bypath.checkpoint.chat import ChatTemplate
from bypath.checkpoint.controls import ControlTokens, unguarded
from bypath.checkpoint.messages import Message
from bypath.engine.conventions.base import Call, Convention
from bypath.engine.conventions.hermes import Hermes
from bypath.engine.tools import toolset
from bypath.errors import UsageError
from bypath.plugins import load_plugin, plugin_names

SAMPLE = Call("sample_tool", {"sample_key": "sample words"})
SAMPLE_PARAMETERS = {"type": "object", "properties": {"sample_key": {"type": "string", "description": "A key."}}}
SAMPLE_TOOL = {"name": SAMPLE.name, "description": "A tool.", "parameters": SAMPLE_PARAMETERS}
SAMPLE_CHAT: list[Message] = [
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "tool_calls": [{"id": "sampleid0", "function": SAMPLE._asdict()}]},
    {"role": "tool", "tool_call_id": "sampleid0", "content": "Done."},
]


def convention_of(template: ChatTemplate, controls: ControlTokens) -> Convention | None:
    """None if the template writes calls in a way that we cannot read."""
    tools, text = toolset([{"type": "function", "function": SAMPLE_TOOL}]), ""
    assert tools
    with suppress(UsageError):
        text = unguarded(template.render_guarded(controls, SAMPLE_CHAT, tools.described))
    conventions = [each for name in plugin_names(__name__) for each in load_plugin(__name__, name, "").CONVENTIONS]
    # Bare JSON would also be found within the others' tags.
    for convention in sorted(conventions, key=lambda each: each.only_at_start):
        if convention.finds(SAMPLE, text, tools):
            return convention
    return None if SAMPLE.arguments["sample_key"] in text else Hermes()
