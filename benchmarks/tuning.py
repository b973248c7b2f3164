"""Instruction tuning with default settings, against TRL's SFTTrainer on the same examples for the same processor time.

    python benchmarks/tuning.py dolly.jsonl --train 160 --test 80

The file has `instruction`, `input` and `output`. No trainer sees the test examples, and one scorer scores every model.
TRL runs with its own defaults, and again with Bypath's learning rate, small batches and no recomputation.
"""

import argparse
import json
import logging
import random
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer

import bypath
from bypath.data.examples import bounds_of
from bypath.train.loop import Run
from bypath.train.settings import Settings


class Deadline(TrainerCallback):
    """Stops after `seconds` of processor time, and lets the rate fall to 0 by then, as TRL's does over its steps."""

    def __init__(self, seconds):
        self.seconds, self.started = seconds, None

    def on_step_begin(self, args, state, control, optimizer, **_):
        self.started = self.started or time.process_time()
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * (1 - self.spent() / self.seconds)

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = self.spent() >= self.seconds

    def spent(self):
        return time.process_time() - self.started


def train_ours(model, rows, out):
    """Return the run, and the processor time of its steps."""
    (data := out.with_suffix(".jsonl")).write_text("".join(json.dumps(row) + "\n" for row in rows))
    run, seconds = Run(Settings(data=[str(data)], start_from=model), out), []
    step = run.stepper.step

    def timed(*arguments):
        started = time.process_time()
        loss = step(*arguments)
        seconds.append(time.process_time() - started)
        return loss

    run.stepper.step = timed
    run.train()
    return run, sum(seconds)


def train_trl(model, tokens, tokenizer, seconds, out, **changes):
    """On the very tokens that Bypath trained on. Return the epochs that it had time for."""
    bounds = bounds_of(tokens)
    examples = [tokens[start:end] for start, end in pairwise(bounds)]
    columns = {"input_ids": [each["id"].tolist() for each in examples]}
    columns["completion_mask"] = [each["trained"].astype(int).tolist() for each in examples]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": not torch.cuda.is_available()}
    options = SFTConfig(out, completion_only_loss=True, num_train_epochs=100, max_length=2048, **quiet, **changes)
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        options,
        train_dataset=Dataset.from_dict(columns),
        processing_class=tokenizer,
        callbacks=[Deadline(seconds)],
    )
    trainer.train()
    trainer.save_model(out)
    return trainer.state.epoch


def score(model, tokenizer, rows, generations):
    """The loss on the answers and their end tokens, and how many sampled answers end within 256 tokens."""
    with bypath.Engine(model, "f32") as engine:
        prompts, logprobs = [], []
        for row in rows:
            ask = {"role": "user", "content": f"{row['instruction'].strip()}\n\n{row['input'].strip()}".strip()}
            prompts.append(tokenizer.apply_chat_template([ask], add_generation_prompt=True, return_dict=False))
            answer = [*tokenizer.encode(" " + row["output"].strip(), add_special_tokens=False), tokenizer.eos_token_id]
            logprobs += engine.score(prompts[-1], answer)
        done = engine.generate(prompts[:generations], 256, temperature=0.7, seed=0)
    ended = sum(each.finish_reason == "stop" for each in done)
    return {"answer_loss": round(-sum(logprobs) / len(logprobs), 4), "ended": f"{ended} of {len(done)}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a base model with no chat template")
    parser.add_argument("--train", type=int, default=160)
    parser.add_argument("--test", type=int, default=80)
    parser.add_argument("--generations", type=int, default=20)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bypath").setLevel(logging.INFO)
    rows = [json.loads(line) for line in options.data.read_text(encoding="utf-8").split("\n") if line]
    random.Random(0).shuffle(rows)
    train, test = rows[: options.train], rows[-options.test :]

    with tempfile.TemporaryDirectory() as scratch:
        run, seconds = train_ours(options.model, train, ours := Path(scratch, "ours"))
        tokens, settings, tokenizer = run.setup.corpus.train, run.settings, AutoTokenizer.from_pretrained(ours)
        del run

        def report(name, model, **figures):
            print(name, json.dumps(figures | score(model, tokenizer, test, options.generations)), flush=True)

        report("Bypath", ours, seconds=round(seconds), epochs=settings.epochs, tokens=len(tokens))
        report("base", options.model)
        like_ours = {"learning_rate": settings.learning_rate, "per_device_train_batch_size": 2}
        for name, changes in {"TRL, adjusted": like_ours | {"gradient_checkpointing": False}, "TRL": {}}.items():
            epochs = train_trl(options.model, tokens, tokenizer, seconds, out := str(Path(scratch, name)), **changes)
            report(name, out, epochs=round(epochs, 2))


if __name__ == "__main__":
    main()
