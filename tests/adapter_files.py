"""Adapters with random weights: made by PEFT, and by our own training code."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from support import random_ids

import bypath
from bypath.train.base import StartingModel
from bypath.train.settings import Settings

IDS = random_ids(1, 40)


@torch.no_grad()
def _disturb(model, seed):
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.normal_(std=0.06)
    return model.eval()


def peft_adapter(base, folder, seed=0, **settings):
    """Return PEFT's model. `base` is left as it was."""
    usual = {"task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 7, "target_modules": "all-linear"}
    (model := _disturb(get_peft_model(copy.deepcopy(base), LoraConfig(**usual | settings)), seed)).save_pretrained(
        folder
    )
    return model


def our_adapter(source, folder, seed=0, rank=5):
    """Return the model as it is in training."""
    base = StartingModel(Settings(start_from=str(source), lora=rank))
    folder.mkdir(parents=True)
    base.lora.write((model := _disturb(base.model(is_bf16=False), seed)).state_dict(), folder)
    return model


@torch.no_grad()
def model_scores(model, ids=IDS):
    return model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def engine_scores(source, adapter=None, weights="f32", ids=IDS, **options):
    named = {"adapters": {"a": adapter}, "expert": "a"} if adapter else {}
    with bypath.Engine(source, weights, **named | options) as engine:
        return torch.tensor(engine.score(ids[0, :1], ids[0, 1:]))
