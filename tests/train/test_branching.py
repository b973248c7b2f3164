"""Experts that branch from a dense FFN onto clusters of the data, and experts that tokens choose."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch
from support import FIXTURES, close, new_model, prose, random_ids, tiny_run
from transformers import AutoModelForCausalLM, AutoTokenizer

import bypath
from bypath.errors import UsageError
from bypath.train.clusters import balanced_clusters, find_clusters
from bypath.train.recipes import model_config, model_fields
from bypath.train.settings import Settings
from bypath.train.whole_experts import WINDOW_STEPS

PROMPTS = [prose(3, seed=5), prose(3, seed=5).upper()]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    (folder / "quiet.txt").write_text(prose(500), encoding="utf-8")
    (folder / "loud.txt").write_text(prose(500, seed=1).upper(), encoding="utf-8")
    return folder


@pytest.fixture(scope="module", params=[True, False], ids=["whole", "ffn"])
def branched(request, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("branched")
    tiny_run(
        mixed, folder, routing="experts", num_experts=2, whole_experts=request.param, copying_start=False, steps=48
    ).train()
    return folder


def test_the_votes_tell_kinds_of_text_apart_from_a_few_tokens():
    draw = np.random.default_rng(0).integers
    kinds = [np.where(draw(2, size=9000), draw(20, size=9000), draw(20, size=9000) + 20 * kind) for kind in (1, 2, 3)]
    votes, information = find_clusters(np.concatenate(kinds), 80, 3, 16, seed=0)
    assert information == pytest.approx(np.log(3) / 2, abs=0.05)  # half of the tokens name the kind
    plans = [votes[torch.from_numpy(text).view(-1, 18)].mean(1).argmax(1) for text in kinds]
    assert sorted(int(plan.mode().values) for plan in plans) == [0, 1, 2]
    assert all((plan == plan.mode().values).float().mean() > 0.98 for plan in plans)


def test_a_common_kind_of_text_gets_more_clusters():
    spans = random_ids(400, 24) + 100 * (torch.arange(400) % 4 == 0)[:, None]
    assert balanced_clusters(spans, 200, 4).bincount().tolist() == pytest.approx([100] * 4, abs=20)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_ffn_experts_are_the_dense_twin_until_they_branch(mixed, tmp_path, optimizer):
    def train(routing, name, **changes):
        run = tiny_run(mixed, tmp_path / name, routing=routing, steps=10, optimizer=optimizer, clip_norm=1e9, **changes)
        return run.train()["causal_loss"], run.stepper.model.model.layers[0]

    dense_loss, dense = train("dense", "dense")
    loss, whole = train("experts", "whole", whole_experts=False, dense_share=1)
    assert loss == pytest.approx(dense_loss, abs=1e-3)
    close(whole.experts.down_proj, dense.mlp.down_proj.weight.expand(8, -1, -1), 1e-3)
    bank = train("experts", "branched", whole_experts=False, dense_share=0.5, own_period=2)[1].experts.down_proj
    assert not torch.allclose(bank[0], bank[1], atol=1e-4)


@pytest.mark.parametrize("changes", [{}, {"optimizer": "adamw"}, {"plan_from_lead": False}], ids=str)
def test_whole_experts_are_the_dense_twin_until_they_branch(mixed, tmp_path, changes):
    def train(routing, name, **more):
        run = tiny_run(mixed, tmp_path / name, routing=routing, steps=16, **changes, **more)
        run.train()
        return run.stepper.model.state_dict()

    def moved(state):
        return {bool(each.flatten(1).any(1).all()) for name, each in state.items() if name.endswith("differences")}

    unbranched = train("experts", "unbranched", dense_share=1, num_experts=2)
    if "plan_from_lead" not in changes:  # there, the tokens that a plan reads are not scored
        dense = train("dense", "dense")
        close({name: unbranched[name] for name in dense}, dense, 1e-4)
    assert moved(unbranched) == {False}
    assert moved(train("experts", "branched", dense_share=0.25, num_experts=2, own_period=1)) == {True}


def test_steps_by_plan_take_the_dense_twins_rows_and_give_each_its_own_expert(mixed, tmp_path):
    run = tiny_run(mixed, tmp_path, routing="experts", num_experts=2, steps=1)
    steps, model = range(7, 7 + WINDOW_STEPS), run.stepper.model
    ours, twins = [run.by_plan.at(step, branched_at=7) for step in steps], [*map(run.setup.batches.at, steps)]
    rows = [sorted(row for batch in batches for row in batch.inputs.tolist()) for batches in (ours, twins)]
    assert rows[0] == rows[1]
    mixed_steps = sum(bool((model.make_plan(batch.leads).experts != batch.expert).any()) for batch in ours)
    assert mixed_steps <= 1
    assert all({batch.expert for batch in ours[at : at + 4]} == {0, 1} for at in range(0, WINDOW_STEPS, 4))


def test_a_step_by_plan_moves_one_expert_down_its_own_gradient(mixed, tmp_path):
    run = tiny_run(mixed, tmp_path, routing="experts", num_experts=2, steps=1, own_period=1)
    model, batch = run.stepper.model, run.by_plan.at(0, branched_at=0)
    twin = copy.deepcopy(model).requires_grad_()
    twin(**batch.model_inputs(twin.config)).loss.backward()
    run.stepper.step(batch, 1.0)
    for name, bank in (each for each in model.named_parameters() if each[0].endswith("differences")):
        slope = twin.get_parameter(name).grad[batch.expert]
        assert not bank[1 - batch.expert].any()
        assert torch.cosine_similarity(bank[batch.expert].flatten(), slope.flatten(), 0) < -0.15, name


def test_whole_experts_cost_a_dense_token_and_are_read_only_when_planned(branched):
    if not bypath.load(branched).config.whole_experts:
        pytest.skip("tests/backends/test_expert_cache.py has FFN experts")
    free = bypath.Engine(branched, threads=1)
    first, again = (free.generate(PROMPTS[:1], 8)[0].stats for _ in range(2))
    assert (first["expert_loads"], again["expert_loads"], first["flops"]) == (1, 0, first["twin_flops"])
    tight = bypath.Engine(branched, threads=1, expert_bytes=first["expert_bytes_read"])
    expected, found = (engine.generate(PROMPTS, 8, logprobs=0, ignore_eos=True) for engine in (free, tight))
    assert [done.logprobs for done in found] == [done.logprobs for done in expected]
    assert found[0].stats["experts"] != found[1].stats["experts"]
    assert 2 < sum(done.stats["expert_loads"] for done in found) <= 9  # one read a step, not two


def test_experts_move_less_where_the_clusters_are_alike(mixed, tmp_path):
    def rate(data, **given):
        return tiny_run(data, tmp_path, routing="experts", num_experts=2, steps=1, **given).settings.own_rate

    assert (rate(mixed), rate(mixed, whole_experts=False)) == (1.5, 2)
    assert rate(mixed / "quiet.txt") < 0.5
    assert rate(mixed / "quiet.txt", own_rate=3) == 3


def test_each_kind_of_text_gets_the_expert_that_predicts_it_best(branched):
    model, tokenizer = bypath.load(branched), AutoTokenizer.from_pretrained(branched)
    texts = [
        torch.tensor([tokenizer.encode(prose(12, seed=7).upper() if loud else prose(12, seed=7))]) for loud in (0, 1)
    ]
    plans = [model.make_plan(ids[:, :32]) for ids in texts]
    assert plans[0].experts != plans[1].experts
    for ids, own, other in zip(texts, plans, plans[::-1]):
        assert model(ids, labels=ids, plan=own).loss < model(ids, labels=ids, plan=other).loss


@pytest.mark.parametrize("prompt", [*PROMPTS, "A"])
def test_the_engine_embeddings_and_an_export_all_agree_with_the_model(branched, command, tmp_path, prompt):
    model, tokenizer = bypath.load(branched), AutoTokenizer.from_pretrained(branched)
    context, continuation = tokenizer.encode(prompt), tokenizer.encode(" heron mends")
    ids = torch.tensor([context + continuation])
    logits = model(ids, plan_tokens=len(context)).logits
    expected = logits[0, len(context) - 1 : -1].log_softmax(-1)[range(len(continuation)), continuation]
    close(torch.tensor(bypath.Engine(branched, "f32", 1).score(context, continuation)), expected, 1e-3)
    close(model(inputs_embeds=model.get_input_embeddings()(ids), plan_tokens=len(context)).logits, logits)
    command("export", branched, "--format=hf", "--prompt", prompt, "--out", tmp_path / "stock")
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "stock")(ids).logits, logits, 1e-3)


def test_from_keeps_the_clusters(branched, mixed, tmp_path):
    tiny_run(
        mixed,
        tmp_path,
        start_from=str(branched),
        steps=2,
        seed=1,
        intermediate_size=bypath.load(branched).config.intermediate_size,
    ).train()
    assert torch.equal(*(bypath.load(folder).model.planner.votes for folder in (branched, tmp_path)))


@pytest.mark.parametrize("fields", [{"experts_per_plan": 3}, {"z_loss_weight": 0}, {"plan_jitter": 0.1}], ids=str)
def test_a_setting_of_the_learned_planner_needs_that_recipe_named(fields):
    assert model_config(Settings(routing="experts", model={"num_experts": 3})).planner == "clusters"
    with pytest.raises(UsageError, match="planner=learned"):
        model_config(Settings(model=fields))
    assert model_config(Settings(model=fields | {"planner": "learned"})).num_experts == 4
    assert model_config(Settings(routing="slmoe", model=fields)).num_experts == 64


@pytest.mark.parametrize("fields", [{"expert_intermediate_size": 8}, {"tie_word_embeddings": True}], ids=str)
def test_a_setting_that_whole_experts_lack_needs_ffn_experts_named(fields):
    assert model_config(Settings(routing="experts")).whole_experts
    with pytest.raises(UsageError, match="whole_experts=false"):
        model_config(Settings(routing="experts", model=fields))
    config = model_config(Settings(routing="experts", model=fields | {"whole_experts": False}))
    assert (config.planner, config.whole_experts, config.intermediate_size) == ("clusters", False, 0)


def test_clusters_refuse_what_only_a_learned_planner_has():
    with pytest.raises(UsageError, match="plan_jitter"):
        model_config(Settings(model={"planner": "clusters", "plan_jitter": 0.1}))


def test_a_stored_run_keeps_its_recipe_under_a_command_that_names_none(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1", tmp_path / "copy"))
    flags = ["--data=prose.txt", "--out=run", "--set=precision=float32", "--resume", "--json"]
    figures = json.loads(command("train", *flags).out)
    expected = json.loads((tmp_path / "copy" / "expected.json").read_text("utf-8"))
    assert figures["causal_loss"] == pytest.approx(expected["unbroken_loss"], abs=1e-3)


def test_a_stored_branched_run_scores_and_ends_as_it_did(command, tmp_path, monkeypatch):
    """The fixture was stopped after the branch, between two of the experts' own moves. Never make it again."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_3_clusters", tmp_path / "copy"))
    expected = json.loads((tmp_path / "copy" / "expected.json").read_text("utf-8"))
    scores = bypath.Engine("run", "f32", 1).score(expected["context"], expected["continuation"])
    assert scores == pytest.approx(expected["scores"], abs=1e-4)
    figures = json.loads(command("train", "--config=run/training/run.json", "--out=run", "--resume", "--json").out)
    assert figures["resumed_from_step"] == 21
    assert figures["causal_loss"] == pytest.approx(expected["unbroken_loss"], abs=1e-3)


@pytest.mark.parametrize("size", ["qmod-50m", "slmoe-25m"])
def test_a_reference_size_is_the_published_model(size):
    assert model_fields(model_config(Settings(size=size))) == model_fields(bypath.BypathConfig.preset(size))
    ffns = {"whole_experts": False}
    twins = [model_config(Settings(size=size, routing=routing, model=ffns)).spec() for routing in ("dense", "experts")]
    assert twins[0].flops_per_token(512, 1) == twins[1].flops_per_token(512, 1)


def test_the_bias_brings_a_shunned_token_expert_back(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path, routing="moe", steps=1, num_token_experts=4, balance_bias_rate=0.05)
    run.stepper.model.model.token_routers()[0].balance_bias[0] = -1
    shares = []
    for step in range(25):
        counts = run.stepper.backward(batch := run.setup.batches.at(step))[1].token_counts[0]
        shares.append(counts[0] / counts.sum())
        run.stepper.step(batch, 0.0)
    assert shares[0] == 0
    assert sum(shares[-4:]) / 4 == pytest.approx(0.25, abs=0.1)


@pytest.mark.parametrize("routing", ["both", "moe"])
def test_router_state_moves_when_only_replicas_run(routing):
    """As under DataParallel, which itself needs several GPUs."""
    tracked = {"balance_bias_rate": 0.125, "depth_tracking": True}
    plain, spread = (new_model(routing, **tracked).model.train() for _ in range(2))
    ids = random_ids(4, 16)
    plain(ids).last_hidden_state.sum().backward()
    for half in ids.split(2):
        spread._replicate_for_data_parallel()(half).last_hidden_state.sum().backward()
    before = [buffer.clone() for buffer in spread.buffers()]
    for backbone in (plain, spread):
        torch.optim.SGD(backbone.parameters(), lr=0).step()
    close(list(spread.buffers()), list(plain.buffers()))
    assert not any(map(torch.equal, before, spread.buffers()))
