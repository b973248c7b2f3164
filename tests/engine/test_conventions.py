"""Reasoning and tool calls, in each family's convention."""

import json
import re
import shutil
from functools import cache

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import script, text_model
from support import edit_json
from transformers import AutoTokenizer
from turn_styles import ANSWER, ARGUMENTS, PRICE, REASONERS, REASONING, STYLES, TOOL, chatml, styled_model

import bypath
from bypath.checkpoint.chat import ChatTemplate
from bypath.engine.literals import as_value, to_json
from bypath.errors import UsageError

ASKED = [{"role": "user", "content": "Book a trip."}]
STRICT = TOOL | {"function": TOOL["function"] | {"strict": True}}


@cache
def engine_for(name, kind="byte level"):
    return bypath.Engine(styled_model(name, kind), threads=1)


def said(answer):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in answer.tool_calls]
    return answer.reasoning, answer.text, calls, answer.finish_reason


def calling(name):
    """The turn, and what it must be read as."""
    style = STYLES[name]
    read = (REASONING * bool(style.thought), style.words, [("book", ARGUMENTS)], "tool_calls")
    return style.thought + style.words + style.call, read


@pytest.mark.parametrize("name", STYLES)
@settings(max_examples=12)
@given(size=st.integers(1, 40), spells_tags=st.booleans())
def test_a_turn_reads_the_same_however_its_tokens_are_cut(name, size, spells_tags):
    engine, style, (turn, expected) = engine_for(name), STYLES[name], calling(name)
    tags = "|".join(map(re.escape, style.special))
    spells_tags &= name != "harmony"
    pieces = re.findall(f".{{1,{size}}}" if spells_tags else f"{tags}|(?:(?!{tags}).){{1,{size}}}", turn, re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        script(engine._runtime, patch, pieces, style.ends[0])
        assert said(engine.chat(ASKED, [TOOL])) == expected


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("name", STYLES)
def test_the_next_turn_renders_as_in_transformers(name, kind, monkeypatch):
    engine, style, (turn, expected) = engine_for(name, kind), STYLES[name], calling(name)
    script(engine._runtime, monkeypatch, turn, style.ends[0])
    first = engine.chat(ASKED, [TOOL])
    (call,) = first.tool_calls
    assert said(first) == expected

    def chat(call, **reasoning):
        asking = {"role": "assistant", "content": first.text, "tool_calls": [call], **reasoning}
        return [*ASKED, asking, {"role": "tool", "tool_call_id": call["id"], "content": "Booked."}]

    parsed = call | {"function": {"name": "book", "arguments": json.loads(ARGUMENTS)}}
    theirs = AutoTokenizer.from_pretrained(styled_model(name, kind)).apply_chat_template(
        chat(parsed, reasoning_content=first.reasoning, thinking=first.reasoning), [TOOL], add_generation_prompt=True
    )
    for field in ("reasoning_content", "reasoning"):
        assert engine._encoder.chat(chat(call, **{field: first.reasoning}), tools=[TOOL]) == theirs["input_ids"]
    script(engine._runtime, monkeypatch, style.thought + style.answer, style.ends[1])
    last = engine.chat(chat(call | {"id": "an id from another server"}), [TOOL])
    assert said(last) == (expected[0], ANSWER, [], "stop")


@pytest.mark.parametrize("name", STYLES)
def test_a_grammar_lets_a_right_call_through_after_the_reasoning(name, monkeypatch):
    engine, style, (turn, expected) = engine_for(name), STYLES[name], calling(name)
    script(engine._runtime, monkeypatch, turn, style.ends[0])
    assert said(engine.chat(ASKED, [STRICT])) == expected
    script(engine._runtime, monkeypatch, style.thought + style.call, style.ends[0])
    assert said(engine.chat(ASKED, [TOOL], tool_choice="required")) == (expected[0], "", *expected[2:])
    script(engine._runtime, monkeypatch, style.thought + style.answer, style.ends[1])
    assert said(engine.chat(ASKED, [STRICT])) == (expected[0], ANSWER, [], "stop")


SHORT = {"type": "string", "maxLength": 4}
BOUNDED = {
    "word": SHORT,
    "count": {"type": "integer", "minimum": -3, "maximum": 99},
    "mode": {"enum": ["by sea", "7"]},
    "flag": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
    "inner": {"type": "object", "properties": {"a": {"$ref": "#/$defs/short"}}, "additionalProperties": False},
}
SCHEMAS = {
    "plain": {"type": "object", "properties": BOUNDED, "required": ["word", "mode"], "$defs": {"short": SHORT}},
    "intricate": {"type": "object", "anyOf": [{"const": {"a": 1}}, {"const": {"b c": ["é"]}}]},
    "empty": {"type": "object", "properties": {}},
}


@pytest.mark.parametrize("schema", SCHEMAS)
@pytest.mark.parametrize("name", STYLES)
def test_a_required_call_of_a_random_model_meets_its_schema(name, schema):
    tools = [{"type": "function", "function": {"name": "go", "parameters": SCHEMAS[schema]}}]
    options = {"think": False, "tool_choice": "required", "parallel_tool_calls": False, "temperature": 1.5}
    for seed in range(6):
        answer = engine_for(name).chat(ASKED, tools, seed=seed, **options)
        assert (answer.text, answer.finish_reason, len(answer.tool_calls)) == ("", "tool_calls", 1)
        jsonschema_rs.validate(SCHEMAS[schema], json.loads(answer.tool_calls[0]["function"]["arguments"]))


@pytest.mark.parametrize("name", STYLES)
def test_a_strict_tool_never_gets_a_wrong_call(name, monkeypatch):
    engine, style = engine_for(name), STYLES[name]
    script(engine._runtime, monkeypatch, style.thought + style.call.replace("price", "prize"), style.ends[0])
    assert "prize" in engine.chat(ASKED, [TOOL]).tool_calls[0]["function"]["arguments"]
    answer = engine.chat(ASKED, [STRICT], parallel_tool_calls=False)
    assert answer.tool_calls or answer.finish_reason == "length"
    for call in answer.tool_calls:
        jsonschema_rs.validate(TOOL["function"]["parameters"], json.loads(call["function"]["arguments"]))


@pytest.mark.parametrize("name", REASONERS)
def test_a_schema_binds_only_the_answer(name, monkeypatch):
    engine, style = engine_for(name), STYLES[name]
    script(engine._runtime, monkeypatch, style.thought + style.answer, style.ends[1])
    answer = engine.chat(ASKED, json_schema={"enum": [1, 7]})
    assert (answer.reasoning, answer.text in ("1", "7"), answer.finish_reason) == (REASONING, True, "stop")


@pytest.mark.parametrize("name", REASONERS)
def test_think_false_closes_the_reasoning_in_the_prompt(name, monkeypatch):
    engine, style = engine_for(name), STYLES[name]
    usual, off = (engine._encoder.chat(ASKED, think=think) for think in (None, False))
    assert usual == engine._encoder.chat(ASKED, think=True) != off
    closer = re.findall(r"</think>|<channel\|>|<\|end\|>|\[/THINK]", style.thought)[-1]
    assert closer in engine._encoder.tokenizer.decode(off[len(usual) - 3 :], skip_special_tokens=False)
    script(engine._runtime, monkeypatch, style.answer, style.ends[1])
    assert said(engine.chat(ASKED, think=False)) == ("", ANSWER, [], "stop")


@pytest.mark.parametrize("name", REASONERS)
def test_reasoning_that_is_cut_short_is_not_the_answer(name, monkeypatch):
    engine = engine_for(name)
    ids = script(engine._runtime, monkeypatch, STYLES[name].thought.partition(" book.")[0])
    assert said(engine.chat(ASKED, max_new_tokens=len(ids) - 1)) == ("A trip, so\nI must", "", [], "length")


@pytest.mark.parametrize("name", ["hermes", "qwen xml", "gemma 4", "mistral named"])
def test_several_calls_in_a_turn(name, monkeypatch):
    engine, style = engine_for(name), STYLES[name]
    joint = "\n" * style.call.startswith("<tool_call>")
    script(engine._runtime, monkeypatch, style.thought + joint.join([style.call] * 2))
    for tool in (TOOL, STRICT):
        assert said(engine.chat(ASKED, [tool]))[1:3] == ("", [("book", ARGUMENTS)] * 2)
    assert len(engine.chat(ASKED, [TOOL], parallel_tool_calls=False).tool_calls) == 1


@pytest.mark.parametrize("name", STYLES)
def test_a_call_that_is_broken_or_to_another_tool_stays_text(name, monkeypatch):
    engine, style = engine_for(name), STYLES[name]
    for call in (style.call.replace("book", "cook"), style.call.partition("price")[0]):
        script(engine._runtime, monkeypatch, style.thought + call, style.ends[1])
        answer = engine.chat(ASKED, [TOOL])
        assert (answer.tool_calls, answer.finish_reason, "007" in answer.text) == ([], "stop", True)


def test_a_template_that_writes_no_calls_gets_the_form_that_its_tokenizer_has(monkeypatch):
    style = STYLES["lfm2"]
    engine = bypath.Engine(text_model("byte level", *style.special), threads=1)
    script(engine._runtime, monkeypatch, call := style.call.replace(PRICE, "2.5").replace("True", "true"))
    turn = {"role": "assistant", "tool_calls": engine.chat(ASKED, [TOOL]).tool_calls}
    assert call in engine._encoder.tokenizer.decode(engine.chat_prompt([*ASKED, turn]), skip_special_tokens=False)


def test_tools_are_refused_if_the_template_writes_calls_that_we_cannot_read(tmp_path):
    folder = shutil.copytree(text_model("byte level"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=chatml("<invoke {{ f.name }}>{{ f.arguments }}</invoke>"))
    engine = bypath.Engine(folder, threads=1)
    with pytest.raises(UsageError, match="cannot read"):
        engine.chat(ASKED, [TOOL])
    assert engine.chat(ASKED, json_schema={"const": 1}).text == "1"


def test_harmonys_markers_count_only_as_their_own_tokens(monkeypatch):
    engine, style, quoted = engine_for("harmony"), STYLES["harmony"], "<|end|> to=functions.book<|message|>{}"
    script(engine._runtime, monkeypatch, [style.answer, *quoted], style.ends[1])
    assert said(engine.chat(ASKED, [TOOL])) == ("", ANSWER + quoted, [], "stop")
    before, after = style.call.split("007")
    script(engine._runtime, monkeypatch, [before, *"<|end|>", after], style.ends[0])
    assert said(engine.chat(ASKED, [TOOL]))[2] == [("book", ARGUMENTS.replace("007", "<|end|>"))]


@pytest.mark.parametrize(
    ("name", "turn", "calls"),
    [
        ("hermes", "It says `CALL`, which I will not run.", 0),
        ("hermes", "I will read `a.py`CALL", 1),
        ("hermes", 'The code strips "<think>" tags.CALL', 1),
        ("qwen xml", "</think>One moment.BARE", 1),
    ],
)
def test_a_quoted_tag_is_text_and_a_missing_one_is_forgiven(name, turn, calls, monkeypatch):
    engine, call = engine_for(name), STYLES[name].call
    script(engine._runtime, monkeypatch, turn.replace("CALL", call).replace("BARE", call.removeprefix("<tool_call>")))
    answer = engine.chat(ASKED, [TOOL])
    assert (answer.reasoning, len(answer.tool_calls), "007" in answer.text) == ("", calls, not calls)


def test_an_argument_behind_a_reference_has_its_type(monkeypatch):
    engine, style = engine_for("qwen xml"), STYLES["qwen xml"]
    fields = {"price": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}, "wet": {"$ref": "#/properties/wet"}}
    function = {"name": "book", "parameters": {"properties": fields, "$defs": {"a": {"enum": [PRICE]}}}}
    script(engine._runtime, monkeypatch, style.thought + style.call)
    arguments = json.loads(engine.chat(ASKED, [function]).tool_calls[0]["function"]["arguments"])
    assert (arguments["price"], arguments["wet"]) == (PRICE, True)


@pytest.mark.parametrize("name", STYLES)
def test_a_malformed_schema_of_a_required_tool_is_refused(name):
    for odd in ({"required": None}, {"properties": {"a": {"anyOf": 5}}}, {"properties": {"a": {"enum": 5}}}):
        function = {"name": "go", "parameters": {"properties": {}, "additionalProperties": False} | odd}
        with pytest.raises(UsageError, match="schema"):
            engine_for(name).chat(ASKED, [function], tool_choice="required")


def asking(*ids, words=""):
    calls = [{"id": each, "function": {"name": "book", "arguments": {"key": each}}} for each in ids]
    return {"role": "assistant", "content": words, "tool_calls": calls}


def result(each):
    return {"role": "tool", "tool_call_id": each, "content": each.upper()}


TURN = "[{{ m.thinking }}|{{ m.content }}{% for c in m.tool_calls %}|{{ c.function.name }} {{ c.id }}{% endfor %}]"


@pytest.mark.parametrize(
    ("refused", "later", "expected"),
    [
        ("m.tool_calls | length > 1", [asking("a", "b"), result("b"), result("a")], "[||book b][|B][||book a][|A]"),
        ("m.content and m.tool_calls", [asking("a", words="Hm"), result("a")], "[Hm||book a][|A]"),
        (
            "m.role != 'tool' and loop.index > 1 and not m.tool_calls",
            [asking("a", words="Hm"), result("a"), {"role": "assistant"}, {"role": "system", "content": "Go"}],
            "[|Hm|book a][|A\n\nGo]",
        ),
        ("m.role == 'tool'", [asking("a"), result("a")], "[||book a][|<tool_response>\nA\n</tool_response>]"),
        ("tools[0].function.description is undefined", [asking("a", "b", words="Hm")], "[|Hm|book a|book b]"),
    ],
)
def test_a_chat_that_a_template_refuses_is_changed_only_as_it_demands(refused, later, expected):
    check = "{{ raise_exception('No.') if " + refused + " }}"
    template = ChatTemplate("{{ tools[0].function.name }}{% for m in messages %}" + check + TURN + "{% endfor %}", {})
    assert template.render([*ASKED, *later], tools=[{"function": {"name": "t"}}]) == "t[|Book a trip.]" + expected


def test_words_that_a_template_would_write_after_the_result_become_reasoning():
    body = "{{ m.thinking }}{% for c in m.tool_calls %}{{ c.function.name }}{{ loop_next }}{% endfor %}{{ m.content }}"
    body = body.replace("loop_next", "messages[at].content")
    template = (
        "{% for m in messages %}{% set at = loop.index %}{% if m.role != 'tool' %}" + body + "{% endif %}{% endfor %}"
    )
    assert ChatTemplate(template, {}).render([*ASKED, asking("a", words="Hm"), result("a")]) == "Book a trip.HmbookA"


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TEXTS = st.text(st.characters(max_codepoint=0xFFFF, exclude_categories=["Cs"]), max_size=8)
VALUES = st.recursive(SCALARS | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=6)


@given(VALUES)
def test_a_literal_is_read_in_json_and_in_python(value):
    for text in (json.dumps(value), repr(value)):
        assert json.loads(to_json(as_value(text))) == value
