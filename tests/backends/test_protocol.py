"""One suite for every backend, against their oracle, the torch model. It runs on a GPU too if there is one."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    GOLDEN,
    VARIANTS,
    close,
    documents,
    golden_case,
    new_model,
    random_ids,
    saved_model,
    shared_engine,
    shared_model,
    torch_scores,
)

import bypath
from bypath.engine.backend import Chunk
from bypath.engine.drafts import MOST_DRAFT_TOKENS
from bypath.engine.runtime import Runtime
from bypath.evaluate.trace import trace

GPU = torch.accelerator.current_accelerator(check_available=True)
PLACES = [("native", "cpu"), ("torch", "cpu"), *([("torch", GPU.type)] if GPU else [])]


@pytest.fixture(scope="session", params=PLACES, ids="-".join)
def place(request):
    return dict(zip(("backend", "device"), request.param))


@cache
def backend_for(routing, **place):
    return Runtime(saved_model(routing), "f32", **place).backend


def run(backend, state, ids):
    """The logits after each of `ids`."""
    return backend.step([Chunk(state, ids, len(ids))]).copy()


@pytest.mark.parametrize("case", ["greedy", "greedy_left", "greedy_short"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_golden_tokens_batched_and_alone(place, variant, case):
    golden, engine = golden_case(variant, case), bypath.Engine(GOLDEN / variant, "f32", **place)
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(golden["input_ids"], golden["attention_mask"])]
    assert [completion.token_ids for completion in engine.generate(prompts, 16)] == golden["tokens"].tolist()
    assert [engine.generate([prompt], 16)[0].token_ids for prompt in prompts] == golden["tokens"].tolist()


@given(context=documents(), continuation=documents())
def test_scores_equal_the_torch_models(place, routing, context, continuation):
    scores = shared_engine(routing, "f32", **place).score(context, continuation)
    close(torch.tensor(scores), torch_scores(shared_model(routing), context, continuation), 1e-4)


def test_requests_that_join_and_leave_get_the_torch_models_greedy_tokens(place, routing):
    runtime = Runtime(saved_model(routing), "f32", **place)
    runtime.backend.step_tokens = 20  # so that prefill and decoding share steps
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 45, 7, 16, 33)]
    requests = [runtime.generation(prompt, 5 + len(prompt) % 11, np.argmax) for prompt in prompts]
    runtime.finish(requests)
    for request in requests:
        expected = shared_model(routing).generate(torch.tensor([request.prompt]), max_new_tokens=request.predicted)
        assert request.tokens == expected[0].tolist()


def test_a_prompt_and_a_continuation_of_several_steps(place, routing):
    context, continuation = random_ids(140).tolist(), random_ids(260, seed=1).tolist()
    scores = shared_engine(routing, "f32", **place).score(context, continuation)
    close(torch.tensor(scores), torch_scores(shared_model(routing), context, continuation), 1e-3)


def test_the_trained_options_equal_torch(place, tmp_path):
    options = {"depth_gate": "sigmoid", "depth_tracking": True, "plan_reads": "last", "balance_bias_rate": 0.1}
    model = new_model("both", **options, expert_output_scale=2.0, embedding_scale=3.0)
    model.model.planner.balance_bias.normal_()
    for router in model.model.depth_routers().values():
        router.track(torch.randn(1000), 1.0)
    model.save_pretrained(tmp_path)
    context, continuation = random_ids(12).tolist(), random_ids(40, seed=1).tolist()
    for share in (None, 0, 0.7, 1):
        scores = bypath.Engine(tmp_path, "f32", share=share, **place).score(context, continuation)
        close(torch.tensor(scores), torch_scores(bypath.load(tmp_path, share=share), context, continuation), 1e-4)


def test_a_token_routers_bias_moves_its_choice(place, tmp_path):
    model = new_model("moe", balance_bias_rate=0.1)
    context, continuation = random_ids(12).tolist(), random_ids(40, seed=1).tolist()
    unbiased = torch_scores(model, context, continuation)
    model.model.layers[2].moe.router.balance_bias.normal_()
    model.save_pretrained(tmp_path)
    scores = torch.tensor(bypath.Engine(tmp_path, "f32", **place).score(context, continuation))
    close(scores, torch_scores(model, context, continuation), 1e-4)
    assert (scores - unbiased).abs().max() > 0.01


def test_truncating_forgets_the_later_tokens(place, routing):
    backend, stickiness = backend_for(routing, **place), 0.3 * (routing in ("moe", "delta"))
    prompt, kept, wrong, after = (random_ids(count, seed=count).tolist() for count in (9, 6, 11, 8))
    edited, straight = (backend.allocate(prompt, 50, stickiness) for _ in range(2))
    run(backend, edited, prompt + kept + wrong)
    backend.truncate(edited, len(prompt + kept))
    close(run(backend, edited, after), run(backend, straight, prompt + kept + after)[-len(after) :], 1e-4)
    assert backend.stats(edited).ran == backend.stats(straight).ran


@pytest.mark.parametrize("routing", ["recurrent", "delta", "windows"])
@given(moves=st.lists(st.tuples(st.integers(1, 300), st.integers(0, 300), st.booleans()), min_size=1, max_size=4))
def test_a_layer_that_lets_tokens_go_returns_to_a_state_that_it_really_had(place, routing, moves):
    """Each move runs some tokens, and then forgets some, by truncating or by copying a prefix."""
    backend, tokens, snapshots = backend_for(routing, **place), [], range(270, 1200, 270)
    state = backend.allocate([1], 1200, 0)
    for seed, (count, forgotten, copies) in enumerate(moves):
        state.keep_snapshots(snapshots)
        tokens += (ids := random_ids(count, seed=seed).tolist())
        expected = shared_model(routing)(torch.tensor([tokens])).logits[0, -count:]
        found = [run(backend, state, ids[start : start + 100]) for start in range(0, count, 100)]
        close(torch.tensor(np.concatenate(found)), expected, 2e-4)
        wanted = max(0, len(tokens) - (forgotten if seed % 2 else forgotten % MOST_DRAFT_TOKENS))
        if copies:
            backend.copy_prefix(state, state := backend.allocate([1], 1200, 0), wanted)
        else:
            backend.truncate(state, wanted)
        assert wanted - wanted % 270 <= state.computed <= wanted
        assert state.computed == wanted or len(tokens) - wanted > min(len(found[-1]) - 1, MOST_DRAFT_TOKENS)
        del tokens[state.computed :]


def test_a_copied_prefix_outlives_its_source(place, routing):
    backend, prompt = backend_for(routing, **place), random_ids(21).tolist()
    source, target, fresh = (backend.allocate(each, 50, 0) for each in (prompt, [*prompt, 1, 2], [*prompt, 1, 2]))
    run(backend, source, prompt)
    assert backend.copy_prefix(source, target, 21) == target.computed == 21
    backend.free(source)
    close(run(backend, fresh, [*prompt, 1, 2, 3])[-3:], run(backend, target, [1, 2, 3]), 1e-4)


def test_a_prefix_under_another_plan_is_not_copied(place):
    backend = backend_for("experts", **place)
    source, target = (backend.allocate(prompt, 20, 0) for prompt in ([1, 2, 3, 4], [1, 2, 9, 8]))
    run(backend, source, [1, 2, 3, 4])
    assert backend.copy_prefix(source, target, 2) == target.computed == 0


def test_stats_count_what_really_ran(place):
    prompt = random_ids(30).tolist()
    (completion,) = shared_engine("both", "f32", **place).generate([prompt], 20)
    out = shared_model("both")(torch.tensor([prompt + completion.token_ids[:-1]]))
    slots, stats = [counts[0] for counts in out.cache.slot_counts()], completion.stats
    assert stats["realised_share"] == {0: slots[0] / 49, 2: slots[2] / 49}
    assert stats["cache_bytes"] / stats["dense_cache_bytes"] == pytest.approx(sum(slots) / (3 * 49))
    assert stats["experts"] == out.plan.experts[0].tolist()
    assert stats["flops"] == shared_model("both").config.spec().flops(49, slots, 20)


def test_experts_save_nothing_against_their_dense_twin(place):
    stats = shared_engine("experts", "f32", **place).generate([[1, 2]], 5)[0].stats
    assert stats["flops"] == stats["twin_flops"] < stats["dense_flops"]


def test_the_routes_are_the_torch_models(place, routing):
    prompts, model = [random_ids(9).tolist(), random_ids(7, seed=1).tolist()], shared_model(routing)
    figures = trace(Runtime(saved_model(routing), "f32", **place), prompts, 6)
    assert figures["token_ids"] == model.generate(torch.tensor(prompts[:1]), max_new_tokens=6)[0].tolist()
    out = model(torch.tensor([figures["token_ids"]]), plan_tokens=9)
    for number, layer in enumerate(figures["layers"]):
        if number in out.routes:
            close(torch.tensor(layer["scores"]), out.routes[number].scores[0], 1e-3)
            assert layer["ran"] == out.routes[number].selected[0].tolist()
        else:
            assert (layer["scores"], layer["ran"]) == (None, [not model.config.is_dropped(number)] * 15)
        chosen = (out.token_experts or {}).get(number)
        assert layer["experts"] == (chosen and chosen.experts[0].tolist())
    for prompt, found in zip(prompts, figures["plans"], strict=True):
        plan, chosen = model.make_plan(torch.tensor([prompt])), [each for layer in found["neurons"] for each in layer]
        assert found["experts"] + chosen == ([] if plan is None else plan.experts[0].tolist())
    assert (figures["parameters"] < figures["dense_parameters"]) == (routing not in ("dense", "recurrent", "windows"))
