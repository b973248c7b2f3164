"""Accelerate's offloading, under which a module has its weights only while its own forward runs."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from support import close, new_model, random_ids, saved_model, shared_model
from transformers import AutoModelForCausalLM

import bypath.hf  # noqa: F401


def test_a_model_on_disk_scores_and_generates_as_in_memory(routing, tmp_path):
    expected, ids = shared_model(routing), random_ids(3, 9)
    parts = [f"model.{name}" for name, _ in expected.model.named_children() if name != "layers"]
    layers = {f"model.layers.{at}": "cpu" if at == 1 else "disk" for at in range(len(expected.model.layers))}
    places = dict.fromkeys(["lm_head", *parts], "disk") | layers
    model = AutoModelForCausalLM.from_pretrained(saved_model(routing), device_map=places, offload_folder=tmp_path)
    assert model.lm_head.weight.is_meta
    close(model(inputs_embeds=model.get_input_embeddings()(ids)).logits, expected(ids).logits)
    close(model(ids, labels=ids, return_logits=False).loss, expected(ids, labels=ids).loss)
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("routing", ["dense", "whole"])
def test_the_loss_without_logits_has_an_adapters_part_of_the_head(routing):
    model, ids = new_model(routing), random_ids(3, 9)
    inject_adapter_in_model(LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)
    close(model(ids, labels=ids, return_logits=False).loss, model(ids, labels=ids).loss)
