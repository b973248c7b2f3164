"""What ends with "stop" meets its schema, by a validator that the engine does not use."""

import json
from functools import cache

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import script, text_model

import bypath
from bypath.engine.schema import Schema
from bypath.errors import UsageError

BOUNDS = st.sampled_from([-100, -2.5, -1, -0.5, 0, 0.001, 0.25, 1, 2, 2.5, 10, 1e15])
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = ["^[a-c]{2,4}$", "^.{3}$", r"^\d+-\w\s?$", "^(ab|c)+$", "^é|x$", r"^[^a-z]\.$"]
KEYS = st.sampled_from(["a", "b", "é", 'q"', "a\n"])


@st.composite
def numbers(draw):
    low, high = sorted(draw(st.lists(BOUNDS, min_size=2, max_size=2, unique=True)))
    lower, upper = (
        draw(st.sampled_from([name, f"exclusive{name.title()}", "x-none"])) for name in ("minimum", "maximum")
    )
    return {"type": draw(st.sampled_from(["number", "integer", ["number", "null"]])), lower: low, upper: high}


def containers(inner):
    properties = {"properties": st.dictionaries(KEYS, inner, max_size=2)}
    return st.one_of(
        st.fixed_dictionaries({"type": st.just("array"), "items": inner, "maxItems": st.integers(1, 3)}),
        st.fixed_dictionaries(
            {"type": st.just("object"), "additionalProperties": inner | st.just(False), **properties}
        ),
        st.fixed_dictionaries({"type": st.just("object"), "required": st.lists(KEYS, unique=True), **properties}),
        st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=1, max_size=2)}),
    )


SCHEMAS = st.recursive(
    st.one_of(
        numbers(),
        st.sampled_from(FORMATS).map(lambda name: {"type": "string", "format": name}),
        st.sampled_from(PATTERNS).map(lambda pattern: {"type": "string", "pattern": pattern}),
        st.integers(0, 3).map(lambda least: {"type": "string", "minLength": least, "maxLength": least + 2}),
        st.sampled_from([{"enum": [2**53 - 1, 0.1, "é", None]}, {"type": "integer", "multipleOf": 7}]),
    ),
    containers,
    max_leaves=4,
)


@cache
def engine():
    return bypath.Engine(text_model("byte level"), threads=1)


def strict_object(pairs):
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def answers(schema, seed=0, n=6):
    """The bias brings short answers, and with them the values at the edges."""
    token = engine()._encoder.tokenizer.token_to_id
    bias = {token(text): 2.5 for text in ('"', "}", "]", ",", "0", "<|im_end|>")}
    found = engine().generate(["A"], 80, 1.5, seed, n=n, json_schema=schema, logit_bias=bias)
    return [json.loads(each.text, object_pairs_hook=strict_object) for each in found if each.finish_reason == "stop"]


def test_what_ends_with_stop_passes_an_independent_validator():
    checked = []

    @settings(max_examples=150)
    @given(SCHEMAS, st.integers(0, 99))
    def check(schema, seed):
        try:
            values = answers(schema, seed)
        except UsageError as error:
            assert "Unsatisfiable" in str(error) or "no value" in str(error), error
            return
        for value in values:
            jsonschema.validate(value, schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
        checked.extend(values)

    check()
    assert len(checked) > 500


@pytest.mark.parametrize(
    ("schema", "wrong", "right"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0", "0.001"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, "0", "0.5"),
        ({"type": "number", "minimum": 0, "exclusiveMaximum": 1}, "0.99999999999999999999", "0.9"),
        ({"type": "number"}, "1e999", "1e99"),
        ({"type": "string", "format": "date"}, '"2023-02-29"', '"2024-02-29"'),
        ({"type": "string", "format": "date-time"}, '"1900-02-29T10:00:00Z"', '"2000-02-29T10:00:00Z"'),
        ({"type": "string", "format": "time"}, '"12:00:60Z"', '"12:00:59.5+01:00"'),
        ({"type": "object"}, '{"a": {"a": 1}, "a": 2}', '{"a": {"a": 1}, "b": [{"a": "a"}, "a", "a"]}'),
        ({"properties": {"a": {"type": "null"}}}, r'{"\u0061": 1}', r'{"a": null, "\n": "\u0007"}'),
    ],
)
def test_a_model_that_wants_a_wrong_value_cannot_write_it(schema, wrong, right, monkeypatch):
    for text in (wrong, right):
        script(engine()._runtime, monkeypatch, text)
        written = engine().generate(["A"], 60, json_schema=schema)[0].text
        assert (written == text) == (text is right)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "maxItems": 2, "items": {"type": "null"}, "uniqueItems": False, "minContains": 0},
        {"type": "object", "additionalProperties": False, "propertyNames": {"type": "string"}, "dependencies": {}},
        {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "number", "format": "double", "minimum": -1.79e308, "maximum": 1.79e308},
        {"anyOf": [{"not": {}}, {"type": "string", "maxLength": 2, "format": "password"}]},
        {"$ref": "#/components/A", "components": {"A": {"type": "boolean", "uniqueItems": True, "if": {}}}},
        {"type": "array", "items": [{"const": 1}], "additionalItems": False, "$schema": "http://a.example/draft"},
        {"type": "boolean", "description": "я" * 49_000},
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_what_constrains_nothing_is_no_reason_to_refuse(schema):
    values = answers(schema)
    assert values and all(jsonschema.Draft201909Validator(schema).is_valid(value) for value in values)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"enum": [2**53 + 1]}, "too large"),
        ({"const": {"id": [-(10**19)]}}, "too large"),
        ({"type": "integer", "minimum": 2**60}, "too large"),
        ({"type": "boolean", "description": "я" * 50_000}, "100,000"),
        ({"type": "string", "pattern": "a?" * 501}, "limit of 500"),
        ({"patternProperties": {"(a|)" * 501: {}}}, "limit of 500"),
        ({"type": "string", "pattern": "^(b|(a{101}){100})$"}, "10,000"),
        ({"type": "string", "minLength": 10**9}, "10,000"),
        ({"type": "string", "format": "isbn"}, "isbn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_limit_is_named_before_any_token(schema, cause):
    with pytest.raises(UsageError, match=cause):
        engine().stream("A", json_schema=schema)


def test_checking_a_value_cannot_take_for_ever():
    links = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(60)}
    with pytest.raises(UsageError, match="follows more"):
        Schema({"$ref": "#/$defs/0", "$defs": links | {"60": {"type": "null"}}}).accepts(None)


def test_an_answer_that_is_cut_or_wrong_never_ends_with_stop(monkeypatch):
    script(engine()._runtime, monkeypatch, "[1, 2]")
    assert engine().generate(["A"], json_schema={"type": "array"}, stop=",")[0].finish_reason == "length"
    monkeypatch.setattr(Schema, "accepts_text", lambda *_: False)
    with pytest.raises(UsageError, match="does not meet it"):
        engine().generate(["A"], json_schema={"type": "array"})


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"$id": "#/properties/a", "const": 1, "required": True}, "b": {"const": 1}},
        {"a": {"oneOf": [{"const": 1}]}, "b": {"$ref": "#/properties/a/oneOf/0"}},
        {"a": {"const": 1}, "b": {"$ref": "#/properties/c/items/0"}, "c": {"not": {}, "items": [{"const": 1}]}},
    ],
)
def test_older_spellings_and_references_into_them_work(properties):
    schema = {"type": "object", "properties": properties, "required": ["a", "a", "b"], "additionalProperties": False}
    assert answers(schema, n=1) == [{"a": 1, "b": 1}]


def test_a_format_takes_nothing_from_an_enum():
    assert answers({"type": "string", "format": "email", "enum": ["o'neil@x.org"]}, n=1) == ["o'neil@x.org"]


def test_the_validator_is_given_no_pattern_that_is_dear_to_compile():
    schema = Schema({"patternProperties": {r"^k\p{L}{1,60}$": {"type": "null"}}, "additionalProperties": False})
    assert "patternProperties" in schema.rule and "patternProperties" not in schema._checked
    assert schema.accepts({"ka": None})
