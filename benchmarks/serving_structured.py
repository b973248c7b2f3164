"""Structured output and tool calls through the `openai` client: how many are valid, and what the grammar costs."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial
from typing import Annotated, Literal

import numpy as np
import openai
from common import THREADS, interleaved, print_row, ratio
from pydantic import BaseModel, Field, create_model
from server_process import serving

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROUNDS = 3
SYSTEM = {"role": "system", "content": "Answer in brief JSON."}
CITIES = ["Paris", "東京", "Cairo", "São Paulo", "Москва", "Nairobi", "Sydney", "Zürich", "Lima", "Αθήνα"]


class Point(BaseModel):
    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)


class Sight(BaseModel):
    name: str
    free: bool


def model(name, /, **fields):
    return create_model(name, **{key: (kind, ...) for key, kind in fields.items()})


def listed(kind, least, most):
    return Annotated[list[kind], Field(min_length=least, max_length=most)]


ASKED = {
    "Give the country and population of {}.": model("Flat", country=str, population=int),
    "Give the name and position of {}.": model("Nested", name=str, position=Point),
    "What is the climate of {}?": model("Enum", climate=Literal["tropical", "dry", "temperate", "cold"]),
    "Name two dishes of {}.": model("Strings", dishes=list[str]),
    "Name two sights of {}, and if each is free.": model("Objects", sights=listed(Sight, 1, 2)),
    "{}の国と地域は?": model("Japanese", 国=str, 地域=Literal["アジア", "ヨーロッパ", "アフリカ", "その他"]),
    "Give the river of {}, or null, and if it is a capital.": model("Optional", river=str | None, capital=bool),
    "Give the airport code of {}.": model("Pattern", code=Annotated[str, Field(pattern="^[A-Z]{3}$")]),
    "Pick a date and mood to visit {}.": model("Dated", day=date, mood=Literal["☀️ heiter", "🌧 trüb"]),
    "Rate {} from 1 to 5, in a 2 by 2 grid.": model("Grid", grid=listed(listed(Literal[1, 2, 3, 4, 5], 2, 2), 2, 2)),
}


class Weather(BaseModel):
    """Get the current weather in a city."""

    city: str


def chat(question):
    return [SYSTEM, {"role": "user", "content": question}]


def validity(create):
    """`parse` validates each answer with pydantic, and raises if one is cut short."""

    def is_valid(question, kind):
        try:
            return isinstance(create(messages=chat(question), response_format=kind).choices[0].message.parsed, kind)
        except (openai.LengthFinishReasonError, ValueError) as error:
            print(f"{question} {error}")
            return False

    with ThreadPoolExecutor(10) as pool:
        asked = [pool.submit(is_valid, text.format(city), kind) for text, kind in ASKED.items() for city in CITIES]
    print_row("Valid objects", f"{sum(each.result() for each in asked)} of {len(asked)}")


def speed(create):
    """Each schema's answer beside a free one of as many tokens: whole requests, with the prompt in the prefix cache."""

    def timed(**options):
        started = time.perf_counter()
        create(**options)
        return time.perf_counter() - started

    tokens, seconds = 0, {"schema": np.zeros(ROUNDS), "free": np.zeros(ROUNDS)}
    for text, kind in ASKED.items():
        messages = chat(text.format(CITIES[0]))
        count = create(messages=messages, response_format=kind).usage.completion_tokens
        contenders = {
            "schema": partial(timed, messages=messages, max_tokens=count, response_format=kind),
            "free": partial(timed, messages=messages, max_tokens=count, extra_body={"ignore_eos": True}),
        }
        tokens += count
        for name, rounds in interleaved(contenders, ROUNDS).items():
            seconds[name] += rounds
    for name, rounds in seconds.items():
        print_row(name, f"{tokens / np.median(rounds):.1f} tokens a second", ratio(seconds["free"], rounds))


def tool_loop(client, name):
    tool = {"name": "get_weather", "description": Weather.__doc__, "parameters": Weather.model_json_schema()}

    def turn(streams, **options):
        options |= {"model": name, "tools": [{"type": "function", "function": tool}], "temperature": 0}
        if not streams:
            return client.chat.completions.create(**options, max_tokens=60).choices[0].message
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**options, max_tokens=60, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0].message

    for choice in ("auto", "required"):
        for streams in (False, True):
            messages = [{"role": "user", "content": "What is the weather in Oslo right now?"}]
            asking = turn(streams, messages=messages, tool_choice=choice)
            assert asking.tool_calls, asking
            (call,) = asking.tool_calls
            assert "Oslo" in Weather.model_validate_json(call.function.arguments).city
            result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": 17, "sky": "rain"})}
            answer = turn(streams, messages=[*messages, asking, result]).content
            print_row(choice, "streamed" if streams else "whole", call.function.arguments, answer)
            assert "17" in answer


def refusals(create):
    many = {"enum": [f"value {number}" for number in range(50_000)]}
    for schema in ({"type": "array", "uniqueItems": True}, many):
        started, wanted = time.perf_counter(), {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        try:
            create(messages=chat("Hello"), extra_body={"response_format": wanted})
        except openai.BadRequestError as error:
            print_row(f"400 after {(time.perf_counter() - started) * 1000:.0f} ms", error.body["message"])
        else:
            raise AssertionError("The schema was not refused.")


if __name__ == "__main__":
    parts = ["validity", "speed", "tools", "refusals"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--threads", type=int, default=THREADS)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with serving(arguments.model, "--threads", arguments.threads) as (_, port):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

        def create(**options):
            defaults = {"model": arguments.model, "temperature": 0, "max_tokens": 200}
            is_free = "response_format" not in options
            return (client.chat.completions.create if is_free else client.chat.completions.parse)(**defaults | options)

        for part in arguments.only:
            if part == "tools":
                tool_loop(client, arguments.model)
            else:
                {"validity": validity, "speed": speed, "refusals": refusals}[part](create)
