"""Qwen3.5, Gemma, gpt-oss and LFM2's MoE, against transformers."""

import json
import re
from itertools import product

import pytest
import torch
from checkpoint.test_stock import ODD_VALUES
from families import FAMILIES, add_outliers, in_mxfp4, new_family, saved_family
from safetensors.torch import load_file, save_file
from support import changed_names, check_taken_or_refused, close, random_ids
from transformers import AutoConfig, AutoModelForCausalLM

import bypath
from bypath.checkpoint.arch import read_architecture
from bypath.checkpoint.tokenizer import copy_tokenizer
from bypath.files import write_json


@pytest.fixture(scope="session", params=FAMILIES)
def family(request):
    return request.param


def logprobs_of(logits, ids):
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


@torch.no_grad()
def test_logprobs_match_transformers_well_past_the_window(family):
    (stock, folder), ids = saved_family(family), random_ids(1, 600)
    logits = stock(ids).logits
    assert logits.std() > 2
    close(bypath.load(folder)(ids).logits.log_softmax(-1), logits.log_softmax(-1), 1e-3)
    for backend in ("native", "torch"):
        scores = bypath.Engine(folder, "f32", backend=backend).score(ids[0, :1], ids[0, 1:])
        torch.testing.assert_close(torch.tensor(scores), logprobs_of(logits, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_setting_that_is_left_out_has_transformers_default(name):
    kind, least = FAMILIES[name][0], {"vocab_size": 262144, "hidden_size": 128, "num_hidden_layers": 12}
    least |= {"num_attention_heads": 32} | ({"layer_types": ["conv"] * 12} if kind == "lfm2_moe" else {})
    ours = read_architecture(least | {"model_type": kind}).config
    assert ours.spec() == read_architecture(AutoConfig.for_model(kind, **least).to_dict()).config.spec()
    assert ours.format_version == 8


def test_any_value_in_a_config_is_taken_or_refused_by_a_message(family):
    stored = json.loads((saved_family(family)[1] / "config.json").read_text())
    for name, value in product(stored, ODD_VALUES.elements):
        check_taken_or_refused(stored | {name: value})


@pytest.mark.parametrize(
    ("name", "prefix", "other"),
    [
        ("qwen3_5_moe", "model.language_model.", ["model.visual.merger.norm.weight", "mtp.fc.weight"]),
        ("gemma3", "language_model.model.", ["vision_tower.vision_model.x", "multi_modal_projector.x"]),
        (
            "gemma4_e",
            "model.language_model.",
            ["model.audio_tower.x", "model.embed_vision.x", "model.vision_embedder.x"],
        ),
    ],
)
def test_a_wrapper_loads_without_the_files_of_its_other_parts(tmp_path, name, prefix, other):
    (stock, folder), ids = saved_family(name), random_ids(1, 9)
    tensors = {re.sub(r"^model\.", prefix, key): each for key, each in load_file(folder / "model.safetensors").items()}
    tensors[other[0]] = torch.zeros(3)
    if name == "gemma4_e":  # as published, a layer that reads another's keys has its own too
        tensors[f"{prefix}layers.3.self_attn.k_proj.weight"] = torch.zeros(3)
    save_file(tensors, tmp_path / "model-1.safetensors")
    files = dict.fromkeys(tensors, "model-1.safetensors") | dict.fromkeys(other[1:], "model-2.safetensors")
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": files})
    text = stock.config.to_dict() | {"eos_token_id": 7}
    write_json(tmp_path / "config.json", {"model_type": text["model_type"].removesuffix("_text"), "text_config": text})
    close((model := bypath.load(tmp_path))(ids).logits, stock(ids).logits, 1e-4)
    assert model.generation_config.eos_token_id == [7]


def test_mxfp4_experts_run_as_they_are_stored(tmp_path):
    stock, ids = new_family("gpt_oss", hidden_size=64, intermediate_size=96), random_ids(1, 60)
    in_mxfp4(stock, tmp_path)
    logits = stock(ids).logits
    close(bypath.load(tmp_path)(ids).logits, logits, 1e-4)
    engine = bypath.Engine(tmp_path, expert_bytes=40_000)
    assert (torch.tensor(engine.score(ids[0, :1], ids[0, 1:])) - logprobs_of(logits, ids)).abs().median() < 0.15
    layout = engine._runtime.backend.runner.model.layout
    assert {matrix.format.name for bank in layout.banks for matrix in bank.matrices} == {"MXFP4"}


@pytest.mark.parametrize("where", ["stream", "keys"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4_unified"])
@torch.no_grad()
def test_outliers_a_thousand_times_the_rest_add_little_to_the_rounding(tmp_path, name, where):
    stock, ids, errors = new_family(name, 0.03, tie_word_embeddings=False), random_ids(1, 200), []
    for folder in (tmp_path / "plain", tmp_path / "outliers"):
        stock.save_pretrained(folder)
        wanted = logprobs_of(stock(ids).logits, ids)
        close(torch.tensor(bypath.Engine(folder, "f32").score(ids[0, :1], ids[0, 1:])), wanted, 1e-3)
        errors.append((torch.tensor(bypath.Engine(folder).score(ids[0, :1], ids[0, 1:])) - wanted).abs().mean())
        add_outliers(stock, where)
    assert errors[1] < 1.5 * errors[0]


def test_the_commands_work_on_it(family, tmp_path, trained_dense, text_file, command):
    """Tuned, written back as its own architecture, quantised, scored and inspected."""
    changes = {"vocab_size": 320} | ({"vocab_size_per_layer_input": 320} if family == "gemma4_e" else {})
    new_family(family, **changes).save_pretrained(stock := tmp_path / "stock")
    copy_tokenizer(trained_dense, stock)
    run, hf, quantised, ids = tmp_path / "run", tmp_path / "hf", tmp_path / "int6", random_ids(1, 40)
    flags = ["--steps=2", "--set=row_length=32", "--set=batch_rows=2", "--set=validation_rows=2", "--set=compile=false"]
    command("train", f"--from={stock}", f"--out={run}", f"--data={text_file}", *flags)
    before, after = bypath.load(stock), bypath.load(run)
    assert changed_names(after, before.state_dict()) >= dict(after.named_parameters()).keys()

    command("export", run, "--format=hf", f"--out={hf}")
    exported = AutoModelForCausalLM.from_pretrained(hf)
    assert exported.config.model_type == FAMILIES[family][0]
    close(exported(ids).logits, after(ids).logits, 2e-4)
    assert "--format hf" in command("export", run, "--format=gguf", f"--out={tmp_path / 'm.gguf'}", status=2).err

    calibration = f"--data={text_file}", "--calibration-tokens=512"
    figures = json.loads(command("quantize", stock, "--weights=int6", f"--out={quantised}", *calibration, "--json").out)
    assert 0 < figures["kl"] < 0.25
    command("inspect", quantised, "--prompt=A heron", f"--out={tmp_path / 'page.html'}")
    scores = json.loads(command("eval", quantised, f"--data={text_file}", "--windows=2", "--json").out)
    assert scores["perplexity"] > 1
