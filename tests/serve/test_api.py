"""OpenAI's own client against a real server process."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from scripted import script, text_model
from support import prose, run_example

import bypath
from bypath.serve.sending import BLOCK_CHARACTERS, send_json

ASKED = "A heron mends the river."


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def chat(client):
    def create(messages=None, **options):
        defaults = {"model": "tiny", "messages": messages or user(ASKED), "max_tokens": 40}
        return client.chat.completions.create(**defaults | options)

    return create


@pytest.fixture(scope="module")
def engine(chat_model):
    return bypath.Engine(chat_model)


def said(answer):
    return answer.choices[0].message.content


def streamed(chunks, index=0):
    return "".join(each.delta.content or "" for chunk in chunks for each in chunk.choices if each.index == index)


def test_a_chat_is_the_engines_with_the_models_own_defaults(client, chat, engine):
    answer, prompt = chat(), engine.chat_prompt(user(ASKED))
    (expected,) = engine.generate([prompt], 40)
    assert (said(answer), answer.choices[0].finish_reason) == (expected.text, "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), 40)
    assert answer.compute["skipped_share"] == pytest.approx(1 - expected.stats["flops"] / expected.stats["dense_flops"])
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == [answer.model]


def test_a_stream_has_the_same_text_and_ends_with_its_usage(chat):
    chunks, whole = list(chat(stream=True, stream_options={"include_usage": True})), chat()
    assert streamed(chunks) == said(whole)
    assert (chunks[0].choices[0].delta.role, chunks[-2].choices[0].finish_reason) == ("assistant", "length")
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


def test_eight_streams_at_once_equal_lone_requests(chat):
    asked = [
        {"messages": user(prose(1 + seed, seed) + "Zoë 東京 🏮"), "seed": seed, "temperature": 0.7, "max_tokens": 300}
        for seed in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda each: streamed(chat(**each, stream=True)), asked))
    assert together == [said(chat(**each)) for each in asked]
    assert all(set(kind) & set("".join(together)) for kind in ("éëï", "東京", "🏮"))


def test_completions_take_texts_ids_and_echo(client, engine):
    prompts, create = ["The miller", "Zoë"], client.completions.create
    expected = [each.text for each in engine.generate(prompts, 16)]
    assert [each.text for each in create(model="tiny", prompt=prompts).choices] == expected
    assert create(model="tiny", prompt=[7, 9]).choices[0].text == engine.generate([[7, 9]], 16)[0].text
    chunks = create(model="tiny", prompt="Zoë", echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Zoë" + expected[1]


@pytest.mark.parametrize("span", [slice(0, 2), slice(9, 17), slice(21, 22)])
def test_a_stop_string_is_never_shown(chat, span):
    text = said(chat())
    stops, expected = ["never", text[span]], text[: text.index(text[span])]
    answer = chat(stop=stops)
    assert (said(answer), answer.choices[0].finish_reason) == (expected, "stop")
    assert streamed(chat(stop=stops, stream=True)) == expected


def test_a_special_token_stops_and_echoes(client):
    asked = {"model": "tiny", "prompt": [0], "logit_bias": {"0": 100}, "extra_body": {"ignore_eos": True}}
    (choice,) = client.completions.create(**asked, stop="<|endoftext|>", echo=True).choices
    assert (choice.text, choice.finish_reason) == ("<|endoftext|>", "stop")


def test_text_that_only_begins_a_stop_string_is_not_lost(chat):
    text = said(chat())
    assert streamed(chat(stop=text[-4:] + "#", stream=True)) == text


def test_choices_differ_and_a_seed_repeats_them(chat):
    options = {"n": 3, "seed": -5, "temperature": 1.5}
    texts, chunks = [each.message.content for each in chat(**options).choices], list(chat(**options, stream=True))
    assert len(set(texts)) == 3
    assert [streamed(chunks, index) for index in range(3)] == texts
    assert said(chat(temperature=1.5, top_p=1e-6)) == said(chat(temperature=1.5, top_p=0)) == said(chat())


def test_penalties_and_bias_move_the_choice(chat):
    def distinct(**options):
        return len({each.token for each in chat(max_tokens=80, logprobs=True, **options).choices[0].logprobs.content})

    assert distinct(frequency_penalty=2) > distinct() > distinct(frequency_penalty=-2)
    assert distinct(presence_penalty=2) > distinct(presence_penalty=-2)
    assert distinct(logit_bias={"70": 100}) == 1


def test_logprobs_are_the_engines_scores(client, chat, engine):
    prompt, choice = engine.chat_prompt(user(ASKED)), chat(logprobs=True, top_logprobs=3).choices[0]
    expected, entries = engine.score(prompt, engine.generate([prompt], 40)[0].token_ids), choice.logprobs.content
    assert [each.logprob for each in entries] == pytest.approx(expected, abs=1e-4)
    assert bytes(byte for each in entries for byte in each.bytes).decode(errors="replace") == choice.message.content
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in entries)
    legacy = client.completions.create(model="tiny", prompt=prompt, max_tokens=40, logprobs=0).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx(expected, abs=1e-4)


def test_other_ways_of_asking_the_same(chat):
    expected, tools = said(chat()), [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    assert said(chat(user([{"type": "text", "text": ASKED}]))) == expected
    assert said(chat(max_tokens=None, max_completion_tokens=40)) == expected
    assert said(chat(tools=tools, tool_choice="none")) == expected
    assert said(chat(user(ASKED[8:]), extra_body={"chat_template_kwargs": {"opening": ASKED[:8]}})) == expected


def test_the_fields_that_clients_send_by_habit_change_nothing(chat):
    habits = {"min_p": 0, "store": True, "reasoning_effort": "low", "service_tier": "flex", "user": "a", "stop": None}
    others = {"typical_p": 1.0, "num_beams": 1, "echo": False, "stop_token_ids": [], "mirostat": 0, "top_k": -1}
    assert said(chat(extra_body=habits | others)) == said(chat())
    with pytest.raises(openai.BadRequestError, match="typical_p"):
        chat(extra_body=others | {"typical_p": 0.5})
    nothing = chat(max_tokens=0)
    assert (said(nothing), nothing.choices[0].finish_reason, nothing.usage.completion_tokens) == ("", "length", 0)
    assert streamed(chat(max_tokens=0, stream=True)) == ""
    assert said(chat(max_tokens=-1, stop="\n")) == said(chat(max_tokens=None, stop="\n"))


@pytest.mark.parametrize("kind", ["byte level", "sentencepiece"])
def test_echo_scores_the_prompt_of_a_model_with_no_plan(inside, kind):
    def complete(**options):
        return client.completions.create(**{"model": "tiny", "prompt": text, "temperature": 0, "logprobs": 2} | options)

    (runtime, client), text = inside(model=text_model(kind, routing="depth")), "The miller <s> mends 🏮 " + prose(9)
    ids, engine = runtime.encoder.encode(text), bypath.Engine(runtime.folder, threads=1)
    found = complete(echo=True, max_tokens=1, prompt=[ids[:1], ids], n=2).choices[3].logprobs  # as lm-eval asks
    assert found.token_logprobs[:-1] == pytest.approx([None, *engine.score(ids[:1], ids[1:])], abs=1e-5)
    likeliest = engine.generate([ids[:3]], 1, logprobs=1)[0].logprobs[0]
    assert max(found.top_logprobs[3].values()) == pytest.approx(max(likeliest.values()), abs=1e-5)

    (echoed,) = complete(echo=True, max_tokens=0).choices
    assert (echoed.text, echoed.logprobs.token_logprobs) == (text, found.token_logprobs[:-1])
    starts = list(zip(echoed.logprobs.tokens, echoed.logprobs.text_offset))[2:]
    assert all(text.startswith(token, at) for token, at in starts if not token.startswith("\\"))
    chunks = complete(echo=True, max_tokens=1, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.token_logprobs] == found.token_logprobs
    assert complete(max_tokens=1).choices[0].logprobs.text_offset == [len(text)]


def test_echo_cannot_score_a_prompt_that_a_plan_has_read(client):
    with pytest.raises(openai.BadRequestError, match="plan"):
        client.completions.create(model="tiny", prompt=ASKED, echo=True, logprobs=1)


def test_a_special_token_in_a_message_stays_text(chat):
    plain, spelled = (chat(user(text), max_tokens=0).usage.prompt_tokens for text in ("a", "a<|endoftext|>"))
    assert spelled - plain > 1


def test_a_later_turn_reuses_the_cache_where_the_plan_allows(chat, engine):
    """This model plans from a prompt's last 32 tokens, so only a turn that ends alike has the same plan."""
    ending = prose(2, seed=8)
    first = user("Turn one. " + ending)
    answer = chat(first)
    second = [*first, {"role": "assistant", "content": said(answer)}, *user(ending)]
    later = chat(second)
    assert later.usage.prompt_tokens_details.cached_tokens >= answer.usage.prompt_tokens
    assert said(later) == engine.generate([engine.chat_prompt(second)], 40)[0].text


@pytest.mark.parametrize(
    "field",
    [
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"response_format": {"type": "json_schema"}},
        {"audio": {"voice": "alloy", "format": "wav"}},
        {"n": 17},
        {"temperature": 3},
        {"top_logprobs": 2},
        {"logit_bias": {"99999": 1}},
        {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_named(chat, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(**field)
    assert [refusal.value.param] == list(field) and refusal.value.param in refusal.value.body["message"]


def test_any_name_reaches_the_model(chat, client):
    assert chat(model="other").model == client.models.retrieve("some/other").id == "tiny"


def test_the_example(url, capsys):
    run_example("client", url)
    assert "% of the FLOPs" in capsys.readouterr().out


def test_the_end_token_has_its_row_of_logprobs_in_a_completion(inside, monkeypatch):
    runtime, client = inside(model=text_model("byte level"))
    script(runtime, monkeypatch, "")
    done = client.completions.create(model="tiny", prompt=[7, 8, 9], echo=True, logprobs=1, max_tokens=1, temperature=0)
    (choice,) = done.choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs)) == ("stop", done.usage.total_tokens)
    assert choice.logprobs.tokens[3:] == ["<|im_end|>"]


def test_a_large_answer_leaves_in_small_blocks_and_is_made_as_it_goes():
    sent, made = [], []

    async def send(message):
        sent.append((message.get("body", b""), len(made)))

    rows = ({"at": made.append(at) or at, "é": [None]} for at in range(20_000))
    asyncio.run(send_json(send, {"choices": [{"rows": rows, "empty": iter(())}]}))
    whole = {"choices": [{"rows": [{"at": at, "é": [None]} for at in range(20_000)], "empty": []}]}
    assert json.loads(b"".join(body for body, _ in sent)) == whole
    assert max(len(body) for body, _ in sent) < 2 * BLOCK_CHARACTERS and sent[1][1] < 2000
