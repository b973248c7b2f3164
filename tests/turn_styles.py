"""A small chat template in the style of each family, with what its model says when it reasons and then calls."""

import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scripted import text_model
from support import edit_json

from bypath.checkpoint.tokenizer import read_tokenizer

FIELDS = {
    "city": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "price": {"type": "number"},
    "wet": {"type": "boolean"},
}
PARAMETERS = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "book", "description": "Book a trip.", "parameters": PARAMETERS}}
# A string that looks like a number, and a number with more digits than a float holds.
PRICE = "12345678901234567890.10"
ARGUMENTS = '{"city": "Tō \\"kyō\\" {<}", "code": "007", "days": [1, 2], "price": ' + PRICE + ', "wet": true}'
REASONING, WORDS, ANSWER = "A trip, so\nI must book.", "One moment.", "It is booked."
JSON_CALL = '{"name": "book", "arguments": ' + ARGUMENTS + "}"
_folders = tempfile.TemporaryDirectory(prefix="bypath-styles-")


class Style(NamedTuple):
    special: tuple[str, ...]
    template: str
    thought: str  # each of these three is as the model writes it
    call: str
    answer: str = ANSWER
    words: str = ""  # before a call, if the style has a place for them
    ends: tuple[str, str] = ("<|im_end|>", "<|im_end|>")  # of a call, and of an answer


def chatml(call, thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n", opening="", check=""):
    return (
        "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>{% endif %}{% for m in messages %}"
        f"{check}<|im_start|>{{{{ m.role }}}}{{{{ '\\n' }}}}{{% if m.reasoning_content %}}{thought}{{% endif %}}"
        f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}{call}{{% endfor %}}"
        f"<|im_end|>{{% endfor %}}{{% if add_generation_prompt %}}<|im_start|>assistant\n{opening}{{% endif %}}"
    )


def switch(off, on=""):
    return f"{{{{ {off!r} if enable_thinking is false else {on!r} }}}}"


AS_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
NINE_CHARACTERS = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
    "{{ raise_exception('An id has nine characters.') if id | length != 9 }}{% endfor %}"
)
HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
THOUGHT, NO_THOUGHT = f"<think>\n{REASONING}\n</think>\n\n", "<think>\n\n</think>\n\n"
STYLES = {
    "hermes": Style(
        ("<think>", "</think>", "<tool_call>", "</tool_call>"),
        chatml(f"<tool_call>\n{AS_JSON}\n</tool_call>", opening=switch(NO_THOUGHT)),
        THOUGHT,
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        words=WORDS,
    ),
    "qwen xml": Style(
        ("<think>", "</think>", "<tool_call>", "</tool_call>"),
        chatml(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
            "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            opening=switch(NO_THOUGHT, "<think>\n"),
        ),
        THOUGHT.removeprefix("<think>\n"),
        "<tool_call>\n<function=book>\n"
        + "".join(
            f"<parameter={key}>\n{value}\n</parameter>\n"
            for key, value in zip(FIELDS, ['Tō "kyō" {<}', "007", "[1, 2]", PRICE, "True"])
        )
        + "</function>\n</tool_call>",
        words=WORDS,
    ),
    "gemma 4": Style(
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
        chatml(
            "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | dictsort %}{{ key }}:"
            """{{ '<|"|>' + value + '<|"|>' if value is string else value | tojson }}{{ ',' if not loop.last }}"""
            "{% endfor %}}<tool_call|>",
            thought="<|channel>thought\n{{ m.reasoning_content }}\n<channel|>",
            opening=switch("<|channel>thought\n<channel|>"),
        ),
        f"<|channel>thought\n{REASONING}\n<channel|>",
        '<|tool_call>call:book{city:<|"|>Tō "kyō" {<}<|"|>,code:<|"|>007<|"|>,days:[1,2],'
        f"price:{PRICE},wet:true}}<tool_call|>",
        words=WORDS,
    ),
    "harmony": Style(
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"),
        HARMONY,
        f"<|channel|>analysis<|message|>{REASONING}<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{ARGUMENTS}",
        f"<|channel|>final<|message|>{ANSWER}",
        ends=("<|call|>", "<|return|>"),
    ),
    "lfm2": Style(
        ("<think>", "</think>", "<|tool_call_start|>", "<|tool_call_end|>"),
        chatml(
            "<|tool_call_start|>[{{ f.name }}({% for key, value in f.arguments | items %}{{ key }}={{ value | tojson }}"
            "{{ ', ' if not loop.last }}{% endfor %})]<|tool_call_end|>"
        ),
        THOUGHT,
        f'<|tool_call_start|>[book(city="Tō \\"kyō\\" {{<}}", code="007", days=[1, 2], price={PRICE}, wet=True)]'
        "<|tool_call_end|>",
        words=WORDS,
    ),
    "llama 3": Style(
        ("<|python_tag|>",),
        chatml(AS_JSON.replace('"arguments"', '"parameters"'), thought=""),
        "",
        JSON_CALL.replace('"arguments"', '"parameters"'),
    ),
    "mistral list": Style(
        ("[TOOL_CALLS]",),
        chatml(f"[TOOL_CALLS][{AS_JSON}]", thought="", check=NINE_CHARACTERS),
        "",
        f"[TOOL_CALLS][{JSON_CALL}]",
        words=WORDS,
    ),
    "mistral named": Style(
        ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"),
        chatml(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
            thought="[THINK]{{ m.reasoning_content }}[/THINK]",
            check=NINE_CHARACTERS,
        ),
        f"[THINK]{REASONING}[/THINK]",
        f"[TOOL_CALLS]book[ARGS]{ARGUMENTS}",
        words=WORDS,
    ),
}
REASONERS = [name for name, style in STYLES.items() if style.thought]


@cache
def styled_model(name, kind="byte level"):
    style = STYLES[name]
    folder = shutil.copytree(text_model(kind, *style.special), Path(tempfile.mkdtemp(dir=_folders.name), "tiny"))
    edit_json(folder / "tokenizer_config.json", chat_template=style.template)
    edit_json(folder / "generation_config.json", eos_token_id=[*map(read_tokenizer(folder).token_to_id, style.ends)])
    return folder
