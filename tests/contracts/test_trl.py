"""TRL's SFTTrainer, which calls the backbone and scores the tokens itself."""

import pytest
import torch
from datasets import Dataset
from support import TRACKED, changed_names, close, new_model, random_ids, run_example
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import bypath
import bypath.hf

LENGTHS = [(2, 9), (3, 4), (11, 6), (7, 13), (1, 8), (4, 4)]  # of prompt and answer; a plan reads up to 5
ROWS = [
    {"input_ids": random_ids(asked + told, seed=at).tolist(), "completion_mask": [0] * asked + [1] * told}
    for at, (asked, told) in enumerate(LENGTHS)
]
HEAVY = TRACKED | {"balance_loss_weight": 0, "depth_loss_weight": 1.0, "z_loss_weight": 0.5}
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "bf16": False}


@pytest.fixture
def sft(trained, tmp_path):
    def build(model, **arguments):
        settings = SFTConfig(tmp_path, use_cpu=True, completion_only_loss=True, **arguments)
        rows = Dataset.from_list(ROWS)
        return SFTTrainer(model, settings, None, rows, rows, AutoTokenizer.from_pretrained(trained))

    return build


def loss_by_hand(model):
    """Each row alone, through the model's own forward, with a plan that reads only the prompt."""
    items, total = sum(told for _, told in LENGTHS), 0
    for row, (asked, _) in zip(ROWS, LENGTHS):
        ids = torch.tensor([row["input_ids"]])
        labels = ids.index_fill(1, torch.arange(asked), -100)
        total = total + model(ids, labels=labels, plan_tokens=asked, num_items_in_batch=items).loss
    return total


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        {"packing": True, "max_length": 40},
        {"packing": True, "max_length": 40, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
    ],
    ids=["padded", "accumulated", "packed", "packed and accumulated"],
)
def test_a_step_is_the_models_own_with_router_losses_and_causal_plans(routing, layout, sft):
    model, expected = new_model(routing, **HEAVY), new_model(routing, **HEAVY).train()
    sft(model, **ONE_PLAIN_STEP, **layout).train()
    loss_by_hand(expected).backward()
    torch.optim.SGD(expected.parameters(), lr=1.0).step()
    close(model.state_dict(), expected.state_dict())


def test_evaluation_is_causal(routing, sft):
    model = new_model(routing)
    expected = loss_by_hand(model).item()
    assert sft(model, bf16=False).evaluate()["eval_loss"] == pytest.approx(expected, abs=1e-4)


def test_the_defaults_of_bfloat16_and_checkpointing_train(routing, sft):
    model = new_model(routing)
    before = loss_by_hand(model)
    sft(model, learning_rate=3e-3).train()
    assert loss_by_hand(model.eval()) < before


def test_scoring_every_token_warns_that_plans_are_starved(trained, tmp_path):
    settings = SFTConfig(tmp_path, use_cpu=True, **ONE_PLAIN_STEP)
    with pytest.warns(UserWarning, match="prompts and completions"):
        SFTTrainer(str(trained), settings, train_dataset=Dataset.from_dict({"text": ["A heron mends."]})).train()


def test_the_example(trained, tmp_path):
    run_example("sft", trained, tmp_path)
    assert "model.planner.weight" in changed_names(bypath.load(tmp_path), bypath.load(trained).state_dict())
