"""A command or an engine sees one version of its source, whatever happens to the folder meanwhile."""

import shutil

import pytest
import torch
from scripted import text_model
from support import new_model, saved_model

import bypath
from bypath.checkpoint.reader import Checkpoint
from bypath.checkpoint.snapshot import Snapshot
from bypath.errors import UsageError


def test_a_model_that_is_saved_again_is_read_as_it_was(tmp_path):
    (first := new_model("moe")).save_pretrained(tmp_path, max_shard_size="50KB")
    checkpoint = Checkpoint(tmp_path)
    new_model("dense", seed=1).save_pretrained(tmp_path)
    torch.testing.assert_close(checkpoint.model().state_dict(), first.state_dict(), rtol=0, atol=0)


def test_weights_that_are_overwritten_in_place_are_an_error_and_change_nothing_that_was_read(tmp_path):
    new_model("dense", seed=1).save_pretrained(tmp_path)
    checkpoint = Checkpoint(tmp_path)
    norm, expected = checkpoint.read("model.norm.weight"), new_model("dense", seed=1).model.norm.weight
    shutil.copyfile(saved_model("dense") / "model.safetensors", tmp_path / "model.safetensors")
    assert torch.equal(norm, expected)
    with pytest.raises(UsageError, match="changed while it was being read"):
        checkpoint.read("model.norm.weight")


def test_an_engine_keeps_the_tokenizer_and_template_of_its_weights(tmp_path):
    folder, asked = shutil.copytree(text_model("byte level"), tmp_path / "model"), [{"role": "user", "content": "Who?"}]
    expected, engine = bypath.Engine(folder).chat(asked, max_new_tokens=9).text, bypath.Engine(folder)
    shutil.rmtree(folder)
    shutil.copytree(text_model("sentencepiece"), folder)
    assert engine.chat(asked, max_new_tokens=9).text == expected


def test_a_save_that_lands_while_the_snapshot_is_taken_is_taken_whole(tmp_path, monkeypatch):
    new_model("dense").save_pretrained(tmp_path)
    saves, weight_files = [new_model("moe")], Snapshot._weight_files

    def interrupted(snapshot):
        if saves:
            saves.pop().save_pretrained(tmp_path)
        return weight_files(snapshot)

    monkeypatch.setattr(Snapshot, "_weight_files", interrupted)
    assert bypath.load(tmp_path).config.num_token_experts == 10
