"""Calibrated weights: better than plain rounding, run exactly as stored, and safe for experts that see no text."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import FIXTURES, close, new_model, prose, random_ids, torch_scores

import bypath
from bypath.backends.cpu.formats import block_format
from bypath.checkpoint.quantised import BITS, Quantised
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError
from bypath.quantize.gptq import fit, hessian_of
from bypath.quantize.layer import round_plainly
from bypath.quantize.run import quantize

CONTEXT, CONTINUATION = random_ids(9).tolist(), random_ids(60, seed=1).tolist()


@given(bits=st.sampled_from(BITS), rows=st.integers(1, 5), seed=st.integers(0, 99))
def test_levels_come_back_from_their_bit_planes(bits, rows, seed):
    levels = torch.randint(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (2, rows, 3, 32), generator=torch.Generator().manual_seed(seed)
    )
    stored = Quantised(levels.char(), torch.ones(2, rows, 3).half(), bits).stored("w")
    assert stored["w"].numel() * 8 == levels.numel() * bits
    assert torch.equal(Quantised.from_stored(*stored.values()).levels, levels.char())


@pytest.mark.parametrize(("tokens", "most"), [(16, 1.0), (128, 0.8), (2000, 0.5)])
def test_few_tokens_are_no_worse_than_plain_rounding_and_many_far_better(tokens, most):
    torch.manual_seed(0)
    mixing, weights, target = (
        torch.randn(72, 72) * torch.logspace(0, -2, 72)[:, None],
        torch.randn(200, 72),
        block_format(4),
    )
    seen, unseen = torch.randn(tokens, 72) @ mixing, torch.randn(4000, 72) @ mixing
    fitted = fit(weights[None], hessian_of(seen)[None], torch.tensor([tokens]), target)
    errors = [
        (unseen @ (each - weights).T).square().mean()
        for each in (fitted.weights(72)[0], round_plainly(weights, target).weights(72))
    ]
    assert errors[0] < most * errors[1]


@pytest.mark.parametrize(("weights", "head_dim"), [("int4", 32), ("int6", 12)])
def test_every_routing_runs_as_stored_and_loads_as_floats(routing, tmp_path, weights, head_dim):
    new_model(routing, head_dim=head_dim, initializer_range=0.08, max_position_embeddings=72).save_pretrained(
        tmp_path / "in"
    )
    figures = quantize(str(tmp_path / "in"), weights, tmp_path / "out", (), (), 512, 0)
    assert 0 < figures["kl"] < (0.02 if weights == "int4" else 0.004)
    model, runtime = bypath.load(tmp_path / "out"), Runtime(tmp_path / "out", threads=1)
    expected = torch_scores(model, CONTEXT, CONTINUATION)
    close(torch.tensor(bypath.Engine(tmp_path / "out", "f32", 1).score(CONTEXT, CONTINUATION)), expected, 1e-4)
    runtime.finish([request := runtime.scoring(CONTEXT, CONTINUATION)])
    assert (torch.tensor(request.logprobs) - expected).abs().median() < 0.015  # what rounding the activations costs
    formats = runtime.backend.runner.model.layout.roles
    assert runtime.backend.weights == weights and weights in formats.values()
    model.save_pretrained(tmp_path / "again")
    assert "quantised" not in (tmp_path / "again" / "config.json").read_text() and model.config.format_version != 4


def test_a_model_whose_planner_reads_ids_keeps_its_plans(tmp_path):
    source = FIXTURES / "format_3_clusters" / "run"
    figures = quantize(str(source), "int6", tmp_path / "out", (), (), 512, 0)
    assert 0 < figures["kl"] < 0.004
    before, after = (bypath.load(each).make_plan(torch.tensor([CONTEXT])) for each in (source, tmp_path / "out"))
    assert torch.equal(before.experts, after.experts) and torch.equal(before.weights, after.weights)


def test_an_expert_that_no_token_reaches_is_no_worse_than_plain_rounding(tmp_path):
    model = new_model("moe", balance_bias_rate=0.1, max_position_embeddings=64, hidden_size=64)
    model.model.layers[2].moe.router.balance_bias[3] = -1e4
    model.save_pretrained(tmp_path / "in")
    quantize(str(tmp_path / "in"), "int4", tmp_path / "out", (), (), 1024, 0)
    seen, bank, stored = [], model.model.layers[2].moe, bypath.load(tmp_path / "out").model.layers[2].moe
    bank.register_forward_pre_hook(lambda module, given: seen.append(given[0]))
    model(random_ids(16, 64))

    def output(gate, up, down):
        return (torch.nn.functional.silu(seen[0] @ gate.T) * (seen[0] @ up.T)) @ down.T

    exact, fitted = ([each.gate_proj[3], each.up_proj[3], each.down_proj[3]] for each in (bank, stored))
    plain = [round_plainly(each.detach(), block_format(4)).weights(each.shape[1]) for each in exact]
    assert (output(*fitted) - output(*exact)).norm() < (output(*plain) - output(*exact)).norm()


def test_the_command_beats_plain_rounding_and_says_what_it_cost(trained_dense, text_file, tmp_path, command):
    flags = ["--weights", "int4", "--data", text_file, "--calibration-tokens", 2048]
    printed = command("quantize", trained_dense, *flags, "--out", tmp_path / "out").out
    assert all(word in printed for word in ("bits a weight", "KL", "Perplexity", "not calibrated on"))
    exact, plain, fitted = map(bypath.load, (trained_dense, trained_dense, tmp_path / "out"))
    for name, bits in Checkpoint(tmp_path / "out").bits.items():
        weight = plain.get_parameter(name).data
        weight.copy_(round_plainly(weight, block_format(bits)).weights(weight.shape[1]))
    ids = torch.tensor(read_tokenizer(trained_dense).encode(prose(80, seed=5)).ids[:512]).view(-1, 128)
    wanted = exact(ids).logits.log_softmax(-1)
    kls = [(wanted.exp() * (wanted - each(ids).logits.log_softmax(-1))).sum() for each in (fitted, plain)]
    assert kls[0] < 0.7 * kls[1]
    assert json.loads(command("generate", tmp_path / "out", "--prompt", "The", "--json").out)["text"]
    assert "not an empty folder" in command("quantize", trained_dense, *flags, "--out", tmp_path / "out", status=2).err
    assert (
        "--weights" in command("quantize", trained_dense, "--weights", "int3", "--out", tmp_path / "new", status=2).err
    )


@pytest.mark.parametrize(
    "damage", [lambda scales: scales * torch.inf, lambda scales: scales[:-1], lambda scales: scales.float()]
)
def test_damaged_scales_are_named(tmp_path, damage):
    folder = shutil.copytree(FIXTURES / "format_4" / "run", tmp_path / "model")
    shard, name = sorted(folder.glob("*.safetensors"))[0], "model.layers.0.self_attn.q_proj.weight_scales"
    tensors = load_file(shard)
    save_file(tensors | {name: damage(tensors[name])}, shard)
    with pytest.raises(UsageError, match="q_proj"):
        Checkpoint(folder).model()
