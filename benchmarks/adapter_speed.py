"""What adapters of rank 16 on every matrix cost the engine: its speed beside the base's, and a hundred beside eight."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial

from harness import (
    MOE,
    SMALL,
    THREADS,
    Table,
    column,
    interleaved,
    new_parser,
    random_prompts,
    ratio,
    short_name,
    watch_memory,
    work_path,
)

from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.evaluate.speed import time_requests

RANK, IN_USE, REGISTERED = 16, 8, 100
PROMPT_TOKENS, STEPS = 128, 48


def adapters(model, count):
    """By name, folders with the same random weights. Each is read and held by itself, as if they differed."""
    first = work_path(f"{short_name(model)}.adapter")
    if not first.exists():
        import torch

        from bypath.train.base import StartingModel
        from bypath.train.settings import Settings

        base = StartingModel(Settings(start_from=model, lora=RANK))
        base.lora.add_to(empty := base.checkpoint.empty_model())
        first.mkdir()
        base.lora.write(
            {name: torch.randn(each.shape) / 100 for name, each in empty.state_dict().items() if ".lora_" in name},
            first,
        )
    folders = {str(number): first.with_name(f"{first.name}.{number}") for number in range(count)}
    return {name: folder if folder.exists() else shutil.copytree(first, folder) for name, folder in folders.items()}


def speed_rows(table, model, rounds):
    plain, adapted = Runtime(model, threads=THREADS), Runtime(model, threads=THREADS, adapters=adapters(model, IN_USE))
    for count in (1, IN_USE):
        prompts, names = random_prompts(count, PROMPT_TOKENS // min(count, 4), plain.spec.vocab), adapted.adapters.names
        # Sampled, since greedy text would loop, and then use fewer of a MoE's experts.
        runs = {"base": partial(time_requests, plain, prompts, STEPS, 1.0)}
        runs = interleaved(
            runs | {"adapted": partial(time_requests, adapted, prompts, STEPS, 1.0, experts=names)}, rounds
        )
        prefill, decode = ([column(runs[side], part) for side in ("adapted", "base")] for part in ("prefill", "decode"))
        table.add(short_name(model), count, f"{statistics.median(decode[1]):,.0f}", ratio(*decode), ratio(*prefill))


def serve_eight(model, folders):
    """In a process of its own. It prints when it is ready."""
    runtime = Runtime(model, threads=THREADS, adapters=json.loads(folders))
    print(time.time())
    prompts = random_prompts(IN_USE, 32, runtime.spec.vocab)
    runtime.finish([runtime.generations(each, SamplingParams(8, expert=str(at)))[0] for at, each in enumerate(prompts)])


def start_and_peak(model, count):
    command = [sys.executable, __file__, "serve", model, json.dumps(adapters(model, count), default=str)]
    started = time.time()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        peak = watch_memory(process)
        return float(process.stdout.read()) - started, peak / 1e6


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        sys.exit(serve_eight(*sys.argv[2:]))
    parser = new_parser(__doc__)
    parser.add_argument("--models", nargs="+", default=[SMALL, MOE, "HuggingFaceTB/SmolLM2-1.7B-Instruct"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    table = Table("adapter_speed", arguments, "Model", "Requests", "The base's tokens/s", "Decoding", "Prefill")
    for model in arguments.models:
        speed_rows(table, model, arguments.rounds)
    table.save()

    table = Table("adapter_count", arguments, "Of the first model", f"{IN_USE} adapters", f"{REGISTERED}", "Ratio")
    runs = interleaved(
        {count: partial(start_and_peak, arguments.models[0], count) for count in (IN_USE, REGISTERED)}, arguments.rounds
    )
    for name, few, many in zip(("Start-up, seconds", "Peak memory, MB"), zip(*runs[IN_USE]), zip(*runs[REGISTERED])):
        table.add(name, *(f"{statistics.median(each):.3g}" for each in (few, many)), ratio(many, few))
    table.save()
