"""Calibrated weights: better than plain rounding, run exactly as stored, and safe for experts that see no text."""

import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import FIXTURES, close, new_model, prose, random_ids, torch_scores

import bypath
from bypath.backends.cpu.formats import block_format
from bypath.checkpoint.quantised import BITS, Encoding, Quantised
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError
from bypath.quantize.allocation import WIDTHS, allocate_bits
from bypath.quantize.gptq import fit, hessian_of
from bypath.quantize.layer import round_plainly
from bypath.quantize.passes import Text
from bypath.quantize.run import quantize
from bypath.quantize.sensitivity import measure_sensitivities
from bypath.tensors import matrix_roles

UNEVEN = block_format(Encoding(4, is_uneven=True))
CONTEXT, CONTINUATION = random_ids(9).tolist(), random_ids(60, seed=1).tolist()


def floats(quantised, columns):
    return torch.from_numpy(quantised.weights(columns))


@given(bits=st.sampled_from(BITS), rows=st.integers(1, 5), seed=st.integers(0, 99))
def test_levels_come_back_from_their_bit_planes(bits, rows, seed):
    levels = torch.randint(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (2, rows, 3, 32), generator=torch.Generator().manual_seed(seed)
    )
    stored = Quantised(levels.char().numpy(), np.ones((2, rows, 3), np.float16), Encoding(bits)).stored("w")
    assert stored["w"].size * 8 == levels.numel() * bits
    assert np.array_equal(Quantised.from_stored(*stored.values()).levels, levels.char())


@given(size=st.sampled_from([0, 1e-9, 1e-5, 0.02, 3e4]), spread=st.floats(0, 4), seed=st.integers(0, 99))
def test_uneven_levels_and_their_scales_are_stored_exactly(size, spread, seed):
    weights = torch.randn(2, 5, 70, generator=torch.Generator().manual_seed(seed)) * torch.logspace(0, -spread, 70)
    found = round_plainly(weights * size, UNEVEN)
    assert np.array_equal(Quantised.from_stored(*found.stored("w").values()).weights(70), found.weights(70))
    assert (floats(found, 70) - weights * size).norm() <= 0.11 * size * weights.norm() + 1e-5


def test_text_that_leaves_columns_idle_does_not_spoil_them():
    weights, seen = torch.randn(200, 128), torch.randn(4000, 128) @ torch.randn(128, 128)
    seen[:, ::3] *= 0.03
    fitted = floats(fit(weights[None], hessian_of(seen)[None], torch.tensor([len(seen)]), UNEVEN), 128)[0]
    errors = [(each - weights)[:, ::3].square().sum() for each in (fitted, floats(round_plainly(weights, UNEVEN), 128))]
    assert errors[0] < 2 * errors[1]


def test_sensitivities_foretell_the_kl_of_each_role(tmp_path, monkeypatch):
    monkeypatch.setattr("bypath.quantize.sensitivity._innovations", lambda x: x)  # as for plain rounding
    model, ids = new_model("dense", hidden_size=64, initializer_range=0.08), random_ids(16, 64)
    model.save_pretrained(tmp_path)
    checkpoint, exact = Checkpoint(tmp_path), model(ids).logits.detach().log_softmax(-1)
    backbone = checkpoint.empty_model().eval().model
    with torch.no_grad():
        found = measure_sensitivities(checkpoint, backbone, Text(checkpoint, backbone, ids, 1))
    for role in ("head", "0.mixer_in", "1.mixer_out", "2.gate_up", "2.down"):
        rounded = copy.deepcopy(model)
        for weight in (rounded.get_parameter(name).data for name in matrix_roles(checkpoint.tensors)[role]):
            weight.copy_(floats(round_plainly(weight, block_format(Encoding(5))), weight.shape[-1]))
        kl = (exact.exp() * (exact - rounded(ids).logits.log_softmax(-1))).sum(-1).mean()
        assert 0.5 < kl / (found[role] * WIDTHS[5].error) < 2, role
    assert found.keys() == matrix_roles(checkpoint.tensors).keys() - {"embedding"}


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_bits_go_to_the_sensitive_matrices_within_the_size(tmp_path, bits):
    new_model("dense", num_hidden_layers=8, tie_word_embeddings=False).save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    roles = matrix_roles(checkpoint.tensors)
    sizes = {role: sum(math.prod(checkpoint.tensors[name].shape) for name in roles[role]) for role in roles}
    del sizes["embedding"]
    chosen = allocate_bits(checkpoint, bits, sizes | {"2.down": 1e12, "1.gate_up": 0})
    assert (chosen["2.down"], chosen["1.gate_up"], chosen["embedding"]) == (8, max(4, bits - 1), 8)
    mean = sum(size * WIDTHS[chosen[role]].size for role, size in sizes.items()) / sum(sizes.values())
    assert bits + 0.55 < mean <= bits + 0.7


def test_no_expert_is_wider_than_another(tmp_path):
    new_model("moe").save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    roles = matrix_roles(checkpoint.tensors)
    banks = [role for role in roles if any(".moe." in name for name in roles[role])]
    sensitivities = dict.fromkeys(roles.keys() - {"embedding"}, 1.0) | {banks[0]: 1e12, banks[1]: 0}
    assert {allocate_bits(checkpoint, 5, sensitivities)[role] for role in banks} == {5}


@pytest.mark.parametrize(("tokens", "most"), [(16, 1.0), (128, 0.8), (2000, 0.5)])
def test_few_tokens_are_no_worse_than_plain_rounding_and_many_far_better(tokens, most):
    mixing, weights, target = (
        torch.randn(72, 72) * torch.logspace(0, -2, 72)[:, None],
        torch.randn(200, 72),
        block_format(Encoding(4)),
    )
    seen, unseen = torch.randn(tokens, 72) @ mixing, torch.randn(4000, 72) @ mixing
    fitted = fit(weights[None], hessian_of(seen)[None], torch.tensor([tokens]), target)
    errors = [
        (unseen @ (each - weights).T).square().mean()
        for each in (floats(fitted, 72)[0], floats(round_plainly(weights, target), 72))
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
    if routing != "converted":  # which runs as floats
        formats = runtime.backend.runner.model.layout.stored
        assert runtime.backend.weights == weights and {"int4": "int4n"}.get(weights, weights) in formats.values()
    model.save_pretrained(tmp_path / "again")
    assert "quantised" not in (tmp_path / "again" / "config.json").read_text()
    assert model.config.format_version in (1, 2, 3, 5, 7, 8)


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
    plain = [floats(round_plainly(each.detach(), UNEVEN), each.shape[1]) for each in exact]
    assert (output(*fitted) - output(*exact)).norm() < (output(*plain) - output(*exact)).norm()


def test_the_command_beats_plain_rounding_and_says_what_it_cost(trained_dense, text_file, tmp_path, command):
    flags = ["--weights", "int4", "--data", text_file, "--calibration-tokens", 2048]
    printed = command("quantize", trained_dense, *flags, "--out", tmp_path / "out").out
    assert all(word in printed for word in ("bits a weight", "KL", "Perplexity", "not calibrated on"))
    exact, plain, fitted = map(bypath.load, (trained_dense, trained_dense, tmp_path / "out"))
    for name, encoding in Checkpoint(tmp_path / "out").source.encodings.items():
        weight = plain.get_parameter(name).data
        weight.copy_(floats(round_plainly(weight, block_format(encoding)), weight.shape[1]))
    ids = torch.tensor(read_tokenizer(trained_dense).encode(prose(80, seed=5)).ids[:512]).view(-1, 128)
    wanted = exact(ids).logits.log_softmax(-1)
    kls = [(wanted.exp() * (wanted - each(ids).logits.log_softmax(-1))).sum() for each in (fitted, plain)]
    assert kls[0] < 0.7 * kls[1]
    assert json.loads(command("generate", tmp_path / "out", "--prompt", "The", "--json").out)["text"]
    assert "not an empty folder" in command("quantize", trained_dense, *flags, "--out", tmp_path / "out", status=2).err
    assert (
        "--weights" in command("quantize", trained_dense, "--weights", "int3", "--out", tmp_path / "new", status=2).err
    )


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(
    "damage",
    [
        lambda scales: torch.full_like(scales, torch.inf if scales.is_floating_point() else 127),
        lambda scales: scales[:-1],
        lambda scales: scales[:, :-1].contiguous(),
        lambda scales: scales.float(),
    ],
)
def test_damaged_scales_are_named(tmp_path, version, damage):
    folder = shutil.copytree(FIXTURES / f"format_{version}" / "run", tmp_path / "model")
    shard, name = sorted(folder.glob("*.safetensors"))[0], "model.layers.0.moe.gate_proj_scales"
    tensors = load_file(shard)
    save_file(tensors | {name: damage(tensors[name])}, shard)
    with pytest.raises(UsageError, match="gate_proj"):
        Checkpoint(folder).model()
