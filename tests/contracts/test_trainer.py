"""transformers' Trainer, with its default arguments unless a test is about one."""

from copy import deepcopy

import pytest
import torch
from datasets import Dataset
from support import TRACKED, VOCAB, changed_names, close, new_model, random_ids, run_example
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments

import bypath
import bypath.hf
from bypath.errors import UsageError

ROWS = Dataset.from_list([{"input_ids": random_ids(n, seed=n).tolist()} for n in (3, 9, 20, 14, 7, 31, 12, 6)])
# The step is then the gradient itself, which AdamW would normalise.
ONE_PLAIN_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


def collate(rows):
    ids = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def trainer(model, folder, **arguments):
    return Trainer(model, TrainingArguments(folder, use_cpu=True, **arguments), collate, ROWS, ROWS)


def trained_state(routing, folder, changes=(), **arguments):
    model = new_model(routing, **TRACKED | dict(changes))
    trainer(model, folder, **arguments).train()
    return model.state_dict()


def test_train_evaluate_and_predict(routing, tmp_path):
    run = trainer(new_model(routing), tmp_path, learning_rate=3e-3)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before
    assert run.predict(ROWS).predictions.shape == (8, 31, VOCAB)
    run.save_model()
    close(bypath.load(tmp_path).state_dict(), run.model.state_dict(), 0)


def test_a_resumed_run_ends_where_an_unbroken_one_does(routing, tmp_path):
    arguments = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    unbroken = trained_state(routing, tmp_path, **arguments)
    model = new_model(routing, seed=1, **TRACKED)
    trainer(model, tmp_path, **arguments).train(str(tmp_path / "checkpoint-2"))
    close(model.state_dict(), unbroken, 0)


def test_accumulation_changes_no_gradient_threshold_or_bias(routing, tmp_path):
    heavy = {"balance_loss_weight": 0, "depth_loss_weight": 1.0, "z_loss_weight": 0.5}
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    whole = trained_state(routing, tmp_path, heavy, **ONE_PLAIN_STEP)
    close(trained_state(routing, tmp_path, heavy, **ONE_PLAIN_STEP, **split), whole)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_replay_counts_nothing_twice(reentrant, tmp_path):
    replay = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    close(
        trained_state("both", tmp_path, **ONE_PLAIN_STEP, **replay), trained_state("both", tmp_path, **ONE_PLAIN_STEP)
    )


def test_router_state_advances_once_a_step_and_never_in_evaluation(tmp_path):
    model = new_model("both", **TRACKED)
    run = trainer(model, tmp_path, max_steps=1, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    routes = deepcopy(model).train()(**collate(ROWS)).routes
    run.train()
    assert model.model.planner.balance_bias.abs().max() == TRACKED["balance_bias_rate"]
    scores = routes[0].scores[collate(ROWS)["attention_mask"].bool()]
    assert (scores > model.model.layers[0].router.threshold + 1e-5).sum() == int(0.3 * len(scores))
    before = deepcopy(model.state_dict())
    run.evaluate()
    assert not changed_names(model, before)


@pytest.mark.parametrize(("weight", "router"), [("depth", "layers.0.router"), ("balance", "planner"), ("z", "planner")])
def test_each_router_loss_reaches_its_router_unasked(weight, router, tmp_path):
    default = trained_state("both", tmp_path, **ONE_PLAIN_STEP)
    without = trained_state("both", tmp_path, {f"{weight}_loss_weight": 0}, **ONE_PLAIN_STEP)
    assert (default[f"model.{router}.weight"] - without[f"model.{router}.weight"]).abs().max() > 1e-5


def test_label_smoothing_is_shifted_for_dense_and_refused_for_routed(tmp_path):
    smoothed = trainer(new_model("dense"), tmp_path, label_smoothing_factor=1e-6).evaluate()["eval_loss"]
    assert smoothed == pytest.approx(trainer(new_model("dense"), tmp_path).evaluate()["eval_loss"], abs=1e-3)
    with pytest.raises(UsageError, match="label_smoothing_factor"):
        trainer(new_model("both"), tmp_path, label_smoothing_factor=0.1).train()


def test_the_example(trained, text_file, tmp_path):
    run_example("trainer", trained, text_file, tmp_path)
    assert "model.layers.1.router.threshold" in changed_names(bypath.load(tmp_path), bypath.load(trained).state_dict())
    assert bypath.Engine(tmp_path).generate(["The"])[0].text
