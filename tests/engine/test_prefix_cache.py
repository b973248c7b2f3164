"""A prompt that starts as a recent one did copies its KV cache, and nothing else changes."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scripted import TEMPLATE, text_model
from support import documents, edit_json, random_ids, saved_model

import bypath
from bypath.engine.runtime import Runtime


def run(runtime, prompt, most=6):
    """The request, and the bits of every row of logits that it took."""
    seen = []
    request = runtime.generation(prompt, most, lambda logits: (seen.append(logits.tobytes()), int(logits.argmax()))[1])
    runtime.finish([request])
    return request, seen


def keeping(routing, weights="int8", chats=4, **options):
    return Runtime(saved_model(routing), weights, cached_prefixes=chats, **options)


@pytest.mark.parametrize("weights", ["f32", "int8"])
def test_reuse_changes_no_bit(native_routing, weights):
    kept, plain = keeping(native_routing, weights), keeping(native_routing, weights, chats=0)

    @given(documents(most=40), st.lists(st.tuples(st.integers(0, 80), documents()), min_size=1, max_size=3))
    def check(prompt, turns):
        earlier = run(kept, prompt)[0]
        for cut, added in turns:
            later = earlier.tokens[:cut] + added
            (earlier, found), (fresh, expected) = run(kept, later), run(plain, later)
            assert (found, earlier.usage.ran, fresh.cached_tokens) == (expected, fresh.usage.ran, 0)

    check()


def test_a_later_turn_of_any_recent_chat_reuses(routing):
    runtime = keeping(routing)
    chats = [run(runtime, random_ids(20, seed=seed).tolist())[0] for seed in range(3)]
    # A converted model's answer ran under a plan, and as part of a prompt it runs whole.
    assert [run(runtime, [*each.tokens, 1, 2])[0].cached_tokens for each in chats] == [
        20 if routing == "converted" else 25
    ] * 3


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_second_call_reports_its_cached_tokens_and_gives_those_of_a_cold_one(routing, backend):
    warm, cold = (bypath.Engine(saved_model(routing), "f32", backend=backend, prefix_cache=on) for on in (True, False))
    shared = random_ids(150).tolist()
    for engine in (warm, cold):
        engine.generate([shared], 4)
    (second,), (expected,) = (engine.generate([[*shared, 0, 5, 6]], 12) for engine in (warm, cold))
    assert second.token_ids == expected.token_ids
    # A recurrent layer's snapshot is taken before the prompt's last token.
    assert 150 - (routing in ("recurrent", "delta")) <= second.stats["cached_tokens"] <= 150
    assert expected.stats["cached_tokens"] == 0


def test_a_long_chat_does_not_push_others_out():
    runtime = keeping("depth", chats=2)
    other, turn = (run(runtime, random_ids(9, seed=seed).tolist())[0] for seed in range(2))
    for _ in range(3):
        turn = run(runtime, [*turn.tokens, 1])[0]
    assert run(runtime, [*other.tokens, 1])[0].cached_tokens == 14


def test_what_is_kept_stays_within_a_quarter_of_the_budget():
    runtime = keeping("dense", chats=64, cache_bytes=keeping("dense").backend.cache_cost.most(400))
    chats = [run(runtime, random_ids(25, seed=seed).tolist())[0] for seed in range(8)]
    assert [run(runtime, [*each.tokens, 1])[0].cached_tokens for each in (chats[-1], chats[0])] == [30, 0]


def test_chats_that_open_alike_each_keep_their_answer():
    runtime, opening = keeping("depth"), random_ids(9).tolist()
    chats = [runtime.generation(opening, 8, lambda logits, token=token: token) for token in (1, 2)]
    runtime.finish(chats)
    assert [run(runtime, [*each.tokens, 3])[0].cached_tokens for each in chats] == [16, 16]


def test_slow_copying_is_spread_over_steps():
    runtime, prompt = keeping("dense"), random_ids(40).tolist()
    run(runtime, prompt)
    runtime.scheduler.pace = 1e-9
    with runtime.submitted([runtime.generation(prompt, 9, lambda logits: 1) for _ in range(4)]):
        runtime.scheduler.step()
        assert [each.cached_tokens for each in runtime.scheduler.running] == [39]
        assert runtime.scheduler.running[0].state.copies
    assert run(runtime, prompt)[1] == run(keeping("dense", chats=0), prompt)[1]


@pytest.mark.parametrize("opening", ["", "<think></think>"])
def test_nor_does_one_whose_template_rewrites_its_answers(tmp_path, opening):
    folder = shutil.copytree(text_model("byte level"), tmp_path / "model")
    template = TEMPLATE.replace("{{ m.content }}", "{{ '~' if m.role == 'assistant' }}{{ m.content }}") + opening
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    engine = bypath.Engine(folder, threads=1)
    engine._runtime.scheduler.prefix_cache.most_entries = 2
    other, chat = ([{"role": "user", "content": text}] for text in ("Who counts the baskets?", "A heron?"))
    prompt_tokens = engine.chat(other, max_new_tokens=20).stats["prompt_tokens"]
    for _ in range(4):
        chat += [{"role": "assistant", "content": engine.chat(chat, max_new_tokens=20).text}, chat[0]]
    assert engine.chat(other, max_new_tokens=1).stats["cached_tokens"] == prompt_tokens - 1
