"""Run by test_distributed.py, alone and in two processes: three steps of each kind, saved for comparison."""

import sys
from dataclasses import replace
from pathlib import Path

import torch
from support import tiny_run

from bypath.train.optimizer import whole

data, out = sys.argv[1], Path(sys.argv[2])
results = {}
for parallel in ("ddp", "fsdp"):
    run = tiny_run(data, out / parallel, steps=6, parallel=parallel, micro_rows=1, checkpointing=parallel == "ddp")
    stepper, batch = run.stepper, run.setup.batches.at(0)
    idle = replace(batch, targets=batch.targets.index_fill(0, torch.tensor([2, 3]), -100))
    for name, case in (("full", batch), ("no targets on one rank", idle)):
        found = stepper.backward(case)
        grads = {key: whole(value.grad).clone() for key, value in stepper.model.named_parameters()}
        results[parallel, name] = {"found": tuple(found), **grads}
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
    again = tiny_run(data, out / parallel, resume=True, steps=6, parallel=parallel)
    results[parallel, "resumed"] = again.stepper.step(batch, 1.0), again.stepper.step(batch, 1.0)
if not run.hardware.rank:
    torch.save(results, out / "results.pt")
