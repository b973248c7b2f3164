"""Run by test_distributed.py, alone and in two processes: three steps of each kind, saved for comparison."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from support import TRACKED, new_model, random_ids, tiny_run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import Trainer, TrainingArguments

from bypath.train.sharding import whole

SHORT = {"steps": 6, "whole_experts": False, "own_period": 2}  # so that the experts branch and move


def sharded_edges(hardware):
    """Steps in bfloat16 in which the ranks share no expert, and the second selects no token."""
    model = new_model("both").train()
    if hardware.world > 1:
        mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    ids, optimizer = random_ids(2, 12, seed=hardware.rank), torch.optim.SGD(model.parameters(), lr=0.1)
    plan = (
        new_model("both")
        .requires_grad_(False)
        .make_plan(ids)
        ._replace(experts=torch.tensor([[0, 1]] * 2) + 2 * hardware.rank)
    )
    for router in model.model.depth_routers().values():
        router.threshold.fill_(torch.inf if hardware.rank else 0)
    losses = []
    for given in (plan, plan, plan, None, None):
        found = model(ids, labels=ids, plan=given, depth_rule="threshold")
        found.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(found.cross_entropy.item())
    return losses, str(found.logits.dtype), {str(each.dtype) for each in (found.routes[0].scores, found.plan.logits)}


def under_trainer(folder, world):
    model = new_model("both", **TRACKED, balance_loss_weight=0, depth_loss_weight=1.0)
    rows = [
        {"input_ids": ids, "labels": ids.index_fill(0, torch.arange(at), -100)}
        for at, ids in enumerate(random_ids(8, 16))
    ]
    arguments = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 8 // world}
    arguments |= {"ddp_backend": "gloo", "ddp_find_unused_parameters": False} if world > 1 else {}
    settings = TrainingArguments(folder, use_cpu=True, gradient_checkpointing=True, save_strategy="no", **arguments)
    Trainer(model, settings, train_dataset=rows).train()
    return model.state_dict()


data, out = sys.argv[1], Path(sys.argv[2])
results = {}
for parallel in ("ddp", "fsdp"):
    whole_run = {"num_experts": 3, "parallel": parallel, "own_period": 1}  # the ranks hold two experts and one
    (run := tiny_run(data, out / f"whole-{parallel}", steps=8, **whole_run)).train()
    run.hardware.barrier()
    (run := tiny_run(data, out / f"whole-{parallel}", resume=True, steps=12, **whole_run)).train()
    results[parallel, "whole experts"] = {name: whole(each) for name, each in run.stepper.model.state_dict().items()}

    run = tiny_run(data, out / parallel, **SHORT, parallel=parallel, micro_rows=1, checkpointing=parallel == "ddp")
    stepper, batch = run.stepper, run.setup.batches.at(0)
    idle = replace(batch, targets=batch.targets.index_fill(0, torch.tensor([2, 3]), -100))
    for name, case in (("full", batch), ("no targets on one rank", idle)):
        loss, seen = stepper.backward(case)
        grads = {key: whole(value.grad).clone() for key, value in stepper.model.named_parameters()}
        results[parallel, name] = {"found": (loss, *seen), **grads}
        stepper.model.zero_grad()

    # The second half of the batch is all padding, so that its rank runs no token at all.
    rows = slice(2 * run.hardware.rank, 2 * run.hardware.rank + 4 // run.hardware.world)
    mask = (torch.arange(4) < 2)[:, None].expand_as(batch.inputs)[rows]
    targets = (idle.targets != -100).sum() / run.hardware.world
    inputs = {"attention_mask": mask, "shift_labels": idle.targets[rows], "num_items_in_batch": targets}
    stepper.caller(input_ids=batch.inputs[rows], **inputs, track=False).loss.backward()
    results[parallel, "all padding"] = {
        key: whole(value.grad).clone() for key, value in stepper.model.named_parameters()
    }
    stepper.model.zero_grad()

    results[parallel, "trained"] = run.train()["causal_loss"]
    run.hardware.barrier()
    again = tiny_run(data, out / parallel, resume=True, **SHORT, parallel=parallel)
    results[parallel, "resumed"] = again.stepper.step(batch, 1.0), again.stepper.step(batch, 1.0)

moe = tiny_run(data, out / "moe", routing="moe", steps=1).stepper
moe.step(batch, 1.0)
results["moe"] = [router.balance_bias for router in moe.model.model.token_routers().values()]
results["edges"] = sharded_edges(run.hardware)
results["trainer"] = under_trainer(out / "trainer", run.hardware.world)
if not run.hardware.rank:
    torch.save(results, out / "results.pt")
