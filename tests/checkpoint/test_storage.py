"""Saving and loading: whole, strict and atomic."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import GOLDEN, close, edit_json, new_model, random_ids, run_python
from transformers import AutoModelForCausalLM

import bypath
from bypath.errors import UsageError


def test_a_round_trip_keeps_logits_and_router_state(routing, tmp_path):
    model, ids = new_model(routing, depth_tracking=True, balance_bias_rate=0.1), random_ids(2, 12)
    for buffer in model.buffers():
        buffer.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    for loaded in (bypath.load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert not loaded.training
        for parameter in loaded.parameters():  # a file's tensors may be unaligned, which changes how BLAS rounds
            parameter.data = parameter.data.clone()
        close(loaded(ids).logits, model(ids).logits, 0)
    close(dict(bypath.load(tmp_path, dtype="bfloat16").named_buffers()), dict(model.named_buffers()), 0)


def test_the_package_is_light_and_registers_on_request(tmp_path):
    new_model("both").save_pretrained(tmp_path)
    script = f"""
        import sys, bypath
        print("torch" in sys.modules, "transformers" in sys.modules)
        import bypath.hf, transformers
        print(type(transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})).__name__)
    """
    assert run_python(script).split() == ["False", "False", "BypathForCausalLM"]


def test_whoever_can_read_the_config_can_read_the_weights(trained):
    assert (trained / "model.safetensors").stat().st_mode == (trained / "training" / "run.json").stat().st_mode


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    new_model("dense").save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", fail)
    with pytest.raises(OSError, match="No space"):
        new_model("both").save_pretrained(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def change_tensors(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def truncate(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-100])


DAMAGE = {
    "truncated": truncate,
    "model.norm.weight": change_tensors(lambda tensors: tensors.pop("model.norm.weight")),
    "attn_gate": change_tensors(lambda tensors: tensors.update({"model.layers.0.attn_gate": torch.ones(1)})),
    "has the shape": lambda folder: edit_json(folder / "config.json", vocab_size=500),
    "depth_capacity": lambda folder: edit_json(folder / "config.json", mod_capacity=1.5),
    "as JSON": lambda folder: (folder / "config.json").write_text("{"),
    "no config.json": lambda folder: (folder / "config.json").unlink(),
    "run code": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "no folder": shutil.rmtree,
}


@pytest.mark.parametrize("opener", ["load", "Engine"])
@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(tmp_path, cause, opener):
    folder = shutil.copytree(GOLDEN / "qmod_a", tmp_path / "model", copy_function=shutil.copyfile)
    DAMAGE[cause](folder)
    with pytest.raises(UsageError, match=cause):
        getattr(bypath, opener)(folder)
