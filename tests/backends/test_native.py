"""What only the native backend promises: its weight formats, and the same bits in any company."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import documents, new_model, random_ids, shared_engine, torch_scores

import bypath
from bypath.engine.backend import Chunk
from bypath.engine.runtime import Runtime

FORMATS = ["f32", "int8", "int4"]
BLOCK_FORMATS = ["int4", "int5", "int6", "int8b"]
ODD_SIZES = [(8, 2, 90), (56, 12, 83), (96, 80, 130), (200, 64, 1000)]


def odd_model(routing, sizes):
    fields = dict(zip(("hidden_size", "head_dim", "vocab_size"), sizes))
    return new_model(routing, **fields, initializer_range=0.5 / sizes[0] ** 0.5)


def relative_error(model, weights, folder):
    """Rounding the torch model's weights and inputs to int8 costs up to 0.03 here. A wrong layout costs about 1."""
    model.save_pretrained(folder)
    context, continuation = random_ids(9).tolist(), random_ids(60, seed=1).tolist()
    expected = torch_scores(model, context, continuation)
    errors = torch.tensor(bypath.Engine(folder, weights).score(context, continuation)) - expected
    return errors.abs().mean() / expected.std()


@pytest.mark.parametrize("sizes", ODD_SIZES)
def test_int8_scores_stay_close_at_odd_shapes(routing, tmp_path, sizes):
    assert relative_error(odd_model(routing, sizes), "int8", tmp_path) < 0.05


@pytest.mark.parametrize("sizes", ODD_SIZES)
def test_int4_is_as_close_as_int8_on_weights_that_need_no_rounding(routing, tmp_path, sizes):
    model = odd_model(routing, sizes)
    for matrix in (parameter.data for parameter in model.parameters() if parameter.ndim > 1):
        matrix.copy_(matrix.sign() * matrix.std() * (matrix.abs() > matrix.std() / 2))
    assert relative_error(model, "int4", tmp_path) < 0.05


@pytest.mark.parametrize("sizes", ODD_SIZES[1:])  # at a width of 8, the luck of the rounding decides
def test_int4_rounding_costs_little(routing, tmp_path, sizes):
    assert relative_error(odd_model(routing, sizes), "int4", tmp_path) < 0.25


@pytest.mark.parametrize("weights", FORMATS)
@given(context=documents(), start=documents(), later=documents())
def test_a_later_token_never_changes_a_score(routing, weights, context, start, later):
    engine = shared_engine(routing, weights)
    assert engine.score(context, start + later)[: len(start)] == engine.score(context, start)


@pytest.mark.parametrize("weights", FORMATS)
@given(prompts=st.lists(documents(1, 150), min_size=2, max_size=9))
def test_neighbours_and_threads_change_no_token(routing, weights, prompts):
    together = shared_engine(routing, weights).generate(prompts, 8, temperature=1.0, seed=3)
    lone = [shared_engine(routing, weights, threads=1).generate([prompt], 8, 1.0, 3)[0] for prompt in prompts]
    assert [completion.token_ids for completion in together] == [completion.token_ids for completion in lone]


@pytest.mark.parametrize("weights", FORMATS)
def test_shared_work_gives_the_bits_of_one_thread(tmp_path, weights):
    """Wide enough that every stage is split between the threads."""
    sizes = {"hidden_size": 320, "intermediate_size": 600, "head_dim": 64, "expert_intermediate_size": 200}
    new_model("both", **sizes, initializer_range=0.03).save_pretrained(tmp_path)
    one, two = (bypath.Engine(tmp_path, weights, threads) for threads in (1, 2))
    prompt = random_ids(200).tolist()
    tokens = one.generate([prompt], 60)[0].token_ids
    assert two.generate([prompt], 60)[0].token_ids == tokens
    assert two.score(prompt, tokens) == one.score(prompt, tokens)


@pytest.mark.parametrize("routing", ["both", "converted", "moe"])
def test_each_further_bit_is_closer(routing, tmp_path):
    errors = [relative_error(odd_model(routing, ODD_SIZES[3]), weights, tmp_path) for weights in BLOCK_FORMATS]
    assert errors == sorted(errors, reverse=True) and errors[2] < 0.4 * errors[0] and errors[3] < 0.05


@pytest.mark.parametrize("stickiness", [0, 0.2])
def test_router_logits_that_are_nan_still_choose_different_experts(tmp_path, stickiness):
    model = new_model("moe")
    model.model.layers[0].moe.router.weight.data.fill_(3e38)
    model.save_pretrained(tmp_path)
    backend = Runtime(tmp_path, threads=1).backend
    state = backend.allocate([1] * 9, 390, stickiness)
    backend.step([Chunk(state, random_ids(390).tolist(), 1)])
    assert {len(set(chosen)) for chosen in backend.routes(state).token_experts[0]} == {4}


def test_values_past_the_range_of_the_kv_cache_fail_only_their_request(tmp_path):
    model = new_model("dense", qk_norm=False)
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[7, 0] = 1
    model.model.layers[0].self_attn.v_proj.weight.data[:, 0] = 1e5
    model.model.layers[0].self_attn.o_proj.weight.data /= 1e5
    model.save_pretrained(tmp_path)
    runtime = Runtime(tmp_path, cached_prefixes=4)
    bad, good = (runtime.scoring(prompt, [3, 4]) for prompt in ([1, 7], [1, 2]))
    with runtime.submitted([bad, good]):
        runtime.wait(good)
    assert (bad.finish_reason, len(good.logprobs)) == ("failed", 2) and "f32" in str(bad.error)
    assert len(bypath.Engine(tmp_path, "f32").score([1, 7], [3, 4])) == 2
