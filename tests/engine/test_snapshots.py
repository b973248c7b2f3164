"""The prefix cache for recurrent and windowed layers."""

import mmap
import shutil
from ctypes import CDLL, c_size_t, c_void_p

import numpy as np
import pytest
from families import saved_family
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NATIVE_ROUTINGS, edit_json, new_model, random_ids, watched, watched_run

from bypath.engine import prefix_cache
from bypath.engine.runtime import Runtime

END = 0  # of a turn. `random_ids` never draws it
OPENING = [5, 6, 7]  # of the assistant's turn, of which a template keeps only the first token


@pytest.fixture(scope="module", params=["delta", "windows"])
def long_model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    new_model(request.param, max_position_embeddings=10000, eos_token_id=END).save_pretrained(folder)
    return folder


def text(length, seed=0):
    return random_ids(length, seed=seed).tolist()


def read_again(runtime, shared, added):
    """How many of the `shared` tokens a prompt runs, which has the bits of a cold start."""
    (request, found), entries = watched_run(runtime, shared + added), runtime.scheduler.prefix_cache.most_entries
    runtime.scheduler.prefix_cache.most_entries = 0
    assert found == watched_run(runtime, shared + added)[1]
    runtime.scheduler.prefix_cache.most_entries = entries
    return len(shared) - request.cached_tokens


@pytest.mark.parametrize("is_short", [False, True])
def test_a_next_turn_after_8000_tokens_reads_only_the_last_answer_and_what_is_new(long_model, is_short):
    cost = Runtime(long_model).backend.cache_cost
    budget = cost.most(8600) + 2 * cost.snapshot_bytes if is_short else None
    runtime, history = Runtime(long_model, cached_prefixes=4, cache_bytes=budget), [*text(8000), END]
    runtime.scheduler.prefix_cache.block = 32  # as in a server
    for turn in range(2):
        answer = watched_run(runtime, history + OPENING, 90)[0].tokens[len(history + OPENING) :]
        added = [OPENING[0], *answer[30:], END, *text(50, seed=turn), END]
        assert read_again(runtime, history, added + OPENING) <= 0
        history += added
    assert runtime.scheduler.prefix_cache.nbytes <= runtime.backend.cache_bytes


def test_a_branch_reads_at_most_an_interval_again_and_the_intervals_widen_in_short_memory(long_model):
    cost, prompt = Runtime(long_model).backend.cache_cost, text(8000)
    found = []
    for budget in (None, cost.most(8600) + 5 * cost.snapshot_bytes):
        found.append([])
        for point in (7777, 4321, 700):
            runtime = Runtime(long_model, cached_prefixes=4, cache_bytes=budget)
            watched_run(runtime, prompt)
            found[-1].append(read_again(runtime, prompt[:point], [END, 1, 2]))
    assert max(found[0]) <= 512
    assert max(found[0]) < max(found[1]) < 4000


def test_the_torch_backend_takes_the_same_snapshots(long_model):
    runtime, history = Runtime(long_model, "f32", cached_prefixes=4, backend="torch"), [*text(700), END]
    watched_run(runtime, history + OPENING, 150)
    for shared, cached in ((history, 701), (history[:333], 320)):
        request, found = watched_run(runtime, [*shared, END, 9])
        expected = watched_run(Runtime(long_model, "f32"), [*shared, END, 9])[1]
        assert cached <= request.cached_tokens <= len(shared)
        assert np.frombuffer(found[0], np.float32) == pytest.approx(np.frombuffer(expected[0], np.float32), abs=2e-4)


def resident_bytes(array):
    pages = np.zeros(-(-array.nbytes // mmap.PAGESIZE), np.uint8)
    CDLL(None).mincore(c_void_p(array.ctypes.data), c_size_t(array.nbytes), c_void_p(pages.ctypes.data))
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_windows_cache_stops_growing(tmp_path, backend):
    new_model("dense", max_position_embeddings=10000, attention_window=50).save_pretrained(tmp_path)
    runtime = Runtime(tmp_path, "f32", backend=backend)
    runtime.backend.step_tokens = 128
    with runtime.submitted([request := runtime.generation(text(9000), 9, np.argmax)]):
        runtime.wait(request, lambda: request.predicted)
        if backend == "native":
            held = sum(resident_bytes(each.memory) for each in request.state._mixers.values())
        else:
            held = sum(each.nbytes for pool in runtime.backend.pools for each in pool.stored.values())
    cost = runtime.backend.cache_cost
    assert cost.most(9000) == cost.most(1000)
    assert held < cost.most(9000) + 200 * cost.per_token < 1000 * cost.per_token


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "gemma4_e", "gpt_oss", "lfm2_moe"])
def test_no_mix_of_chunks_neighbours_drafts_preemption_budgets_and_the_cache_changes_a_bit(name, tmp_path, monkeypatch):
    folder = shutil.copytree(saved_family(name)[1], tmp_path / "model")
    edit_json(folder / "generation_config.json", eos_token_id=END)
    alone, answers = Runtime(folder, threads=1), {}
    cost, expert_bytes = alone.backend.cache_cost, alone.backend.runner.model.layout.expert_bytes
    shared = [*text(250), END, *text(300, seed=1), END, *text(100, seed=2)]

    def propose(drafter, tokens, most, cost):
        right = next(each for each in answers.values() if each[: len(tokens)] == tokens)[len(tokens) :]
        return [*right[: len(tokens) % 9], END, END][: max(0, most)]

    monkeypatch.setattr("bypath.engine.drafts.Drafter.propose", propose)
    tally = {"cached": 0, "drafted": 0}

    @settings(max_examples=8)
    @given(
        cuts=st.lists(st.integers(1, len(shared)), min_size=2, max_size=5),
        step_tokens=st.integers(12, 128),
        snapshots=st.sampled_from([0, 1, 3, 99]),
        slots=st.sampled_from([None, 1, 5]),
        preempt_at=st.integers(1, 40),
    )
    def check(cuts, step_tokens, snapshots, slots, preempt_at):
        budgets = {"cache_bytes": cost.most(800) + snapshots * cost.snapshot_bytes}
        budgets["expert_bytes"] = slots * expert_bytes if slots and expert_bytes else None
        runtime = Runtime(folder, threads=2, cached_prefixes=3, draft="auto", **budgets)
        runtime.backend._governor, runtime.backend.step_tokens = None, step_tokens
        prompts, expected = [shared[:cut] + text(3, seed=cut) for cut in cuts], []
        for prompt in prompts:
            request, seen = watched_run(alone, prompt, 30)
            answers[tuple(prompt)] = request.tokens
            expected.append(seen)
        for batch in (slice(1), slice(1, None), slice(None)):
            requests, found = zip(*(watched(runtime, prompt, 30) for prompt in prompts[batch]))
            with runtime.submitted(requests):
                for _ in range(preempt_at):
                    runtime.scheduler.step()
                runtime.scheduler.preempt_all()
                runtime.run_until(lambda requests=requests: all(each.finish_reason for each in requests))
            assert list(found) == expected[batch]
            tally["cached"] += sum(each.cached_tokens for each in requests)
            tally["drafted"] += sum(each.accepted_draft_tokens for each in requests)

    check()
    assert min(tally.values()) > 50


@pytest.mark.parametrize("routing", NATIVE_ROUTINGS)
def test_a_next_turn_that_takes_over_its_chats_kv_cache_has_the_same_bits(routing, tmp_path, monkeypatch):
    monkeypatch.setattr(prefix_cache, "HANDED_OVER_BYTES", 0)
    new_model(routing, max_position_embeddings=2000, eos_token_id=END).save_pretrained(tmp_path)
    runtime, cold, history = Runtime(tmp_path, cached_prefixes=4), Runtime(tmp_path), [*text(100), END]
    for turn, added in enumerate([30, 200, 900, 5]):  # the third outgrows the room
        (request, found), ending = watched_run(runtime, history + OPENING, 20), text(40, seed=99)
        assert found == watched_run(cold, history + OPENING, 20)[1]
        history += [OPENING[0], *request.tokens[-9:], END, *text(added, seed=turn), *ending, END]
    assert runtime.has_plan or (request.cached_tokens and len(runtime.scheduler.prefix_cache.entries) <= 2)
