"""JSON schemas and tool calls. The models are random, so whatever is valid is the grammar's doing."""

import json
import shutil
from functools import cache

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import TEMPLATE, script, text_model
from support import edit_json, run_python
from tokenizer_kinds import KINDS

import bypath
from bypath.checkpoint.reasoning import ReasoningSplitter
from bypath.engine.conventions.hermes import Hermes
from bypath.engine.schema import MOST_REFERENCE_DEPTH
from bypath.engine.tools import toolset
from bypath.engine.turn_parser import CallParser
from bypath.errors import UsageError


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def chain(length):
    links = {str(at): {"type": "array", "maxItems": 1, "items": {"$ref": f"#/{at + 1}"}} for at in range(length)}
    return {"$ref": "#/0", **links, str(length): {"type": "null"}}


WORD, SMALL = {"type": "string", "maxLength": 5}, {"type": "integer", "minimum": -3, "maximum": 120}
SCHEMAS = [
    record(name=WORD, place=record(floor=SMALL, lift={"type": "boolean"})),
    {"type": "array", "items": {"$ref": "#/$defs/a"}, "maxItems": 3, "$defs": {"a": {"anyOf": [WORD, SMALL]}}},
    record(東京={"enum": ["naïve 🏮", "ｆｕｌｌ  width"]}, **{"<|im_end|>": {"const": "a<s>b"}}),
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    SMALL,
    chain(MOST_REFERENCE_DEPTH // 3),
]
WEATHER = {"type": "object", "properties": {"city": {"$ref": "#/$defs/a"}}, "required": ["city"], "$defs": {"a": WORD}}
TOOLS = [tool("weather", WEATHER), tool("時刻", None)]
ASKED = [{"role": "user", "content": "A heron?"}]
CONVENTIONS = {"hermes": (), "special hermes": ("<tool_call>", "</tool_call>"), "granite": ("<|tool_call|>",)}
OSLO, CLOCK = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "時刻", "arguments": {}}'
BOTH = [("weather", {"city": "Oslo"}), ("時刻", {})]


@cache
def engine_for(kind="byte level", convention="hermes"):
    return bypath.Engine(text_model(kind, *CONVENTIONS[convention]), threads=1)


def written(convention, *calls):
    if convention == "granite":
        return f"<|tool_call|>[{', '.join(calls)}]"
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def called(calls):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_every_answer_meets_its_schema(kind, schema):
    fields = {"json_schema": schema, "top_k": 50, "min_p": 0.01, "presence_penalty": 1}
    answers = engine_for(kind).generate(["A heron"], 200, 1.5, 0, n=6, **fields)
    for answer in answers:
        assert answer.finish_reason == "stop"
        jsonschema_rs.validate(schema, json.loads(answer.text))
    assert "".join(engine_for(kind).stream("A heron", 200, 1.5, 0, **fields)) == answers[0].text


def test_a_schema_changes_nothing_in_an_answer_that_meets_it(monkeypatch):
    engine, text = engine_for(), '{"a": [1, "Zoë"], "b":null}'
    script(engine._runtime, monkeypatch, text)
    assert engine.chat(ASKED, json_schema={"type": "object"}).text == engine.chat(ASKED).text == text
    cut = engine.chat(ASKED, json_schema={"type": "object"}, max_new_tokens=3)
    assert (cut.finish_reason, text.startswith(cut.text)) == ("length", True)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "integer", "minimum": 3, "maximum": 1}, "minimum"),
        ({"oneOf": [WORD, {"type": "string"}]}, "Use anyOf"),
        ({"$ref": "#"}, "no value matches"),
        ({"$ref": "other.json"}, "other.json"),
        ({"enum": ["a" * 200_000]}, "100,000"),
        ({"enum": [{1, 2}]}, "not JSON"),
        (chain(1000), "too many .refs"),
        ('{"type": "object"}', "must be a dict"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_its_cause(schema, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        engine_for().generate(["A"], json_schema=schema)
    assert len(str(refusal.value)) < 400 and "x-guidance" not in str(refusal.value)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_required_or_named_call_meets_its_schema(kind, convention):
    def calls(choice, seed):
        options = {"tool_choice": choice, "parallel_tool_calls": seed % 2, "temperature": 1.5, "seed": seed}
        answer = engine_for(kind, convention).chat(ASKED, TOOLS, **options)
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert len(answer.tool_calls) == 1 or (choice == "required" and seed % 2)
        return called(answer.tool_calls)

    for name, arguments in (call for seed in range(4) for call in calls("required", seed)):
        jsonschema_rs.validate({"weather": WEATHER, "時刻": {"const": {}}}[name], arguments)
    assert calls({"type": "function", "function": {"name": "時刻"}}, 1) == [("時刻", {})]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_calls_that_the_model_chooses_are_found_and_can_be_sent_back(convention, monkeypatch):
    engine, calls = engine_for("sentencepiece", convention), written(convention, OSLO, CLOCK)
    script(engine._runtime, monkeypatch, "Let me see.\n" + calls)
    answer = engine.chat(ASKED, TOOLS)
    assert (answer.text, called(answer.tool_calls), answer.finish_reason) == ("Let me see.", BOTH, "tool_calls")
    assert len({call["id"] for call in answer.tool_calls}) == 2
    assert called(engine.chat(ASKED, TOOLS, parallel_tool_calls=False).tool_calls) == BOTH[:1]
    assert engine.chat(ASKED, TOOLS, tool_choice="none").tool_calls == []
    again = engine.chat_prompt([*ASKED, {"role": "assistant", "content": None, "tool_calls": answer.tool_calls}])
    assert OSLO in engine._encoder.tokenizer.decode(again)


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_a_strict_tool_is_constrained_once_the_model_calls(convention, monkeypatch):
    engine, strict = engine_for(convention=convention), [tool("weather", WEATHER, strict=True)]
    script(engine._runtime, monkeypatch, "Well. " + written(convention, '{"name": "weather", "arguments": {"x": 1}}'))
    assert called(engine.chat(ASKED, TOOLS).tool_calls) == [("weather", {"x": 1})]
    answer = engine.chat(ASKED, strict, parallel_tool_calls=False)
    assert answer.text == "Well."
    jsonschema_rs.validate(WEATHER, called(answer.tool_calls)[0][1])
    script(engine._runtime, monkeypatch, "No need.")
    assert engine.chat(ASKED, strict).text == "No need."


def test_tools_and_a_schema_allow_a_call_or_an_answer(monkeypatch):
    engine = engine_for(convention="granite")
    script(engine._runtime, monkeypatch, "<|tool_call|>")
    assert engine.chat(ASKED, [tool("時刻", None, strict=True)], json_schema=SMALL).tool_calls
    script(engine._runtime, monkeypatch, "42")
    assert engine.chat(ASKED, TOOLS, json_schema=SMALL).text == "42"


@pytest.mark.parametrize(
    ("text", "shown", "expected"),
    [
        (f"Hm.\n{written('hermes', OSLO, CLOCK)}\n", "Hm.", BOTH),
        (f"<tool_call>[{OSLO},\n{CLOCK}]", "", BOTH),
        (f"<tool_call>{OSLO}", "", BOTH[:1]),
        (
            f"<tool_call>{{oops}}</tool_call> {written('hermes', OSLO)}Done",
            "<tool_call>{oops}</tool_call>Done",
            BOTH[:1],
        ),
        (written("hermes", OSLO.replace("Oslo", "</tool_call>")), "", [("weather", {"city": "</tool_call>"})]),
        ('<|tool_call|>[{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}]', "", BOTH[:1]),
        (f"<|tool_call|>[{OSLO[:-5]}", f"[{OSLO[:-5]}", []),
        *((text, text, []) for text in ("a < b <tool \n", written("hermes", '{"name": "other"}'), "<tool_call>[]")),
    ],
)
@given(size=st.integers(1, 30))
def test_the_calls_do_not_depend_on_how_the_text_is_cut(text, shown, expected, size):
    parser = CallParser(Hermes(), toolset(TOOLS))
    parts = [parser.push(text[at : at + size], at + size >= len(text)) for at in range(0, len(text), size)]
    assert "".join(part.text for part in parts) == shown
    assert called(call for part in parts for call in part.calls) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS[0]}, "must be a list"),
        ({"tools": [TOOLS[0], {"type": "web_search"}]}, r"tools\[1\]"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tool_choice": "required"}, "at least one tool"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "'other'"),
        ({"n": 2}, "n must be 1"),
    ],
)
def test_a_mistake_in_the_tools_is_named(options, cause):
    with pytest.raises(UsageError, match=cause):
        engine_for().chat(ASKED, **options)


def test_a_warm_start_with_a_schema_and_tools_imports_no_torch():
    engine_for()
    printed = run_python(f"""
        import sys, bypath
        engine = bypath.Engine({str(text_model("byte level"))!r}, threads=1)
        answer = engine.chat({ASKED}, {TOOLS}, tool_choice="required", parallel_tool_calls=False)
        print(answer.finish_reason, {{"torch", "transformers"}} & set(sys.modules))
    """)
    assert printed == "tool_calls set()"


def reasoning_engine(tmp_path, tags, opening):
    """`opening` ends each of its prompts."""
    folder = shutil.copytree(text_model("byte level", *tags), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE + "{{ '%s' }}" % opening)  # noqa: UP031
    return bypath.Engine(folder, threads=1)


@pytest.mark.parametrize("tags", [(), ("<think>", "</think>")], ids=["text", "special"])
@pytest.mark.parametrize("opening", ["", "<think>\\n"])
@pytest.mark.parametrize(
    "tools", [TOOLS, [tool("weather", record(city=WORD), strict=True), TOOLS[1]]], ids=["free", "strict"]
)
def test_a_call_that_is_only_weighed_is_not_made(tags, opening, tools, tmp_path, monkeypatch):
    engine, weighed = reasoning_engine(tmp_path, tags, opening), written("hermes", OSLO)
    thought = ("" if opening else "<think>") + f"Or {weighed}? No."
    ids = script(engine._runtime, monkeypatch, f"{thought}</think>\n{written('hermes', CLOCK)}")
    answer = engine.chat(ASKED, tools, parallel_tool_calls=False)
    assert (called(answer.tool_calls), answer.finish_reason) == (BOTH[1:], "tool_calls")
    assert (answer.reasoning, answer.text) == (f"Or {weighed}? No.", "")
    cut = engine.chat(ASKED, tools, max_new_tokens=len(script(engine._runtime, monkeypatch, thought)) - 1)
    assert (cut.tool_calls, cut.finish_reason, len(cut.token_ids) < len(ids)) == ([], "length", True)


def test_a_tag_in_a_calls_arguments_opens_nothing_and_a_required_call_is_made(tmp_path, monkeypatch):
    engine = reasoning_engine(tmp_path, (), "<think>")
    script(engine._runtime, monkeypatch, "Hm.</think>")
    assert engine.chat(ASKED, TOOLS[1:], tool_choice="required", parallel_tool_calls=False).tool_calls
    script(engine._runtime, monkeypatch, "</think>" + written("hermes", OSLO.replace("Oslo", "<think>"), CLOCK))
    assert called(engine.chat(ASKED, TOOLS).tool_calls) == [("weather", {"city": "<think>"}), BOTH[1]]


@pytest.mark.parametrize(
    "before",
    [
        "<tool_call>{oops <think>maybe WEIGHED no</think>",
        "<think>" + written("hermes", OSLO.replace("Oslo", "</think>")) + " or WEIGHED no</think>",
        '<think><tool_call>{"name": "wea\n</think>',
        "Qwen uses the `<think>` tag.",
    ],
)
def test_only_a_real_tag_opens_or_ends_the_reasoning(before, tmp_path, monkeypatch):
    engine, before = reasoning_engine(tmp_path, (), ""), before.replace("WEIGHED", written("hermes", OSLO))
    script(engine._runtime, monkeypatch, f"{before}\n{written('hermes', CLOCK)}")
    assert called(engine.chat(ASKED, TOOLS).tool_calls) == BOTH[1:]


@given(size=st.integers(1, 12))
def test_reasoning_does_not_depend_on_how_the_text_is_cut(size):
    splitter, text = ReasoningSplitter(is_open=False), "a <th<think>b </th</think>c<think>d</thi"
    runs = [
        run for at in range(0, len(text), size) for run in splitter.push(text[at : at + size], at + size >= len(text))
    ]
    assert "".join(part for part, _ in runs) == text
    assert "".join(part for part, is_reasoning in runs if not is_reasoning) == "a <thc"
