"""Real clients, with their default settings, against a real model: a streamed chat, and a loop that calls a tool.

It needs `pip install openai anthropic openai-agents pydantic-ai-slim[openai]`, and fails if any of them does.
"""

import asyncio
import json
import os

import agents
import anthropic
import openai
import pydantic_ai
from harness import Table, new_parser
from serving_load import serving

MODEL, HELLO = "ibm-granite/granite-3.1-1b-a400m-instruct", "In one sentence, why is the sky blue?"
QUESTION = "What is the weather in Oslo right now?"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
asked_cities = []


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    asked_cities.append(city)
    return '{"celsius": 17}'


def user(text):
    return [{"role": "user", "content": text}]


async def chat_completions():
    create, messages = openai.OpenAI().chat.completions.create, user(QUESTION)
    pieces = [chunk.choices[0].delta.content for chunk in create(model="any", messages=user(HELLO), stream=True)]
    options = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    messages.append(message := create(**options).choices[0].message)
    for call in message.tool_calls or ():
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return pieces, create(**options).choices[0].message.content


async def responses():
    create, items = openai.OpenAI().responses.create, user(QUESTION)
    pieces = [getattr(event, "delta", "") for event in create(model="any", input=HELLO, stream=True)]
    options = {"model": "any", "input": items, "tools": [{"type": "function", **FUNCTION}]}
    items += create(**options).output
    for call in [item for item in items[1:] if item.type == "function_call"]:
        result = get_weather(**json.loads(call.arguments))
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return pieces, create(**options).output_text


async def messages():
    client, turns, usual = anthropic.Anthropic().messages, user(QUESTION), {"model": "any", "max_tokens": 1024}
    with client.stream(**usual, messages=user(HELLO)) as stream:
        pieces = list(stream.text_stream)
    usual["tools"] = [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}]
    turns.append({"role": "assistant", "content": client.create(**usual, messages=turns).content})
    calls = [block for block in turns[-1]["content"] if block.type == "tool_use"]
    turns += user([{"type": "tool_result", "tool_use_id": c.id, "content": get_weather(**c.input)} for c in calls])
    return pieces, "".join(getattr(block, "text", "") for block in client.create(**usual, messages=turns).content)


async def openai_agents():
    events = agents.Runner.run_streamed(agents.Agent("Assistant"), HELLO).stream_events()
    pieces = [getattr(event.data, "delta", "") async for event in events if event.type == "raw_response_event"]
    agent = agents.Agent("Assistant", tools=[agents.function_tool(get_weather)])
    return pieces, (await agents.Runner.run(agent, QUESTION)).final_output


async def pydantic_agent():
    async with pydantic_ai.Agent("openai:any").run_stream(HELLO) as stream:
        pieces = [piece async for piece in stream.stream_text(delta=True)]
    return pieces, (await pydantic_ai.Agent("openai:any", tools=[get_weather]).run(QUESTION)).output


CLIENTS = {
    "openai, chat completions": (openai, chat_completions),
    "openai, responses": (openai, responses),
    "anthropic": (anthropic, messages),
    "openai-agents": (agents, openai_agents),
    "pydantic-ai": (pydantic_ai, pydantic_agent),
}


async def measure(table, tries):
    """The model samples, and a small one does not always call or heed its tool. Returns each client's successes."""
    successes = []
    for name, (package, run) in CLIENTS.items():
        streamed = looped = 0
        for _ in range(tries):
            asked_cities.clear()
            pieces, answer = await run()
            streamed += sum(map(bool, pieces)) > 1
            looped += any("Oslo" in city for city in asked_cities) and "17" in (answer or "")
        table.add(name, package.__version__, f"{streamed} of {tries}", f"{looped} of {tries}")
        successes += [streamed, looped]
    return successes


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--memory", default="1GB")
    parser.add_argument("--tries", type=int, default=3)
    arguments = parser.parse_args()
    table = Table("clients", arguments, "Client", "Version", "Streamed chats", "Tool loops that gave the tool's answer")
    agents.set_tracing_disabled(True)
    with serving(arguments.model, "--memory", arguments.memory) as (_, port):
        root = f"http://127.0.0.1:{port}"
        os.environ.update(OPENAI_BASE_URL=f"{root}/v1", ANTHROPIC_BASE_URL=root)
        os.environ.update(OPENAI_API_KEY="unused", ANTHROPIC_API_KEY="unused")
        successes = asyncio.run(measure(table, arguments.tries))
    table.save()
    assert all(successes)
