"""PEFT on transformers' own models is the oracle, in both directions."""

import copy
import json

import gguf
import numpy as np
import pytest
import torch
from adapter_files import IDS, engine_scores, model_scores, our_adapter, peft_adapter
from families import FAMILIES, saved_family
from gguf_files import SHAPE, TELLING_TYPES, as_architecture, dequantised, exported, quantised, rewritten
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from stock_models import MOES, STOCK, save_stock
from support import FIXTURES, close, edit_json, new_model, run_python
from transformers import AutoConfig, AutoModelForCausalLM

import bypath
from bypath.export.run import export
from bypath.files import read_json

pytestmark = pytest.mark.filterwarnings("error:.*missing adapter keys")
KINDS = {name: STOCK[name] for name in ("llama", "granite", "lfm2")} | {kind: (kind, own) for kind, own in MOES.items()}
BANKS = ["experts.gate_up_proj", "experts.down_proj"]


def stock_model(name, tmp_path):
    if name in FAMILIES:
        return saved_family(name)
    return save_stock(tmp_path / "base", KINDS[name][0], **KINDS[name][1]), tmp_path / "base"


def with_banks(model):
    return {"target_parameters": BANKS} if any(name.endswith(BANKS[0]) for name, _ in model.named_parameters()) else {}


def agree(found, expected, base):
    assert (expected - model_scores(base)).abs().mean() > 0.02
    close(found, expected, 3e-4)


@pytest.mark.parametrize("name", [*KINDS, *FAMILIES])
def test_pefts_adapter_runs_on_both_backends_and_merges(name, tmp_path):
    base, folder = stock_model(name, tmp_path)
    expected = model_scores(peft_adapter(base, adapter := tmp_path / "a", **with_banks(base)))
    for backend in ("native", "torch"):
        agree(engine_scores(folder, adapter, backend=backend), expected, base)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    agree(model_scores(bypath.load(adapter)), expected, base)


@pytest.mark.parametrize("name", [*KINDS, *FAMILIES])
def test_ours_runs_in_peft_and_on_the_engine_as_it_did_in_training(name, tmp_path):
    base, folder = stock_model(name, tmp_path)
    expected = model_scores(our_adapter(folder, adapter := tmp_path / "a"))
    agree(model_scores(PeftModel.from_pretrained(copy.deepcopy(base), adapter)), expected, base)
    agree(engine_scores(adapter), expected, base)
    assert any(".experts." in key for key in load_file(adapter / "adapter_model.safetensors")) == bool(with_banks(base))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "rank_pattern": {"q_proj": 9, "1.mlp.up_proj": 1}, "alpha_pattern": {"o_proj": 2.5}},
        {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [0], "lora_dropout": 0.1, "lora_alpha": 40},
        {"target_modules": r".*\.[01]\.mlp\.up_proj", "task_type": None, "lora_alpha": 40},
    ],
)
def test_pefts_settings(settings, tmp_path):
    base, folder = stock_model("granite", tmp_path)
    expected = model_scores(peft_adapter(base, tmp_path / "a", **settings))
    agree(engine_scores(folder, tmp_path / "a"), expected, base)


@pytest.mark.parametrize("narrowed", ["base", "a"])
def test_either_may_be_the_first_bfloat16_that_a_process_reads(narrowed, tmp_path):
    base, folder = stock_model("llama", tmp_path)
    peft_adapter(base, adapter := tmp_path / "a")
    for path in (tmp_path / narrowed).glob("*.safetensors"):
        save_file({name: each.bfloat16() for name, each in load_file(path).items()}, path)
    script = f"""
        import bypath
        engine = bypath.Engine({str(folder)!r}, "f32", adapters={{"a": {str(adapter)!r}}}, expert="a")
        print(engine.score({IDS[0, :1].tolist()}, {IDS[0, 1:].tolist()}))
    """
    assert json.loads(run_python(script)) == engine_scores(folder, adapter).tolist()


def test_experts_that_were_a_module_each_as_before_transformers_5(tmp_path):
    base, folder = stock_model("mixtral", tmp_path)
    peft_adapter(base, adapter := tmp_path / "a", target_modules=["q_proj"])
    start, merged = "base_model.model.model.layers.2.block_sparse_moe.experts.4.w3.lora_", copy.deepcopy(base)
    a, b = torch.randn(3, 48) / 2, torch.randn(56, 3) / 2
    save_file({f"{start}A.weight": a, f"{start}B.weight": b}, adapter / "adapter_model.safetensors")
    merged.model.layers[2].mlp.experts.gate_up_proj.data[4, 56:] += 7 / 3 * b @ a
    agree(engine_scores(folder, adapter), model_scores(merged), base)


def test_a_wrappers_names_are_read_and_written_and_its_vision_tower_is_skipped(tmp_path):
    text = saved_family("gemma3")[0].config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 4}, mm_tokens_per_image=4
    )
    (base := AutoModelForCausalLM.from_config(config).eval()).save_pretrained(folder := tmp_path / "base")
    expected = model_scores(peft_adapter(base, tmp_path / "a"))
    agree(engine_scores(folder, tmp_path / "a"), expected, base)
    expected = model_scores(our_adapter(folder, tmp_path / "b"))
    agree(model_scores(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "b")), expected, base)


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_an_f16_gguf_takes_its_models_adapters_and_gives_its_own(kind, tmp_path):
    model = new_model("dense", **SHAPE).half().float()
    path = exported(model, tmp_path / "file", "f16")
    scales = (
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.2}
        if kind == "granite"
        else {}
    )
    if scales:
        path = as_architecture(
            path, kind, dict(zip(("embedding_scale", "attention.scale", "residual_scale"), scales.values()))
        )
    fields = {name: value for name, value in SHAPE.items() if name != "qk_norm"}
    base = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **fields | scales)).eval()
    base.load_state_dict(model.state_dict())
    base.save_pretrained(tmp_path / "base")

    expected = model_scores(peft_adapter(base, tmp_path / "theirs"))
    agree(engine_scores(path, tmp_path / "theirs"), expected, base)
    expected = model_scores(our_adapter(tmp_path / "base", tmp_path / "ours"))
    agree(engine_scores(path, tmp_path / "ours"), expected, base)
    expected = model_scores(our_adapter(path, tmp_path / "of the file"))
    agree(model_scores(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "of the file")), expected, base)


def rounding_share(path, adapter, floats, ids=IDS, weights=None):
    """The error of a quantised run, against what the adapter changes. One missed transform makes it about 1."""
    plain, adapted = (engine_scores(floats, each, ids=ids) for each in (None, adapter))
    return (engine_scores(path, adapter, weights, ids) - adapted).abs().median() / (adapted - plain).abs().median()


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "gemma4_e", "gpt_oss"])
def test_a_familys_quantised_gguf_runs_it_in_place(name, tmp_path):
    def encode(name, data):
        kind = gguf.GGMLQuantizationType.Q8_0
        return (gguf.quantize(np.float32(data), kind), kind) if data.dtype == np.float16 else (data, None)

    path = rewritten(FIXTURES / "families" / f"{name}.gguf", tmp_path / "q.gguf", encode=encode)
    our_adapter(floats := dequantised(path, tmp_path / "f.gguf"), tmp_path / "a")
    ids = torch.tensor([read_json(FIXTURES / "families" / "expected.json")["ids"]])
    assert rounding_share(path, tmp_path / "a", floats, ids) < 0.12


def test_granites_scale_reaches_an_update_of_queries_that_are_kept_as_bytes(tmp_path):
    path = quantised(
        tmp_path, TELLING_TYPES, {"granitemoe.attention.scale": 0.25}, embedding_scale=3.0, experts_per_token=4
    )
    our_adapter(floats := dequantised(path, tmp_path / "f.gguf"), tmp_path / "a")
    assert rounding_share(path, tmp_path / "a", floats) < 0.12


@pytest.mark.parametrize("weights", ["int8", "int8r"])
def test_a_packed_base(weights, tmp_path):
    our_adapter(folder := stock_model("granite", tmp_path)[1], tmp_path / "a")
    assert rounding_share(folder, tmp_path / "a", folder, weights=weights) < 0.25


def test_a_copy_in_our_own_format_still_knows_the_stock_models_multipliers(tmp_path):
    base, folder = stock_model("granitemoe", tmp_path)
    expected = model_scores(peft_adapter(base, tmp_path / "a", **with_banks(base)))
    bypath.load(folder).save_pretrained(tmp_path / "ours")
    agree(engine_scores(tmp_path / "ours", tmp_path / "a"), expected, base)
    edit_json(tmp_path / "ours" / "config.json", stock_config=None)  # as an earlier release saved it
    with pytest.raises(bypath.errors.UsageError, match="which multipliers"):
        engine_scores(tmp_path / "ours", tmp_path / "a")


def test_one_that_peft_trained_on_our_class_is_not_scaled_again(tmp_path):
    base, folder = stock_model("granite", tmp_path)
    expected = model_scores(peft_adapter(bypath.load(folder), tmp_path / "a"))
    agree(engine_scores(folder, tmp_path / "a"), expected, base)


@pytest.mark.parametrize("name", ["llama", "granitemoe", "qwen3_next"])
def test_an_export_merges(name, tmp_path):
    base, folder = stock_model(name, tmp_path)
    expected = model_scores(our_adapter(folder, tmp_path / "a"))
    export(str(tmp_path / "a"), "hf", tmp_path / "merged", None, False, None)
    agree(model_scores(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected, base)


@pytest.mark.parametrize("name", ["granite", "granitemoe"])
@pytest.mark.parametrize("kind", ["hf", "gguf"])
def test_our_own_export_of_granite_takes_granites_adapters(name, kind, tmp_path):
    base, folder = stock_model(name, tmp_path)
    export(str(folder), kind, tmp_path / "copy", None, False, "f32")
    for made, adapter in ((peft_adapter(base, tmp_path / "a"), "a"), (our_adapter(folder, tmp_path / "b"), "b")):
        agree(engine_scores(tmp_path / "copy", tmp_path / adapter), model_scores(made), base)
    export(str(tmp_path / "copy"), "hf", tmp_path / "merged", None, False, None, tmp_path / "b")
    agree(engine_scores(tmp_path / "merged"), model_scores(made), base)


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_one_that_was_never_trained_changes_nothing(backend, tmp_path):
    base, folder = stock_model("granitemoe", tmp_path)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **with_banks(base))
    get_peft_model(copy.deepcopy(base), config).save_pretrained(tmp_path / "a")
    close(engine_scores(folder, tmp_path / "a", backend=backend), model_scores(base), 1e-4)
