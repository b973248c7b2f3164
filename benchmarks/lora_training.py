"""`train --lora` against PEFT under TRL's SFTTrainer: one epoch of the same examples, each in a process of its own.

Both adapt attention and every expert at one rank. Each has its own default batch. TRL's own default of float32 weights
would only double them, since its products are bfloat16 either way.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import MOE, THREADS, Table, new_parser, run_bypath, watch_memory

RANK = 8
PEERS = {
    "TRL, bfloat16 weights": {"model_init_kwargs": {"dtype": "bfloat16"}},
    "TRL, bfloat16 weights, no checkpointing": {
        "model_init_kwargs": {"dtype": "bfloat16"},
        "gradient_checkpointing": False,
    },
}


def trl(model, data, options, out):
    """It prints the seconds of its steps."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    torch.set_num_threads(THREADS)
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    settings = SFTConfig(
        out, use_cpu=True, num_train_epochs=1, learning_rate=5e-4, save_strategy="no", **json.loads(options)
    )
    banks, attention = ["experts.gate_up_proj", "experts.down_proj"], ["q_proj", "k_proj", "v_proj", "o_proj"]
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules=attention, target_parameters=banks
    )
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(rows), peft_config=lora)
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started
    trainer.save_model(out)
    print(f"\n{seconds}")


def write(path, problems):
    turns = (
        {
            "prompt": [{"role": "user", "content": each["question"]}],
            "completion": [{"role": "assistant", "content": each["answer"]}],
        }
        for each in problems
    )
    path.write_text("".join(json.dumps(each) + "\n" for each in turns), encoding="utf-8")
    return path


def measured(command):
    with (
        tempfile.TemporaryFile("w+") as printed,
        subprocess.Popen([sys.executable, *map(str, command)], stdout=printed) as process,
    ):
        peak = watch_memory(process)
        printed.seek(0)
        return json.loads(printed.read().splitlines()[-1]), peak


if __name__ == "__main__":
    if sys.argv[1:2] == ["trl"]:
        sys.exit(trl(*sys.argv[2:]))
    parser = new_parser(__doc__)
    parser.add_argument("gsm8k", type=Path, help="its train.jsonl")
    parser.add_argument("--model", default=MOE)
    parser.add_argument("--examples", type=int, default=8)
    parser.add_argument("--runs", type=Path, required=True, help="a new folder for the adapters")
    arguments = parser.parse_args()
    problems, runs, model = (
        [*map(json.loads, arguments.gsm8k.read_text().splitlines())],
        arguments.runs,
        arguments.model,
    )
    runs.mkdir()
    # Ours holds out the last of its examples, so it gets one more.
    ours, theirs = (
        write(runs / "ours.jsonl", problems[: arguments.examples + 1]),
        write(runs / "theirs.jsonl", problems[: arguments.examples]),
    )
    test = write(runs / "test.jsonl", problems[-16:])
    flags = [f"--from={model}", f"--data={ours}", f"--lora={RANK}", "--epochs=1", f"--threads={THREADS}", "--json"]
    flags += ["--set=held_out_share=0.001", "--set=validations=1"]
    figures, peak = measured(["-m", "bypath", "train", *flags, f"--out={runs / 'Bypath'}"])
    results = {"Bypath": (figures["seconds"], peak)}
    results |= {
        name: measured([__file__, "trl", model, theirs, json.dumps(own), runs / name]) for name, own in PEERS.items()
    }

    table = Table("lora_training", arguments, "Trainer", "Seconds", "Bypath's speed", "Peak, GB", "Held-out loss")
    for name in ("The base", *results):
        loss = run_bypath("eval", runs / name if name in results else model, f"--data={test}", "--weights=int8")["loss"]
        seconds, peak = results.get(name, (0, 0))
        cells = (
            [f"{seconds:.0f}", f"{seconds / results['Bypath'][0]:.2f}x", f"{peak / 1e9:.1f}"] if seconds else [""] * 3
        )
        table.add(name, *cells, f"{loss:.3f}")
    table.save()
