"""What the benchmarks share: taking turns, ratios with their range, models and text to run, and the report."""

import argparse
import json
import platform
import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import bypath
from bypath.cache import cache_folder
from bypath.checkpoint.source import open_source
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.evaluate.speed import time_requests
from bypath.evaluate.stickiness import FullScoring

THREADS = 2
SMALL, MOE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
CHECKOUT = Path(bypath.__file__).parents[2]  # the code that is measured, which PYTHONPATH can change
CALIBRATED = "-calibrated"  # ends the name of a format that `bypath quantize` makes
WINDOW = 512  # tokens; the second half is scored, as in llama-perplexity
RANDOM_SHAPE = {
    **{"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 16, "tie_word_embeddings": False},
    **{"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64},
    **{"scale_residual_init": True, "embedding_scale": 50.0},  # so that routes follow the tokens and do not drift
}
# A process inherits its parent's peak memory on Linux, so a small process starts the one to be measured.
PEAK_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(status)
"""


def interleaved(contenders, rounds, warm_up=True):
    """Run each in turn, again and again, so that all meet the same noise. A round to warm up does not count."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(warm_up + rounds)][warm_up:]
    return {name: [result[name] for result in results] for name in contenders}


def ratio(ours, theirs):
    """The median of the rounds' ratios, and their range."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def medians(ours, theirs, digits=0):
    return " / ".join(f"{statistics.median(values):,.{digits:d}f}" for values in (ours, theirs))


def column(runs, name):
    return [getattr(run, name) for run in runs]


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def new_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"), help="the folder for the JSON")
    return parser


class Table:
    """Prints Markdown a row at a time. `save` writes the rows, and the figures behind them, as NAME.json."""

    def __init__(self, name, arguments, *headings):
        self.path, self.headings, self.rows = arguments.out / f"{name}.json", headings, []
        # Only the last part of a path is kept, since the rest describes this machine and not the run.
        self.settings = json.loads(json.dumps(vars(arguments), default=lambda path: path.name))
        self.commit = commit_of(CHECKOUT)
        print_row(*headings)
        print("|---" * len(headings) + "|")

    def add(self, *cells, **figures):
        print_row(*cells)
        self.rows.append({"cells": cells, **figures})

    def save(self):
        result = {"commit": self.commit, "cpu": cpu_name(), "settings": self.settings, "headings": self.headings}
        text = json.dumps(result | {"rows": self.rows}, default=float)
        rounded = json.loads(text, parse_float=lambda number: float(f"{float(number):.5g}"))
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(rounded, separators=(",", ":")) + "\n", encoding="utf-8")
        print(f"\nCommit {self.commit}, on {result['cpu']}.")


def commit_of(checkout):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True).strip()

    if not (checkout / ".git").exists():
        return "unknown"
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if git("status", "--porcelain", "src") else "")


def cpu_name():
    """With the family and model numbers, since a virtual machine may give no more of a name than "AMD EPYC"."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return platform.processor()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", path.read_text(), re.MULTILINE))
    if "model name" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def run_bypath(*arguments, environment=None):
    """Run a command. Return its JSON, with the `seconds` from launch to exit and its largest process's `peak_mb`."""
    command = [sys.executable, "-m", "bypath", *map(str, arguments), "--json"]
    launcher, started = [sys.executable, "-S", "-c", PEAK_LAUNCHER], time.perf_counter()
    done = subprocess.run(launcher + command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        raise SystemExit(f"bypath {arguments[0]} failed:\n{done.stderr}")
    printed, _, peak = done.stdout.rstrip().rpartition("\n")
    return json.loads(printed) | {"seconds": time.perf_counter() - started, "peak_mb": int(peak) / 1e6}


def watch_memory(process):
    """Wait for a process. Return the most bytes that it and its children held together, from a sample every 20 ms.

    Its own peak, which the system keeps, counts too.
    """
    watched, peak = psutil.Process(process.pid), 0
    while process.poll() is None:
        with suppress(psutil.Error, OSError, TypeError):  # it has just ended
            own = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            peak = max(peak, own, sum(each.memory_info().rss for each in (watched, *watched.children())))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"A process failed with status {process.returncode}.")
    return peak


def time_random(runtime, draw, prompt_tokens, steps):
    """On random tokens, since tokens decide the experts, and a model's own could loop."""
    prompt = [draw.randrange(runtime.spec.vocab) for _ in range(prompt_tokens)]
    return time_requests(runtime, [prompt], steps, sample=lambda _: draw.randrange(runtime.spec.vocab))


def work_path(name):
    """For what is slow to make and is kept between runs. Delete a file to have it made again."""
    folder = cache_folder("benchmarks")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def short_name(model):
    return Path(model).name


def open_runtime(model, weights, calibration):
    """`weights` is a format such as int4, or int4-calibrated for what `bypath quantize` makes from `calibration`."""
    if not weights.endswith(CALIBRATED):
        return Runtime(model, weights, THREADS)
    folder = work_path(f"{short_name(model)}.{calibration.stem}.{weights}")
    if not (folder / "config.json").exists():
        plain = weights.removesuffix(CALIBRATED)
        run_bypath("quantize", model, "--weights", plain, "--data", calibration, "--out", folder)
    return Runtime(folder, threads=THREADS)


def random_model(name, **fields):
    """A saved model of hidden size 768 and 16 layers. Its depth routers are set to run their capacity."""
    folder = work_path(name)
    if (folder / "config.json").exists():
        return folder
    import torch

    torch.manual_seed(0)
    model = bypath.BypathForCausalLM(bypath.BypathConfig(**RANDOM_SHAPE | fields)).eval()
    if routers := model.model.depth_routers():
        with torch.no_grad():
            ids = torch.tensor(random_prompts(4, 512, model.config.vocab_size))
            for layer, route in model.model(ids, depth_rule="top_k").routes.items():
                routers[layer].track(route.scores.flatten(), rate=1)
    model.bfloat16().save_pretrained(folder)
    return folder


def random_prompts(count, length, vocab):
    return np.random.default_rng(0).integers(vocab, size=(count, length)).tolist()


def text_windows(model, text, count, size):
    """`count` lists of `size` ids, spread evenly over the text."""
    ids = read_tokenizer(open_source(model)).encode(text).ids
    if len(ids) < count * size:
        raise SystemExit(f"The text has {len(ids):,} tokens, and {count * size:,} are needed. Give a longer one.")
    return [ids[number * (len(ids) // count) :][:size] for number in range(count)]


def logprobs(runtime, window):
    """[WINDOW / 2 - 1, vocab], for the tokens that llama-perplexity would score."""
    runtime.finish([request := FullScoring(window[: WINDOW // 2 + 1], window[WINDOW // 2 + 1 :])])
    return np.stack(request.distributions).astype(np.float32)


def mean_loss(found, window):
    """In nats, from what `logprobs` returned."""
    return -float(found[range(len(found)), window[-len(found) :]].mean())


def mean_kl(wanted, found):
    """In nats, between two arrays of [positions, vocab] logprobs."""
    return float((np.exp(wanted) * (wanted - found)).sum(1).mean())
