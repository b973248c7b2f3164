"""The routers themselves: capacity, thresholds, what is really skipped, and the faults of the reference models."""

import copy
import math
from fractions import Fraction

import pytest
import torch
from support import PREFIX, TRAINED_ROUTINGS, close, gradients, new_model, random_ids, shared_model
from torch.utils.flop_counter import FlopCounterMode

from bypath import BypathCache, BypathConfig, BypathForCausalLM
from bypath.errors import UsageError


@pytest.mark.parametrize(("capacity", "length"), [("0.3", 50), ("0.28", 25), ("0.55", 100), ("0.125", 1), ("1", 9)])
def test_capacity_is_an_exact_ceiling(capacity, length):
    routes = new_model("depth", depth_capacity=float(capacity)).train()(random_ids(2, length)).routes
    assert routes[0].selected.sum(1).tolist() == [math.ceil(Fraction(capacity) * length)] * 2


@pytest.mark.parametrize("routing", TRAINED_ROUTINGS)
def test_skipped_work_is_not_done(routing):
    model, ids = new_model(routing), random_ids(1, 60)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        out = model(ids)
    shape, ran = model.config.spec(), [counts[0] for counts in out.cache.slot_counts()]
    masked_half = sum(
        2 * model.config.num_attention_heads * model.config.head_dim * count * (count - 1) for count in ran
    )
    planner = 2 * shape.experts("sequence_moe") * shape.hidden
    assert counter.get_total_flops() == shape.flops(60, ran, 60) + masked_half + planner
    assert (shape.flops(60, ran, 60) < shape.dense_flops(60, 60)) == (routing != "dense")


def test_each_row_caches_only_the_tokens_it_ran():
    model, ids = shared_model("depth"), random_ids(8, 40)
    cache, selected = BypathCache(model.config), 0
    for column in ids.split(1, 1):
        selected += model(column, cache=cache).routes[2].selected[:, 0]
    assert cache.slot_counts()[2] == selected.tolist()
    assert cache.slot_counts()[1] == [40] * 8
    assert 0 < selected.min() < selected.max() < 40


def test_crop_and_reset_forget_routes_and_plans(routing):
    model, ids = shared_model(routing), random_ids(2, 20)
    cache = model(torch.cat([ids[:, :12], random_ids(2, 5, seed=1)], 1)).cache
    cache.crop(-5)
    close(model(ids[:, 12:], cache=cache).logits, model(ids).logits[:, 12:])
    cache.reset()
    other = random_ids(3, 9, seed=2)
    close(model(other, cache=cache).logits, model(other).logits)


def test_a_crop_into_the_prefix_is_not_silent():
    model = shared_model("experts")
    cache = model(random_ids(1, PREFIX + 1)).cache
    cache.crop(-3)
    with pytest.raises(UsageError, match="cropped"):
        model(random_ids(1, 1), cache=cache)


def test_the_prefix_is_not_scored_and_short_rows_stay_finite():
    model = shared_model("experts")
    for length, scored in ((1, 0), (PREFIX, 0), (PREFIX + 3, 3)):
        ids = random_ids(1, length)
        out = model(ids, labels=ids)
        assert out.scored_tokens == scored
        assert out.loss.isfinite()


def test_router_losses_join_the_loss_in_training_only():
    model, ids = new_model("both"), random_ids(3, 16)
    out = model(ids, labels=ids)
    assert out.loss == out.cross_entropy
    out = model.train()(ids, labels=ids)
    assert out.weighted_router_losses.keys() == {"depth", "balance", "z"}
    close(out.loss, out.cross_entropy + sum(out.weighted_router_losses.values()))
    copy.deepcopy(model)  # fails if a forward left a tensor with history on a module


def test_accumulation_does_not_change_the_gradient(routing):
    model, ids = new_model(routing, balance_loss_weight=0, depth_loss_weight=1).train(), random_ids(4, 16)
    mask = torch.arange(16) < torch.tensor([[16], [9], [12], [7]])
    labels, results = ids.masked_fill(~mask, -100), []
    for rows in (4, 1):
        for part in zip(ids.split(rows), mask.split(rows), labels.split(rows)):
            model(*part[:2], labels=part[2], num_items_in_batch=mask.sum() - 4).loss.backward()
        results.append(gradients(model))
    close(*results)


@pytest.mark.parametrize("valid", [0, 1])
def test_every_parameter_gets_a_gradient(routing, valid):
    model, ids = new_model(routing).train(), random_ids(1, 8)
    model(ids, torch.full_like(ids, valid), labels=ids).loss.backward()
    assert all(grad is not None and grad.isfinite().all() for grad in gradients(model).values())


@pytest.mark.parametrize("routing", TRAINED_ROUTINGS)
def test_a_training_step_is_one_graph(routing):
    model, ids = new_model(routing).train(), random_ids(2, 16)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    close(compiled(ids, labels=ids, return_logits=False).loss, model(ids, labels=ids).loss)


def test_a_converted_model_does_only_the_work_that_it_counts():
    model, ids = new_model("converted"), random_ids(1, 60)
    model.set_attn_implementation("eager")
    plan, shape = model.make_plan(ids, plan_tokens=20), model.config.spec()
    with FlopCounterMode(display=False) as counter:
        cache = model(ids, plan=plan).cache
    ran, prompt_ran = (
        [count for (count,) in each.slot_counts()] for each in (cache, model(ids[:, :20], plan=plan).cache)
    )
    # Eager attention fills the whole square, and the counter sees no additions.
    square = sum(2 * model.config.num_attention_heads * model.config.head_dim * count * (count - 1) for count in ran)
    offsets = sum(2 * shape.hidden * (ran[layer] - prompt_ran[layer]) for layer in (0, 2))
    assert counter.get_total_flops() == shape.flops(60, ran, 60, prompt_ran) + square - offsets


def test_jitter_moves_the_planner_in_training_only():
    model, ids = new_model("experts", plan_jitter=0.5), random_ids(2, 9)
    assert torch.equal(model(ids).plan.logits, model(ids).plan.logits)
    assert not torch.equal(model.train()(ids).plan.logits, model(ids).plan.logits)


def test_a_long_system_prompt_need_not_force_one_plan():
    ids = torch.cat([random_ids(1, 30).expand(16, 30), random_ids(16, 6, seed=1)], 1)
    plans = {reads: new_model("experts", plan_reads=reads).make_plan(ids).experts for reads in ("first", "last")}
    assert len(plans["first"].unique(dim=0)) == 1
    assert len(plans["last"].unique(dim=0)) > 4


def test_router_state_stays_float32_through_a_cast():
    model = new_model("both", depth_tracking=True, balance_bias_rate=0.01)
    model.model.layers[0].router.threshold.fill_(0.123456789)
    model.bfloat16()
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    assert model.model.layers[0].router.threshold == torch.tensor(0.123456789)
    assert model(random_ids(2, 9)).routes[0].scores.dtype == torch.float32


def test_tracking_finds_the_threshold_for_any_share():
    router, scores = new_model("depth", depth_tracking=True).model.layers[0].router, 3 + torch.randn(20_000)
    router.track(scores, 1.0)
    assert (scores > router.threshold).float().mean() == pytest.approx(0.3, abs=1e-3)
    for share in (0, 0.05, 0.6, 1):
        router.aim_at(share)
        assert (scores > router.threshold).float().mean() == pytest.approx(share, abs=2e-3)


def test_the_published_budget():
    with torch.device("meta"):
        slmoe, qmod, dense = (
            BypathForCausalLM(BypathConfig.preset(name)).parameter_budget()
            for name in ("slmoe-25m", "qmod-50m", "q-50m")
        )
    assert (slmoe["total"], slmoe["active_max"]) == (25_449_472, 7_902_208)
    assert qmod["total"] == dense["total"] + 5 * 512
    assert qmod["expected_active_training"] == qmod["active_min"] + (qmod["total"] - qmod["active_min"]) / 8


@pytest.mark.parametrize(
    "fields",
    [
        {"depth_capacity": 1.5},
        {"depth_capacity": 0},
        {"depth_layers": [8]},
        {"num_experts": 2, "experts_per_plan": 3},
        {"head_dim": 7},
        {"num_key_value_heads": 3},
        {"hidden_size": "wide"},
        {"format_version": 99},
    ],
)
def test_a_bad_config_names_its_field(fields):
    with pytest.raises(UsageError, match=list(fields)[-1]):
        BypathConfig(**fields)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "either input_ids"),
        ({"input_ids": random_ids(1, 0)}, "at least one"),
        ({"input_ids": random_ids(1, 4), "attention_mask": torch.ones(1, 5)}, "attention_mask"),
        ({"input_ids": random_ids(1, 4), "cache": ()}, "BypathCache"),
        ({"input_ids": random_ids(1, 4), "output_attentions": True}, "output_attentions"),
    ],
)
def test_a_bad_call_names_its_cause(inputs, cause):
    with pytest.raises(UsageError, match=cause):
        shared_model("both")(**inputs)


@pytest.mark.parametrize("positions", [False, True])
def test_fifty_pads_change_no_router_loss_capacity_or_gradient(positions):
    model, ids, results = new_model("both").train(), random_ids(4, 66), []
    mask = torch.arange(66) < torch.tensor([[16], [9], [3], [12]])
    for columns in (16, 66):
        labels, given = ids.masked_fill(~mask, -100)[:, :columns], torch.arange(columns)[None] if positions else None
        out = model(ids[:, :columns], mask[:, :columns], given, labels=labels)
        out.loss.backward()
        results.append((out.router_losses, gradients(model)))
        assert out.routes[0].selected.sum(1).tolist() == [5, 3, 1, 4]
    close(*results)


def test_decoding_calls_a_routed_block_only_for_the_tokens_it_selects():
    model, calls = new_model("depth"), []
    model.model.layers[2].self_attn.q_proj.register_forward_hook(lambda module, given, out: calls.append(len(out)))
    out = model.generate(random_ids(1, 1), max_new_tokens=200, return_dict_in_generate=True)
    decoded, selected = calls.copy(), model(out.sequences[:, :-1]).routes[2].selected.sum()
    assert 0 < len(decoded) == sum(decoded) == out.cache.slot_counts()[2][0] == selected < 200


def test_groups_that_are_rounded_up_in_bfloat16_give_the_same_gradients(monkeypatch):
    def run(rows):
        monkeypatch.setattr("bypath.model.ffn.base.GROUP_ROWS", rows)
        model, ids = new_model("moe").train(), random_ids(2, 30)
        with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
            model(ids, labels=ids).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()]), counter.get_total_flops()

    (plain, plain_flops), (rounded, flops) = run(1), run(16)
    assert flops > plain_flops
    assert (rounded - plain).norm() < 0.01 * plain.norm()
