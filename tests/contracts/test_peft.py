"""The LoRA recipe of the example and the docs, and training routers alone."""

from copy import deepcopy

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from support import TRACKED, changed_names, close, new_model, random_ids, run_example
from trl import SFTConfig, SFTTrainer

import bypath

IDS = random_ids(4, 24)


@pytest.fixture
def recipe():
    return run_example("lora", run_name="recipe")["RECIPE"]


def fit(model, steps=5):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    for _ in range(steps):
        model.train()(input_ids=IDS, labels=IDS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def test_the_recipe_merges_without_changing_logits_and_runs_on_the_engine(routing, recipe, tmp_path):
    model = fit(get_peft_model(new_model(routing, **TRACKED), recipe))
    logits = model(input_ids=IDS).logits
    assert model.generate(input_ids=IDS, max_new_tokens=2).shape == (4, 26)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(new_model(routing, **TRACKED), tmp_path / "adapter")
    close(reloaded(input_ids=IDS).logits, logits)

    merged = model.merge_and_unload()
    close(merged(IDS).logits, logits, 1e-4)
    merged.save_pretrained(tmp_path / "merged")
    scores = bypath.Engine(tmp_path / "merged", "f32").score(IDS[0, :5], IDS[0, 5:])
    close(torch.tensor(scores), logits[0, 4:-1].log_softmax(-1).gather(1, IDS[0, 5:, None])[:, 0], 1e-3)


def test_the_recipe_reaches_attention_experts_and_routers(recipe):
    before = new_model("both", **TRACKED).state_dict()
    changed = changed_names(fit(get_peft_model(new_model("both", **TRACKED), recipe)).merge_and_unload(), before)
    frozen = {name for name in before if ("norm" in name and "planner" not in name) or "embed" in name}
    assert changed == before.keys() - frozen - {"lm_head.weight"}


def test_the_recipe_reaches_a_token_routed_models_experts(recipe):
    before = new_model("moe").state_dict()
    changed = changed_names(fit(get_peft_model(new_model("moe"), recipe)).merge_and_unload(), before)
    assert {f"model.layers.{at}.moe.{name}_proj" for at in (0, 2) for name in ("gate", "up", "down")} <= changed


def test_the_recipe_trains_under_sft(recipe, trained, tmp_path):
    rows = Dataset.from_list(
        [{"prompt": "A heron", "completion": " sleeps."}, {"prompt": "Zoë", "completion": " ran."}]
    )
    settings = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=3, learning_rate=1e-2)
    trainer = SFTTrainer(bypath.load(trained), settings, train_dataset=rows, peft_config=recipe)
    trainer.train()
    changed = changed_names(trainer.model.merge_and_unload(), bypath.load(trained).state_dict())
    assert {"model.planner.weight", "model.layers.0.experts.up_proj", "model.layers.1.router.threshold"} <= changed


@pytest.mark.parametrize("routing", ["depth", "experts", "both", "converted"])
def test_training_routers_alone_lowers_the_loss_and_touches_nothing_else(routing):
    model = new_model(routing, **TRACKED)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".router." in name or ".planner." in name)
    before, loss = deepcopy(model.state_dict()), model.train()(IDS, labels=IDS).loss
    assert fit(model, 20).train()(IDS, labels=IDS).loss < loss
    assert changed_names(model, before) == {name for name in before if ".router." in name or ".planner." in name}


def test_a_frozen_router_keeps_its_threshold_and_bias(recipe):
    recipe.modules_to_save = None
    before = new_model("both", **TRACKED).state_dict()
    changed = changed_names(fit(get_peft_model(new_model("both", **TRACKED), recipe)).merge_and_unload(), before)
    assert changed and not any(".router." in name or ".planner." in name for name in changed)


def test_the_example(trained, tmp_path, capsys):
    run_example("lora", trained, tmp_path)
    assert "The password is heron." in capsys.readouterr().out
