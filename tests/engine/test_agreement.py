"""The engine against its oracle, the torch model, and against itself in other company."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, VARIANTS, close, documents, golden_case, new_model, random_ids, shared_engine, shared_model

import bypath

FORMATS = ["f32", "int8", "int4"]
ODD_SIZES = [(8, 2, 90), (56, 12, 83), (96, 80, 130), (200, 64, 1000)]


def torch_scores(model, context, continuation):
    ids = torch.tensor([context + continuation])
    log_probs = model(ids, plan_tokens=len(context)).logits[0].log_softmax(-1)
    return log_probs[len(context) - 1 : -1].gather(1, ids[0, len(context) :, None])[:, 0]


@pytest.mark.parametrize("case", ["greedy", "greedy_left", "greedy_short"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_golden_tokens_batched_and_alone(variant, case):
    golden, engine = golden_case(variant, case), bypath.Engine(GOLDEN / variant, "f32")
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(golden["input_ids"], golden["attention_mask"])]
    assert [completion.token_ids for completion in engine.generate(prompts, 16)] == golden["tokens"].tolist()
    assert [engine.generate([prompt], 16)[0].token_ids for prompt in prompts] == golden["tokens"].tolist()


@given(context=documents(), continuation=documents())
def test_f32_scores_equal_torch(routing, context, continuation):
    scores = shared_engine(routing, "f32").score(context, continuation)
    close(torch.tensor(scores), torch_scores(shared_model(routing), context, continuation), 1e-4)


def test_a_prompt_of_several_steps(routing):
    context, continuation = random_ids(290).tolist(), random_ids(100, seed=1).tolist()
    scores = shared_engine(routing, "f32").score(context, continuation)
    close(torch.tensor(scores), torch_scores(shared_model(routing), context, continuation), 1e-3)


def test_the_trained_options_equal_torch(tmp_path):
    options = {"depth_gate": "sigmoid", "depth_tracking": True, "plan_reads": "last", "balance_bias_rate": 0.1}
    model = new_model("both", **options, expert_output_scale=2.0, embedding_scale=3.0)
    model.model.planner.balance_bias.normal_()
    for router in model.model.depth_routers().values():
        router.track(torch.randn(1000), 1.0)
    model.save_pretrained(tmp_path)
    context, continuation = random_ids(12).tolist(), random_ids(40, seed=1).tolist()
    for share in (None, 0, 0.7, 1):
        scores = bypath.Engine(tmp_path, "f32", share=share).score(context, continuation)
        close(torch.tensor(scores), torch_scores(bypath.load(tmp_path, share=share), context, continuation), 1e-4)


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


def test_stats_count_what_really_ran():
    prompt = random_ids(30).tolist()
    (completion,) = shared_engine("both", "f32").generate([prompt], 20)
    out = shared_model("both")(torch.tensor([prompt + completion.token_ids[:-1]]))
    slots, stats = [counts[0] for counts in out.cache.slot_counts()], completion.stats
    assert stats["realised_share"] == {0: slots[0] / 49, 2: slots[2] / 49}
    assert stats["cache_bytes"] / stats["dense_cache_bytes"] == pytest.approx(sum(slots) / (3 * 49))
    assert stats["experts"] == out.plan.experts[0].tolist()
    assert stats["flops"] == shared_model("both").config.shape().flops(49, slots, 20)
