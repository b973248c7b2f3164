"""A long load of streams, schemas, tools, disconnects and bad requests in all three APIs, with experts on disk.

It fails on a 5xx, an answer that breaks its schema, a place that stays taken, or memory that grows.

With --stalls, one client streams from a real model while another sends requests that are legal, and as costly as the
limits allow. It fails if the stream pauses for more than half a second.
"""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import jsonschema_rs
import psutil
from harness import Table, new_parser, random_model
from prometheus_client.parser import text_string_to_metric_families

from bypath.checkpoint.source import open_source

CLIENTS, QUEUE, MOST_GROWTH, MOST_PAUSE_SECONDS = 8, 8, 1.03, 0.5
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMPLETIONS, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"
WORDS = ["the", "ferry", "Zoë", "counts", "東京", "🏮", "seven", "baskets", "\n", "<|im_end|>"]
MALFORMED = [b"", b"{", b"\xff", b'{"prompt": 7}', rb'{"prompt": "\ud800"}', b'{"prompt": "a", "n": 99}', b"[" * 9999]
BAD_SCHEMAS = [{"type": "array", "uniqueItems": True}, {"$ref": "#"}, {"enum": ["a" * 200_000]}]
KINDS = {"text": 5, "chat": 4, "schema": 5, "required tool": 4, "optional tool": 2, "abandoned": 5}
KINDS |= {"malformed": 2, "bad schema": 1, "past the context": 1, "oversized": 1}
OUTCOMES = {2: "Requests answered", 0: "Abandoned by their client", 4: "Refused with a 4xx", 5: "Failed with a 5xx"}


@contextmanager
def serving(model, *flags, log=None):
    """Run `bypath serve` in a process of its own. Yield the process and its port."""
    command = [sys.executable, "-m", "bypath", "serve", model, "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        try:
            yield process, urlsplit(process.stdout.readline().split()[-1]).port
        finally:
            process.terminate()


@contextmanager
def posted(port, body, path=COMPLETIONS):
    """Yield the connection, with the request sent. This client is light enough to share the server's cores."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        sent = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, sent, {"Content-Type": "application/json"})
        yield connection


def get(port, path):
    with closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def tiny_model():
    """Random, with 3 MB of experts, and SmolLM2's tokenizer and chat template."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_token_experts": 16, "experts_per_token": 2, "token_expert_intermediate_size": 128}
    rest = {"intermediate_size": 128, "vocab_size": 49152, "max_position_embeddings": 1024}
    folder = random_model("served-experts", **sizes, **experts, **rest, token_expert_layers=[0, 1, 2, 3])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_source(CHAT_MODEL).path / name, folder / name)
    return folder


def new_schema(draw):
    """No two are alike, so that anything kept for each would show as growth."""
    values = [{"type": "string", "maxLength": 9}, {"enum": WORDS}, {"type": "integer", "minimum": 0, "maximum": 999}]
    properties = {f"{word}{draw.randrange(10**6)}": draw.choice(values) for word in draw.sample(WORDS, 2)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def new_request(kind, schema, draw):
    def formatted(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}

    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 40)))
    usual = {"max_tokens": draw.randint(1, 32), "n": draw.randint(1, 2), "stream": draw.random() < 0.5}
    chat = usual | {"messages": [{"role": "user", "content": text}]}
    whole = chat | {"n": 1, "max_tokens": 200}
    tools = {"tools": [{"type": "function", "function": {"name": "count", "parameters": schema}}]}
    completion = usual | {"prompt": text, "logprobs": draw.choice([None, 3]), "echo": draw.random() < 0.3}
    return {
        "text": (completion | {"stop": draw.choice(WORDS)}, COMPLETIONS),
        "chat": (chat | {"routing": draw.random() < 0.5}, CHAT),
        "schema": (whole | formatted(schema), CHAT),
        "required tool": (whole | tools | {"tool_choice": "required", "parallel_tool_calls": False}, CHAT),
        "optional tool": (chat | tools, CHAT),
        "abandoned": (chat | {"max_tokens": 300, "ignore_eos": True} | draw.choice([{}, formatted(schema)]), CHAT),
        "malformed": (draw.choice(MALFORMED), COMPLETIONS),
        "bad schema": (chat | formatted(draw.choice(BAD_SCHEMAS)), CHAT),
        "past the context": ({"prompt": "ferry " * 2000}, COMPLETIONS),
        "oversized": (b" " * 3_000_000, COMPLETIONS),
    }[kind]


def in_another_api(chat, path):
    """The same request, as far as that API can say it."""
    functions = [tool["function"] for tool in chat.get("tools", ())]
    schema = chat.get("response_format", {}).get("json_schema", {}).get("schema")
    wanted, is_required = schema and {"format": {"type": "json_schema", "schema": schema}}, "tool_choice" in chat
    if path == RESPONSES:
        body = {"input": chat["messages"], "max_output_tokens": chat["max_tokens"], "text": wanted}
        body["tools"] = [{"type": "function"} | each for each in functions]
        body |= {"tool_choice": "required", "parallel_tool_calls": False} if is_required else {}
    else:
        body = {"messages": chat["messages"], "max_tokens": chat["max_tokens"], "output_config": wanted}
        body["tools"] = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
        body |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}} if is_required else {}
    return body | {"stream": chat["stream"]}


def structured_value(body, path):
    """From a whole response, or from a stream."""
    objects = [json.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if b"{" in line]
    if path == RESPONSES:
        (item,) = objects[-1].get("response", objects[-1])["output"]
        return json.loads(item.get("arguments") or item["content"][0]["text"])
    if path == MESSAGES:
        parts = objects[0].get("content") or [each["delta"] for each in objects if "delta" in each]
        texts = (part.get("text") or part.get("partial_json", "") for part in parts)
        return parts[0].get("input") or json.loads("".join(texts))
    parts = [choice.get("message") or choice["delta"] for each in objects for choice in each["choices"]]
    arguments = [call["function"]["arguments"] for part in parts for call in part.get("tool_calls", [])]
    return json.loads("".join(arguments or [part.get("content", "") for part in parts]))


def one_request(port, draw):
    (kind,), schema = draw.choices(list(KINDS), KINDS.values()), new_schema(draw)
    (request, path), other = new_request(kind, schema, draw), draw.choice([CHAT, RESPONSES, MESSAGES])
    if path == CHAT != other:
        request = in_another_api(request, other)
    path = other if path == CHAT or isinstance(request, bytes) else path
    with posted(port, request, path) as connection:
        if kind == "abandoned":
            time.sleep(draw.random() / 10)
            return f"{path}, {kind}", 0
        response = connection.getresponse()
        body = response.read()
    if response.status == 200 and kind in ("schema", "required tool"):
        jsonschema_rs.validate(schema, structured_value(body, path))
    return f"{path}, {kind}", 500 if b'"server_error"' in body or b'"api_error"' in body else response.status


def client(port, seed, end, pause):
    draw, seen = random.Random(seed), Counter()
    while time.monotonic() < end:
        seen[one_request(port, draw)] += 1
        time.sleep(draw.expovariate(1 / pause))
    return seen


def metrics(port):
    families = text_string_to_metric_families(get(port, "/metrics"))
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def megabytes_over_a_minute(process):
    sizes = []
    for _ in range(60):
        time.sleep(1)
        sizes.append(process.memory_info().rss / 1e6)
    return statistics.median(sizes)


def heavy_requests(context):
    def constrained(schema, **more):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        return {"prompt": "a", "n": 16, "max_tokens": 24, "response_format": wanted} | more, COMPLETIONS

    ids = [5 + number % 2999 for number in range(min(context, 8192) - 64)]
    turns = [{"role": role, "content": ""} for role in ("user", "assistant")] * 2048
    tools = [{"type": "function", "function": {"name": f"t{at}", "strict": True}} for at in range(200)]
    patterns = [{"type": "string", "pattern": f"^{at}{'a?' * 500}$"} for at in range(80)]
    sampled = {"prompt": ["a"] * 7, "n": 16, "max_tokens": 24, "ignore_eos": True, "temperature": 2, "top_p": 0.999}
    everything = {"logit_bias": dict.fromkeys(map(str, range(49_000)), 1), "stop": ["a" * 1024] * 16, "logprobs": 20}
    return {
        "A prompt of 8,000 tokens, with routes": (
            {"prompt": ids, "max_tokens": 8, "n": 16, "routing": True},
            COMPLETIONS,
        ),
        "Logprobs of 7 prompts, 16 times": (
            {"prompt": [ids[at : at + 800] for at in range(7)], "n": 16, "max_tokens": 0, "echo": True, "logprobs": 20},
            COMPLETIONS,
        ),
        "112 choices with every option": (sampled | everything, COMPLETIONS),
        "A body of 2 MB": ({"prompt": "a", "max_tokens": 1, "metadata": {"a": [{}] * 500_000}}, COMPLETIONS),
        "A text of 600 kB": ({"prompt": "a " * 300_000}, COMPLETIONS),
        "4,096 messages": ({"messages": turns, "max_tokens": 1}, CHAT),
        "200 strict tools": ({"messages": turns[:1], "tools": tools, "max_tokens": 8}, CHAT),
        "A constant of 99 kB": constrained({"const": "a" * 99_000}),
        "2,500 optional properties": constrained({"properties": {f"p{at}": {"type": "null"} for at in range(2500)}}),
        "A pattern of 10,000 characters": constrained({"type": "string", "pattern": "^(a{100}){100}$"}),
        "80 patterns of 500 repeats": constrained({"anyOf": patterns}),
    }


def longest_pause(port, body, path):
    """In seconds, of a stream that goes on for as long as the heavy request does; and that request's status."""

    def heavy(sent):
        with posted(port, sent, path) as connection:
            response = connection.getresponse()
            while response.read(2**16):
                pass
            return response.status

    steady = {"prompt": "Count:", "max_tokens": 2000, "ignore_eos": True, "stream": True, "logprobs": 0, "seed": 0}
    sent, longest, answer = json.dumps(body).encode(), 0.0, None
    with ThreadPoolExecutor(1) as pool:
        while not (answer and answer.done()):
            with posted(port, steady) as connection:
                last = time.perf_counter()
                for number, _ in enumerate(connection.getresponse()):
                    longest, last = max(longest, (time.perf_counter() - last) * bool(answer)), time.perf_counter()
                    answer = answer or (pool.submit(heavy, sent) if number > 8 else None)
                    if answer and answer.done():
                        break
    return longest, answer.result()


def measure_stalls(arguments):
    table = Table("stalls", arguments, "The other client's request", "Its status", "Longest pause, seconds")
    with serving(arguments.model or CHAT_MODEL) as (_, port):
        context = json.loads(get(port, "/v1/models"))["data"][0]["limits"]["context"]
        pauses = {name: longest_pause(port, *request) for name, request in heavy_requests(context).items()}
    for name, (seconds, status) in pauses.items():
        table.add(name, status, f"{seconds:.2f}", seconds=seconds)
    table.save()
    assert max(seconds for seconds, _ in pauses.values()) <= MOST_PAUSE_SECONDS


def measure_load(arguments):
    table = Table("load", arguments, "Measure", "Result")
    flags = ["--max-queue", QUEUE, "--threads", 1, "--expert-mb", arguments.expert_mb]
    server = serving(arguments.model or tiny_model(), *flags, log=subprocess.DEVNULL)
    with server as (process, port), ThreadPoolExecutor(CLIENTS) as pool:
        end = time.monotonic() + 60 * arguments.minutes
        clients = [pool.submit(client, port, seed, end, arguments.pause) for seed in range(CLIENTS)]
        sizes = [megabytes_over_a_minute(psutil.Process(process.pid)) for _ in range(arguments.minutes)]
        seen = sum((each.result() for each in clients), Counter())
        time.sleep(2)
        counted = metrics(port)
        with posted(port, {"prompt": "a", "n": QUEUE}) as connection:
            whole_queue = connection.getresponse().status
    for hundreds, outcome in OUTCOMES.items():
        counts = {f"{kind}, {status}": count for (kind, status), count in seen.items() if status // 100 == hundreds}
        table.add(outcome, f"{sum(counts.values()):,}", counts=counts)
    table.add("Experts read from disk", f"{counted['bypath_expert_loads_total',]:,.0f}")
    table.add("Resident MB in each minute", ", ".join(f"{size:.0f}" for size in sizes), megabytes=sizes)
    table.save()
    assert max(status for _, status in seen) < 500 and ("bypath_responses_total", "500") not in counted
    assert counted["bypath_requests_running",] == counted["bypath_requests_waiting",] == 0 and whole_queue == 200
    assert sizes[-1] <= MOST_GROWTH * sizes[len(sizes) // 3], "Memory grew after the first third of the run."


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("model", nargs="?", help="A chat model. Default: a tiny random one.")
    parser.add_argument("--minutes", type=int, default=3)
    parser.add_argument("--expert-mb", type=int, default=1)
    parser.add_argument("--pause", type=float, default=2.0, help="The mean seconds between a client's requests.")
    parser.add_argument("--stalls", action="store_true", help="Measure pauses instead. Default model: SmolLM2-135M.")
    arguments = parser.parse_args()
    (measure_stalls if arguments.stalls else measure_load)(arguments)
