"""The three APIs, through their official clients, and what agents do with them."""

import json
import logging

import anthropic
import openai
import pytest
import requests
from pydantic import BaseModel, Field
from scripted import prompts_of, script, text_model
from turn_styles import ANSWER, ARGUMENTS, PRICE, REASONING, STYLES, TOOL, styled_model

from bypath.serve import answer as answering

ASKED = [{"role": "user", "content": "Book a trip."}]
FUNCTION = TOOL["function"]
RESPONSES_TOOL = {"type": "function", "strict": False, **FUNCTION}
MESSAGES_TOOL = {"name": "book", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
QWEN = STYLES["qwen xml"]
BODIES = {
    "chat/completions": {"messages": ASKED, "max_tokens": 2},
    "responses": {"input": ASKED, "max_output_tokens": 2},
    "messages": {"messages": ASKED, "max_tokens": 2},
}


class Place(BaseModel):
    city: str = Field(max_length=6)


def anthropic_client(client, key="ignored"):
    return anthropic.Anthropic(
        base_url=str(client.base_url).removesuffix("/v1/"), api_key=key, max_retries=0, timeout=60
    )


def chat_turn(client, messages, streams):
    """Each of these gives the reasoning, the text and the calls' arguments, and adds the turn and any results."""
    options = {"model": "any", "messages": messages, "tools": [TOOL]}
    if streams:
        with client.chat.completions.stream(**options) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        message = client.chat.completions.create(**options).choices[0].message
    calls = message.tool_calls or []
    messages += [message, *({"role": "tool", "tool_call_id": call.id, "content": "Booked."} for call in calls)]
    arguments = [json.loads(call.function.arguments) for call in calls]
    return getattr(message, "reasoning_content", ""), message.content or "", arguments


def responses_turn(client, items, streams):
    options = {"model": "any", "input": items, "tools": [RESPONSES_TOOL]}
    if streams:
        with client.responses.stream(**options) as stream:
            events, response = list(stream), stream.get_final_response()
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (
            "".join(each.delta for each in events if each.type == "response.output_text.delta") == response.output_text
        )
    else:
        response = client.responses.create(**options)
    calls = [item for item in response.output if item.type == "function_call"]
    items += response.output
    items += [{"type": "function_call_output", "call_id": call.call_id, "output": "Booked."} for call in calls]
    reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
    assert (response.model, response.status) == ("tiny", "completed")
    assert bool(reasoning) == (0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens)
    return reasoning, response.output_text, [json.loads(call.arguments) for call in calls]


def messages_turn(client, messages, streams):
    options = {"model": "any", "messages": messages, "tools": [MESSAGES_TOOL], "max_tokens": 10**6}
    if streams:
        with anthropic_client(client).messages.stream(**options) as stream:
            message = stream.get_final_message()
    else:
        message = anthropic_client(client).messages.create(**options)
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Booked."} for call in calls]
    messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    assert (message.model, message.stop_reason) == ("tiny", "tool_use" if calls else "end_turn")
    texts = (
        "".join(getattr(block, kind) for block in message.content if block.type == kind)
        for kind in ("thinking", "text")
    )
    return *texts, [call.input for call in calls]


@pytest.mark.parametrize("name", STYLES)
def test_a_tool_loop_is_the_same_in_every_api_whole_and_streamed(inside, monkeypatch, name):
    (runtime, client), style = inside(model=styled_model(name)), STYLES[name]
    reasoning, prompts = REASONING * bool(style.thought), prompts_of(runtime, monkeypatch)
    for turn in (chat_turn, responses_turn, messages_turn):
        for streams in (False, True):
            history = [*ASKED]
            script(runtime, monkeypatch, style.thought + style.words + style.call, style.ends[0])
            assert turn(client, history, streams) == (reasoning, style.words, [json.loads(ARGUMENTS)])
            script(runtime, monkeypatch, style.thought + style.answer, style.ends[1])
            assert turn(client, history, streams) == (reasoning, ANSWER, [])
    # Only the Responses API writes out that a tool is not strict.
    shown = {runtime.encoder.tokenizer.decode(ids).replace(', "strict": false', "") for ids in prompts[1::2]}
    assert len(shown) == 1 and all(part in shown.copy().pop() for part in (reasoning, "007", "Booked."))


@pytest.fixture
def qwen(inside, monkeypatch):
    runtime, client = inside(model=styled_model("qwen xml"), cached_prefixes=9)
    script(runtime, monkeypatch, QWEN.thought + QWEN.answer)
    return runtime, client


def post(client, path, **fields):
    return requests.post(f"{client.base_url}{path}", json=BODIES.get(path, {}) | fields)


def test_numbers_keep_their_digits_on_the_wire(qwen, monkeypatch):
    runtime, client = qwen
    script(runtime, monkeypatch, QWEN.thought + QWEN.call)
    for stream in (False, True):
        assert PRICE in post(client, "messages", tools=[MESSAGES_TOOL], max_tokens=999, stream=stream).text


def test_structured_output_follows_the_reasoning(qwen):
    client = qwen[1]
    response = client.responses.parse(model="any", input=ASKED, text_format=Place)
    assert (type(response.output_parsed), response.output[0].content[0].text) == (Place, REASONING)
    wanted = {"format": {"type": "json_schema", "schema": {"enum": [7]}}}
    message = anthropic_client(client).messages.create(model="any", messages=ASKED, max_tokens=99, output_config=wanted)
    assert (message.content[0].thinking, message.content[1].text) == (REASONING, "7")


def test_a_call_is_required_in_every_form_that_asks_for_one(qwen):
    client, function = qwen[1], {"name": "go", "parameters": {"type": "object", "properties": {}}}
    for choice in ("required", {"type": "function", "name": "go"}):
        options = {"tools": [{"type": "function"} | function], "tool_choice": choice, "parallel_tool_calls": False}
        assert client.responses.create(model="any", input="Go.", **options).output[-1].name == "go"
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "go"}):
        options = {"tools": [{"name": "go", "input_schema": function["parameters"]}], "tool_choice": choice}
        assert post(client, "messages", max_tokens=200, **options).json()["content"][-1]["name"] == "go"
    options = {"functions": [function], "function_call": {"name": "go"}}
    (choice,) = client.chat.completions.create(model="any", messages=ASKED, **options).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "go")


def test_reasoning_is_turned_off_or_cut_short(qwen, monkeypatch):
    runtime, client = qwen
    budget = {"type": "enabled", "budget_tokens": 4}
    cut = post(client, "messages", max_tokens=99, thinking=budget).json()["content"]
    assert [block["type"] for block in cut] == ["thinking", "text"] and cut[0]["thinking"] in REASONING[:-1]
    script(runtime, monkeypatch, ANSWER)
    assert post(client, "messages", max_tokens=99).json()["content"][0]["type"] == "thinking"
    off = post(client, "messages", max_tokens=99, thinking={"type": "disabled"}).json()["content"]
    assert off == [{"type": "text", "text": ANSWER}]
    assert client.responses.create(model="any", input=ASKED, reasoning={"effort": "none"}).output_text == ANSWER
    (choice,) = client.chat.completions.create(model="any", messages=ASKED, reasoning_effort="none").choices
    assert choice.message.content == ANSWER


def test_each_api_says_why_it_stopped(qwen):
    client = qwen[1]
    assert post(client, "responses").json()["incomplete_details"] == {"reason": "max_output_tokens"}
    assert post(client, "messages").json()["stop_reason"] == "max_tokens"
    stopped = post(client, "messages", max_tokens=99, stop_sequences=["booked"]).json()
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "booked")
    counted = anthropic_client(client).messages.count_tokens(model="any", messages=ASKED).input_tokens
    assert counted == stopped["usage"]["input_tokens"] + stopped["usage"]["cache_read_input_tokens"]


def test_each_api_has_its_own_errors_and_key(inside):
    client = inside(model=text_model("byte level"), key="sesame")[1].with_options(api_key="sesame")
    asked = {"model": "any", "max_tokens": 1, "messages": ASKED}
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(client, "sesam").messages.create(**asked)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "authentication_error")
    create = anthropic_client(client, "sesame").messages.create
    assert create(**asked).usage.output_tokens == 1
    image = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}]
    for fields, cause in [
        ({"messages": [{"role": "user", "content": image}]}, "only text"),
        ({"messages": [{"role": "user", "content": "a " * 9000}]}, "too long"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "A"}]}, "End with the user's"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=cause):
            create(**asked | fields)
    with pytest.raises(openai.BadRequestError, match="stores nothing") as refusal:
        client.responses.create(model="any", input="A", previous_response_id="resp_1")
    assert refusal.value.param == "previous_response_id"


def test_users_share_no_prefix_in_any_api(qwen):
    def cached(path, name):
        own = {"metadata": {"user_id": name}} if path == "messages" else {"user": name}
        usage = post(qwen[1], path, **own).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached(path, path) for path in BODIES] == [0, 0, 0]
    assert all(cached(path, "messages") for path in BODIES)


@pytest.mark.parametrize(
    ("path", "sign"), zip(BODIES, [": keep-alive", "event: response.in_progress", "event: ping"]), ids=BODIES
)
def test_a_stream_keeps_alive_until_its_first_token(qwen, monkeypatch, held_back, path, sign):
    runtime, client = qwen
    monkeypatch.setattr(answering, "KEEP_ALIVE_SECONDS", 0.01)
    steps = held_back(runtime)
    with requests.post(f"{client.base_url}{path}", json=BODIES[path] | {"stream": True}, stream=True) as response:
        signs = (line for line in response.iter_lines(1) if line.decode() == sign)
        assert [next(signs), next(signs), next(signs)]
        steps.release(99)


def test_a_suffix_fills_in_the_middle(inside, monkeypatch):
    runtime, client = inside(model=text_model("byte level", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"))
    prompts = prompts_of(runtime, monkeypatch)
    script(runtime, monkeypatch, "b")
    assert client.completions.create(model="any", prompt="a", suffix="c").choices[0].text == "b"
    shown = runtime.encoder.tokenizer.decode(prompts[0], skip_special_tokens=False)
    assert shown == "<|fim_prefix|>a<|fim_suffix|>c<|fim_middle|>"
    with pytest.raises(openai.BadRequestError, match="filling in the middle"):
        inside()[1].completions.create(model="any", prompt="a", suffix="c")


def test_each_request_is_one_line_of_the_log_without_its_prompt(qwen, caplog):
    with caplog.at_level(logging.INFO, "bypath"):
        for path in (*BODIES, "nowhere%1B"):
            post(qwen[1], path)
        post(qwen[1], "messages")  # by its end, the others' lines are written
    lines = [record.getMessage() for record in caplog.records if record.name == "bypath"]
    assert [line.split()[:3] for line in lines[:3]] == [["POST", f"/v1/{path}", "200"] for path in BODIES]
    assert " 404" in lines[3] and not any("trip" in line or "\x1b" in line for line in lines)


def test_saved_prefixes_outlast_a_restart(launch, tmp_path):
    def cached_tokens(*users):
        with launch("--save-prefixes", tmp_path, model=text_model("byte level")) as (process, url):
            bodies = ({"prompt": list(range(5, 205)), "max_tokens": 1, "user": user} for user in users)
            usages = [requests.post(f"{url}/completions", json=body).json()["usage"] for body in bodies]
            process.terminate()
            assert process.wait(30) == 0
        return [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]

    assert (cached_tokens("ann@example"), cached_tokens("bob", "ann@example")) == ([0], [0, 199])
    assert not any(b"ann@example" in path.read_bytes() for path in tmp_path.iterdir())


def test_what_coding_agents_add_to_every_request_does_no_harm(qwen):
    def usage(line):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {line};", "Be brief.")]
        return post(qwen[1], "messages", system=system).json()["usage"]

    assert usage("cch=1")["input_tokens"] > usage("cch=2")["input_tokens"] == 1
    search = {"type": "web_search"}
    assert post(qwen[1], "responses", tools=[RESPONSES_TOOL, search]).status_code == 200
    assert post(qwen[1], "responses", tools=[RESPONSES_TOOL, search], tool_choice=search).status_code == 400


def test_a_budget_closes_the_reasoning_even_within_a_call_that_it_weighs(inside, monkeypatch):
    runtime, client = inside(model=styled_model("hermes"))
    budget = len(script(runtime, monkeypatch, '<think>Or <tool_call>{"name": "bo')) - 2
    options = {"max_tokens": budget + 9, "thinking": {"type": "enabled", "budget_tokens": budget}}
    assert "</think>" not in post(client, "messages", tools=[MESSAGES_TOOL], **options).text
