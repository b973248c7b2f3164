"""Limits, keys, clients that leave, requests that fail, and stopping."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests
import schemathesis
from hypothesis import HealthCheck, given, settings
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError
from scripted import text_model

from bypath.engine.text import TextGeneration
from bypath.serve import guard
from bypath.serve.guard import MOST_BODY_BYTES
from bypath.serve.origins import named_origin
from bypath.serve.protocol import ChatRequest

LONG = {"model": "tiny", "prompt": "A heron", "max_tokens": 4000, "extra_body": {"ignore_eos": True}}
SHORT = {"model": "tiny", "prompt": "A heron", "max_tokens": 30}
JSON = {"content-type": "application/json"}


def post_head(body):
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}"


def until(holds):
    deadline = time.monotonic() + 30
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def metrics(url):
    families = text_string_to_metric_families(requests.get(url.removesuffix("v1") + "metrics").text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_it_listens_on_loopback_and_counts_what_it_does(url, client):
    assert url.startswith("http://127.0.0.1:")
    before = metrics(url).get(("bypath_tokens_total", "generated"), 0)
    client.completions.create(**SHORT)
    until(lambda: metrics(url).get(("bypath_tokens_total", "generated")) == before + 30)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit_gets_413(url, chunked):
    def status(size):
        body = json.dumps(SHORT).ljust(size).encode()
        return requests.post(f"{url}/completions", iter([body]) if chunked else body, headers=JSON).status_code

    assert (status(MOST_BODY_BYTES), status(MOST_BODY_BYTES + 1)) == (200, 413)


@pytest.mark.parametrize("asked", [{"prompt": "🏮" * 5000}, {"prompt": "a " * 900_000}])
def test_more_than_the_context_gets_400(client, asked):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**SHORT | asked)
    assert refusal.value.code == "context_length_exceeded"


def test_a_token_limit_past_the_context_is_cut(client):
    answer = client.completions.create(**LONG | {"prompt": [7] * 4090, "max_tokens": 10**6})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (4096, "length")


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b"\xff\xfe\x00", b"[" * 100_000, b'{"prompt": "a", "seed": 1' + b"0" * 5000 + b"}"),
        *(rb'{"prompt": "\ud800"}', rb'{"prompt": "a", "\ud800": 1}', b'{"prompt": "a", "top_p": NaN}'),
        *(b'{"prompt": ""}', b'{"prompt": []}', b'{"prompt": [[]]}', b'{"prompt": [-1]}', b'{"prompt": [320]}'),
    ],
    ids=lambda body: str(body[:30]),
)
def test_a_malformed_body_gets_400_in_openais_form(url, body):
    response = requests.post(f"{url}/completions", body, headers=JSON)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_until_a_client_leaves(inside, held_back, stream):
    runtime, client = inside(queue=2)
    steps, body = held_back(runtime), json.dumps(SHORT | {"n": 2, "stream": stream})
    head = post_head(body)
    with socket.create_connection((client.base_url.host, client.base_url.port)) as leaving:
        leaving.sendall(f"{head}\r\n\r\n{body}".encode())
        until(lambda: len(runtime.scheduler.running) == 2)
        abandoned = list(runtime.scheduler.running)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(**SHORT)
    until(lambda: all(each.finish_reason == "cancelled" for each in abandoned))
    steps.release(100)
    assert client.completions.create(**SHORT, n=2).usage.completion_tokens == 60
    until(lambda: not runtime.scheduler.running)


def test_a_small_cache_shortens_a_chat_with_no_limit(inside):
    runtime, client = inside(cache_bytes=20_000)
    answer = client.chat.completions.create(model="tiny", messages=[{"role": "user", "content": "A heron"}])
    assert answer.usage.total_tokens == runtime.longest_request < runtime.context


def test_a_body_that_stalls_gets_408(inside, monkeypatch):
    monkeypatch.setattr(guard, "STALL_SECONDS", 0.05)
    address = inside()[1].base_url
    with socket.create_connection((address.host, address.port), timeout=30) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert stalled.recv(12) == b"HTTP/1.1 408"


def test_a_request_that_fails_harms_no_other_and_its_prompt_is_not_logged(
    inside, monkeypatch, held_back, caplog, capsys
):
    runtime, client = inside()
    expected, take = client.completions.create(**SHORT).choices[0].text, TextGeneration.take

    def failing(reply, logits):
        if reply.max_new_tokens == 7 and reply.predicted == 3:
            raise ValueError("secret".upper())
        return take(reply, logits)

    monkeypatch.setattr(TextGeneration, "take", failing)
    steps = held_back(runtime)
    with ThreadPoolExecutor() as pool:
        bad, good = (pool.submit(client.completions.create, **SHORT | {"max_tokens": most}) for most in (7, 30))
        until(lambda: len(runtime.scheduler.running) == 2)
        steps.release(200)
    assert isinstance(bad.exception(), openai.InternalServerError)
    assert good.result().choices[0].text == expected
    with pytest.raises(openai.APIError, match="failed inside"):
        list(client.completions.create(**SHORT | {"max_tokens": 7}, stream=True))
    logged = caplog.text + capsys.readouterr().err
    assert "ValueError" in logged and "SECRET" not in logged


def test_a_key_guards_all_but_health_and_sigterm_lets_a_stream_finish(launch):
    with launch(BYPATH_API_KEY="sesame") as (process, url):
        root = url.removesuffix("v1")
        assert requests.get(root + "health").json() == {"status": "ok"}
        for path in ("v1/models", "metrics"):
            for header in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer é"):
                assert requests.get(root + path, headers={"authorization": header}).status_code == 401
        client = openai.OpenAI(base_url=url, api_key="sesame")
        chunks = client.completions.create(**LONG, n=4, stream=True, stream_options={"include_usage": True})
        next(chunks)
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 16000
        assert process.wait(30) == 0
        assert "heron" not in process.stdout.read() + process.stderr.read()


def test_a_keyless_loopback_server_refuses_the_pages_of_other_sites(inside):
    def status(origin=None, host=None, **options):
        address = str(inside(**options)[1].base_url) + "completions" if options else own + "/v1/completions"
        headers = {"origin": origin, "host": host, "authorization": "Bearer sesame"}
        return requests.post(address, json=SHORT, headers=headers).status_code

    own = str(inside()[1].base_url).removesuffix("/v1/")
    assert {status(), status(own), status(host="[::1]:9"), status("http://localhost:9", "LocalHost:9")} == {200}
    for origin in ("http://other.example", "null", "http://localhost:9", ""):
        assert status(origin) == 403
    for name in ("other.example", "127.0.0.1.other.example", "localhost.other.example", "printer.local", "a:b:c"):
        assert status(f"http://{name}", name) == status(host=name) == 403
    for options in ({"key": "sesame"}, {"origins": ["http://other.example"]}):
        assert status("http://other.example", **options) == status(host="other.example", **options) == 200
    # On 0.0.0.0 it also answers to the names of its own network, and still not to other sites.
    assert {status(host=name, is_loopback=False) for name in ("bypath:8000", "box.local", "192.168.1.9")} == {200}
    assert status("http://other.example", is_loopback=False) == status(host="other.example", is_loopback=False) == 403


def test_an_empty_key_opens_no_server(command, chat_model, monkeypatch):
    monkeypatch.setenv("BYPATH_API_KEY", "")
    assert "BYPATH_API_KEY" in command("serve", chat_model, "--port=0", status=2).err


@pytest.mark.parametrize("field", ["user", "prompt_cache_key", "cache_salt", "safety_identifier"])
def test_cached_tokens_tell_nothing_of_anothers_prompt(inside, field):
    url = str(inside(model=text_model("byte level"), cached_prefixes=9)[1].base_url).rstrip("/")

    def cached(name, prompt, **more):
        body = {"prompt": prompt, "max_tokens": 1, field: name} | more
        return requests.post(f"{url}/completions", json=body).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    secret = list(range(5, 85))
    assert [cached("ann", secret), cached("bob", secret), cached(None, secret)] == [0, 0, 0]
    assert cached("ann", secret) == 79
    # Even under her name, a guess is confirmed only a whole block at a time.
    assert [cached("ann", [*secret[:length], 1, 1]) for length in (31, 40, 63, 64)] == [0, 32, 32, 64]


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        ("completions", {"stop": list("abcdefghijklmnopq")}, 400, "at most 16"),
        ("completions", {"stop": "a" * 1025}, 400, "at most 1024"),
        ("completions", {"prompt_cache_options": {"mode": "explicit"}, "metadata": {}}, 200, "choices"),
        ("embeddings", {}, 404, "no route POST /v1/embeddings. It has"),
        ("models", {}, 405, "GET /v1/models"),
    ],
)
def test_a_refusal_names_its_cause(url, path, fields, status, words):
    response = requests.post(f"{url}/{path}", json=SHORT | fields)
    assert response.status_code == status and words in response.text


def test_a_client_that_stops_reading_is_dropped(inside, monkeypatch):
    monkeypatch.setattr(guard, "STALL_SECONDS", 0.2)
    runtime, client = inside()
    body = json.dumps(SHORT | {"max_tokens": 4000, "ignore_eos": True, "n": 16, "logprobs": 20, "stream": True})
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect((client.base_url.host, client.base_url.port))
        stalled.sendall(f"{post_head(body)}\r\n\r\n{body}".encode())
        until(lambda: len(runtime.scheduler.running) == 16)
        choices = list(runtime.scheduler.running)
        until(lambda: all(each.finish_reason for each in choices))
    assert {each.finish_reason for each in choices} == {"cancelled"}


def test_ctrl_c_says_that_it_waits_and_a_second_one_stops_at_once(launch):
    with launch() as (process, url):
        chunks = openai.OpenAI(base_url=url, api_key="none").completions.create(**LONG, n=16, stream=True)
        next(chunks)
        process.send_signal(signal.SIGINT)
        assert any("Ctrl-C stops at once" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, "")


def test_cors_is_for_the_named_origins_only(inside, url, command, chat_model):
    def allowed(address, origin, method):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        response = requests.request(method, f"{address}models", headers={"origin": origin} | asking)
        return response.status_code, response.headers.get("access-control-allow-origin")

    app = "https://app.example"
    address = inside(key="sesame", origins=[named_origin("HTTPS://App.example:443/")])[1].base_url
    assert [allowed(address, app, "OPTIONS"), allowed(address, app, "GET")] == [(200, app), (401, app)]
    assert allowed(address, "https://other.example", "OPTIONS") == (400, None)
    assert allowed(url + "/", app, "OPTIONS") == (403, None)
    for origin in ("*", "null", "app.example", app + "/path"):
        assert "--allow-origin" in command("serve", chat_model, "--allow-origin", origin, status=2).err


MANY = {f"k{number}": "x" for number in range(500)}


@pytest.mark.parametrize(
    "fields",
    [
        *(MANY, {"logit_bias": MANY}, {"stream_options": MANY}, {"response_format": {"type": "text"} | MANY}),
        *({name: [0] * 500} for name in ("stop", "messages", "modalities")),
        {"messages": [{"role": "user", "content": [0] * 500}]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_many_bad_values_cost_no_more_errors_than_one(fields):
    with pytest.raises(ValidationError) as refusal:
        ChatRequest.model_validate({"messages": [{"role": "user"}]} | fields)
    assert refusal.value.error_count() <= 3


def test_a_port_in_use_gets_one_message(command, chat_model, client):
    assert "--port" in command("serve", chat_model, "--port", client.base_url.port, status=2).err


@pytest.mark.parametrize(
    "path", ["completions", "chat/completions", "responses", "messages", "messages/count_tokens", "models/{asked}"]
)
def test_schemathesis_finds_no_server_error(url, path):
    schema = schemathesis.openapi.from_url(url.removesuffix("v1") + "openapi.json")
    (operation,) = schema[f"/v1/{path}"].values()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(operation.as_strategy() | operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))
    def check(case):
        assert case.call().status_code < 500

    check()
