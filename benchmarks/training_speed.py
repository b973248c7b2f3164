"""Tokens a second in training: our recipes against a stock Qwen3 of the same shape under transformers' Trainer.

All have the same batch, precision and device, a GPU if there is one. The peer is compiled only on request.
"""

import argparse
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import THREADS, interleaved, print_row, ratio
from transformers import PrinterCallback, Qwen3Config, Qwen3ForCausalLM, Trainer, TrainerCallback, TrainingArguments

from bypath.train.loop import Run
from bypath.train.recipes import ROUTINGS, dense_shape
from bypath.train.settings import Settings

WARM_STEPS, STEPS = 2, 16


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.ends = []

    def on_step_end(self, *arguments, **keywords):
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self.ends.append(time.perf_counter())

    def steps_per_second(self):
        return STEPS / (self.ends[-1] - self.ends[-1 - STEPS])


def ours(run):
    watch = Stopwatch()
    for step in range(WARM_STEPS + STEPS):
        run.stepper.step(run.batch(step), 0.1)
        watch.on_step_end()
    return run.step_tokens * watch.steps_per_second()


def stock(run, size, compiled, folder):
    shape = {key: getattr(run.setup.config, key) for key in dense_shape(size) if key != "scale_residual_init"}
    model = Qwen3ForCausalLM(Qwen3Config(**shape, use_cache=False))
    batches = [run.setup.batches.at(step).inputs for step in range(WARM_STEPS + STEPS)]
    rows = [{"input_ids": row, "labels": row} for batch in batches for row in batch]
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=len(batches[0]),
        num_train_epochs=1,
        bf16=run.hardware.dtype == torch.bfloat16,
        use_cpu=run.hardware.device.type == "cpu",
        torch_compile=compiled,
        save_strategy="no",
        disable_tqdm=True,
    )

    def train():
        watch = Stopwatch()
        trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[watch])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return run.step_tokens * watch.steps_per_second()

    return train


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="tiny")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="default: bfloat16 if the device has it")
    parser.add_argument("--also", nargs="*", choices=[*ROUTINGS[1:], "compiled"], default=[], help="more contenders")
    arguments = parser.parse_args()
    torch.set_num_threads(THREADS)
    shared = {"size": arguments.size, "precision": arguments.precision, "steps": 1, "compile": True}
    routings = [name for name in arguments.also if name in ROUTINGS]
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: Run(Settings(routing=name, **shared), Path(folder, name)) for name in ("dense", *routings)}
        for run in runs.values():
            run.warm_up()
            run.clock.branched_at = 0
        contenders = {routing: partial(ours, run) for routing, run in runs.items()}
        peers = {"Trainer": False} | ({"Trainer, compiled": True} if "compiled" in arguments.also else {})
        for name, compiled in peers.items():
            contenders[name] = stock(runs["dense"], arguments.size, compiled, folder)
        rates = interleaved(contenders, arguments.rounds)

    print(runs["dense"].hardware)
    for name, peer in [("dense", peer) for peer in peers] + [(routing, "dense") for routing in routings]:
        medians = " / ".join(f"{statistics.median(rates[each]):,.0f}" for each in (name, peer))
        print_row(f"{name} / {peer}", medians, ratio(rates[name], rates[peer]))
