"""Structured output and tool calls, through OpenAI's own client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field
from scripted import prompts_of, script, text_model

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "A heron?"}]}


class Place(BaseModel):
    city: str = Field(max_length=6)


class Trip(BaseModel):
    stops: list[Place] = Field(max_length=2)
    by: Literal["ferry", "東京 train"]


TOOLS = [openai.pydantic_function_tool(Place, name="weather")]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def test_parse_gives_objects(inside, monkeypatch):
    runtime, client = inside(model=text_model("byte level"))
    answer = client.chat.completions.parse(**ASKED, response_format=Trip, n=4, seed=0)
    assert [type(each.message.parsed) for each in answer.choices] == [Trip] * 4
    text = client.completions.create(model="tiny", prompt="A", extra_body=with_schema({"const": [1]})).choices[0].text
    assert text == "[1]"
    script(runtime, monkeypatch, 'X"a": 1}')
    answer = client.chat.completions.create(**ASKED, response_format={"type": "json_object"}, max_tokens=9, seed=0)
    assert answer.choices[0].message.content.startswith("{")


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("special", [(), ("<|tool_call|>",)], ids=["hermes", "granite"])
def test_a_tool_loop(inside, monkeypatch, special, streams):
    runtime, client = inside(model=text_model("sentencepiece", *special))

    def turn(messages, **options):
        options |= {"model": "tiny", "messages": messages, "tools": TOOLS, "seed": 0}
        if not streams:
            return client.chat.completions.parse(**options)
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion()

    calls = [json.dumps({"name": "weather", "arguments": {"city": city}}) for city in ("Oslo", "Lima")]
    hermes = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    loose = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": False}}]
    script(runtime, monkeypatch, f"<|tool_call|>[{', '.join(calls)}]" if special else hermes)
    with client.chat.completions.stream(**ASKED, tools=loose) as stream:
        whole = client.chat.completions.create(**ASKED, tools=loose)
        (choice,) = (stream.get_final_completion() if streams else whole).choices
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert [json.loads(each.function.arguments)["city"] for each in choice.message.tool_calls] == ["Oslo", "Lima"]

    prompts = prompts_of(runtime, monkeypatch)
    script(runtime, monkeypatch, "It rains.")
    results = [{"role": "tool", "tool_call_id": each.id, "content": "rain"} for each in choice.message.tool_calls]
    (last,) = turn([*ASKED["messages"], choice.message, *results]).choices
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "It rains.", None)
    shown = runtime.encoder.tokenizer.decode(prompts[0])
    assert all(part in shown for part in ('"maxLength": 6', *calls, "tool\nrain"))

    forced = turn(ASKED["messages"], tool_choice={"type": "function", "function": {"name": "weather"}})
    assert [type(each.function.parsed_arguments) for each in forced.choices[0].message.tool_calls] == [Place]


def test_a_bad_schema_gets_400_and_a_slow_one_holds_up_nobody(inside, monkeypatch):
    runtime, client = inside(model=text_model("byte level"))
    odd = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    tools = [{"type": "function", "function": {"name": "a", "parameters": odd}}]
    for options, param, cause in [
        (with_schema(odd), "response_format", "uniqueItems"),
        (with_schema({"const": "a" * 200_000}), "response_format", "100,000"),
        ({"tools": tools, "tool_choice": "required"}, "tools", "uniqueItems"),
        ({"tools": [7]}, "tools", r"tools\[0\]"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause) as refusal:
            client.chat.completions.create(**ASKED, **options)
        assert refusal.value.param == param
    assert client.chat.completions.create(**ASKED, tools=tools, max_tokens=1).choices

    entered, answered, compile = threading.Event(), threading.Event(), runtime.grammars.compile
    monkeypatch.setattr(runtime.grammars, "compile", lambda lark: (entered.set(), answered.wait(60), compile(lark))[2])
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(client.chat.completions.create, **ASKED, **with_schema({"const": 1}))
        assert entered.wait(60) and client.chat.completions.create(**ASKED, max_tokens=2).choices and not slow.done()
        answered.set()
    assert slow.result().choices[0].message.content == "1"


def test_a_schema_that_proves_too_complex_later_is_the_clients_fault(inside):
    wide = {"type": "object", "properties": {f"k{number}": {} for number in range(900)}, "additionalProperties": False}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        inside(model=text_model("byte level"))[1].chat.completions.create(**ASKED, **with_schema(wide), max_tokens=9)
