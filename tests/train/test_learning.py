"""That training learns, and that how a batch is split changes nothing."""

import json
import shutil
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import TRAINED_ROUTINGS, close, gradients, tiny_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import bypath
from bypath.errors import UsageError
from bypath.train.hardware import Hardware, find_hardware
from bypath.train.muon import Muon
from bypath.train.products import HAS_ONEDNN
from bypath.train.recipes import model_config
from bypath.train.settings import Settings, gather_settings
from bypath.train.validation import routing_warnings, validate


@pytest.mark.parametrize("recipe", ["dense", "depth", "experts", "both", "moe", "qmod", "slmoe"])
def test_every_recipe_learns(recipe, text_file, tmp_path):
    first, last = (tiny_run(text_file, tmp_path / str(steps), routing=recipe, steps=steps).train() for steps in (1, 40))
    assert last["bits_per_byte"] < 0.7 * first["bits_per_byte"]


def test_the_tracked_threshold_meets_the_capacity(trained):
    last = json.loads((trained / "training" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["realised_share"]["1"] == pytest.approx(bypath.load(trained).config.depth_capacity, rel=0.2)
    assert last["top_k_loss"] == pytest.approx(last["causal_loss"], abs=0.05)


def test_a_shifted_router_is_warned_of(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path, steps=1)
    run.stepper.model.model.layers[1].router.threshold.fill_(1e9)
    figures = validate(run.stepper.model, run.held_out, run.token_bytes, run.hardware)
    assert "Layer 1 runs 0.0%" in routing_warnings(figures, 0.125)[0]
    assert "looks ahead" in routing_warnings({"causal_loss": 3.2, "top_k_loss": 3.0}, 0.125)[0]


@pytest.mark.parametrize("split", [{"micro_rows": 1}, {"checkpointing": True}])
@pytest.mark.parametrize("routing", TRAINED_ROUTINGS)
def test_splitting_a_step_changes_nothing(routing, text_file, tmp_path, split):
    results = []
    for changes in ({}, split):
        run = tiny_run(text_file, tmp_path / str(len(changes)), routing=routing, steps=1, **changes)
        found = run.stepper.backward(run.setup.batches.at(0))
        results.append({"found": found, **gradients(run.stepper.model)})
    close(*results)


@pytest.mark.skipif(not HAS_ONEDNN, reason="needs AVX-512")
def test_onednn_gives_torchs_own_gradients(text_file, tmp_path, monkeypatch):
    monkeypatch.setattr("bypath.train.products.USES_ONEDNN", True)
    run, results = tiny_run(text_file, tmp_path, routing="experts", steps=1), []
    for run.stepper._uses_onednn in (True, False):
        with torch.profiler.profile() as profile:
            results.append({"found": run.stepper.backward(run.batch(0)), **gradients(run.stepper.model)})
        assert any("mkldnn" in event.key for event in profile.key_averages()) == run.stepper._uses_onednn
    close(*results)


def test_muon_follows_torchs_and_treats_each_expert_as_a_matrix():
    bank, grads = torch.nn.Parameter(torch.zeros(3, 24, 16)), torch.randn(4, 3, 24, 16)
    singles = [torch.nn.Parameter(torch.zeros(24, 16)) for _ in range(3)]
    ours, theirs = Muon([bank], 0.1, 0.1, torch.float32), torch.optim.Muon(singles, 0.1, 0.1)
    for stacked in grads:
        for parameter, grad in zip([bank, *singles], [stacked, *stacked]):
            parameter.grad = grad
        ours.step()
        theirs.step()
    assert (bank - torch.stack(singles)).norm() < 0.03 * bank.norm()  # theirs iterates in bfloat16


def test_a_routed_matrix_moves_once_a_period(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path, steps=6, routed_period=3, planner="learned")
    first, routed = run.stepper.model.model.layers
    watched, moves = [first.mlp.up_proj.weight, first.experts.up_proj, routed.self_attn.v_proj.weight], []
    for step in range(6):
        before = [weight.clone() for weight in watched]
        run.stepper.step(run.setup.batches.at(step), 1.0)
        moves.append([not torch.equal(*pair) for pair in zip(before, watched)])
    assert moves == [[True, False, False], [True, False, False], [True, True, True]] * 2


def test_a_plan_from_the_lead_reads_only_earlier_text_and_wastes_no_target(text_file, tmp_path):
    run = tiny_run(text_file, tmp_path, routing="experts", steps=1)
    counted = replace(run.setup.batches, tokens=np.arange(5000)).at(0)
    assert torch.equal(counted.leads, counted.inputs[:, :1] + torch.arange(-32, 0))

    model, batch = run.stepper.model, run.setup.batches.at(0)
    out = model(batch.inputs, shift_labels=batch.targets, lead_ids=batch.leads)
    assert out.scored_tokens == batch.inputs.numel()
    close(out.plan.logits, model.make_plan(batch.leads).logits)


def test_a_share_of_the_prefixes_is_short(text_file, tmp_path):
    batches = tiny_run(text_file, tmp_path, steps=1, short_prefix_share=0.5).setup.batches
    prefixes = torch.cat([batches.at(step).prefixes for step in range(100)])
    assert (prefixes.min(), prefixes.max()) == (1, 32)
    assert (prefixes < 32).float().mean() == pytest.approx(0.5, abs=0.1)


def test_trackers_get_the_metrics(text_file, tmp_path):
    tiny_run(text_file, tmp_path, steps=20, trackers=["tensorboard"]).train()
    events = EventAccumulator(str(tmp_path / "training" / "bypath")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [10, 20]
    assert 0 < events.Scalars("realised_share/1")[0].value < 1


def test_bfloat16_and_adamw_learn(text_file, tmp_path):
    first = tiny_run(text_file, tmp_path / "first", steps=1).train()
    last = tiny_run(text_file, tmp_path / "last", steps=30, precision="bfloat16", optimizer="adamw").train()
    assert last["bits_per_byte"] < 0.8 * first["bits_per_byte"]


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_really_compiled_blocks_give_the_eager_gradients(text_file, tmp_path):
    """One block, with whole experts, since each graph takes long to build."""
    run = tiny_run(text_file, tmp_path, routing="experts", num_hidden_layers=1, steps=1, compile=True)
    run.stepper.model.model.layers[0].mlp.up_proj.differences.normal_(std=0.05)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run.warm_up()
    assert run.stepper.compiled and torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    results = []
    for run.stepper.compiled in (True, False):
        loss, _ = run.stepper.backward(replace(run.batch(1), expert=3))
        results.append({"loss": loss, **gradients(run.stepper.model)})
    close(*results)


def test_it_trains_without_a_compiler(text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert tiny_run(text_file, tmp_path, steps=2, compile=True).train()["steps"] == 2


def test_a_compiler_that_fails_leaves_an_eager_run(text_file, tmp_path, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("the compiler is out of order")

    eager = tiny_run(text_file, tmp_path / "eager", routing="dense", steps=2).train()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=broken))
    run = tiny_run(text_file, tmp_path / "broken", routing="dense", steps=2, compile=True)
    assert run.train()["causal_loss"] == eager["causal_loss"]


def test_the_micro_batch_fits_the_device_and_running_out_names_the_remedy(text_file, tmp_path, monkeypatch):
    run = tiny_run(text_file, tmp_path, routing="dense", steps=1)
    stepper, batch = run.stepper, run.setup.batches.at(0)
    stepper.hardware = replace(run.hardware, device=torch.device("meta"))
    monkeypatch.setattr(Hardware, "memory", lambda self: 2_300_000)  # the weights, and two rows of the four
    monkeypatch.setattr(Hardware, "autocast", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(UsageError, match=r"at micro_rows=2\. Try --set micro_rows=1"):
        stepper.backward(batch)


def test_launched_processes_that_cannot_join_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("bypath.train.hardware.PartialState", lambda cpu: Mock(num_processes=1))
    with pytest.raises(UsageError, match="cannot train together"):
        find_hardware(Settings())


def test_each_budget_is_kept(text_file, tmp_path):
    assert tiny_run(text_file, tmp_path / "tokens", tokens=1000).train()["steps"] == 4  # of 256 tokens
    run = tiny_run(text_file, tmp_path / "epochs", epochs=2)
    assert run.steps * 256 == pytest.approx(2 * len(run.setup.corpus.train), abs=256)
    assert 1e9 <= tiny_run(text_file, tmp_path / "flops", flops=1e9).train()["flops"] < 1e9 + run.step_flops
    assert tiny_run(text_file, tmp_path / "minutes", minutes=0.005).train()["seconds"] >= 0.3


def test_from_continues_a_model(trained, text_file, tmp_path):
    fresh = tiny_run(text_file, tmp_path / "fresh", steps=1).train()
    more = tiny_run(text_file, tmp_path / "more", steps=1, start_from=str(trained)).train()
    assert more["bits_per_byte"] < 0.5 * fresh["bits_per_byte"]
    assert (tmp_path / "more" / "tokenizer.json").read_bytes() == (trained / "tokenizer.json").read_bytes()


def test_the_dial_reaches_a_billion_parameters():
    with torch.device("meta"):
        model = bypath.BypathForCausalLM(model_config(Settings(size="1b", routing="dense")))
    assert 0.9e9 < model.parameter_budget()["total"] < 1.3e9


def test_flags_beat_assignments_which_beat_the_file(tmp_path):
    (tmp_path / "a.json").write_text('\ufeff{"seed": 1, "steps": 5, "batch_rows": 2, "head_dim": 8}', encoding="utf-8")
    settings = gather_settings(tmp_path / "a.json", ["seed=2", "batch_rows = 6"], {"seed": 3, "minutes": 1.0})
    assert (settings.seed, settings.batch_rows, settings.steps, settings.model) == (3, 6, None, {"head_dim": 8})
    with pytest.raises(UsageError, match="Did you mean learning_rate"):
        gather_settings(None, ["learning_rat=1"], {})
