"""Converted models beside their dense source at int8 and int4, GRIFFIN and fixed pruning: loss, and decode speed.

All are scored on the same windows: a prompt of 128 tokens, then 64 scored. The rows go to a JSON file for the plot.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import numpy as np
from common import THREADS, column, interleaved, median, print_row, ratio, text_windows
from ffn_rules import peer_losses, timing_twin

from bypath.checkpoint.source import find_folder
from bypath.engine.runtime import Runtime
from bypath.evaluate.receipt import token_losses
from bypath.evaluate.speed import time_requests

PROMPT, SCORED, SHARE = 128, 64, 0.5

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("converted", nargs="+", metavar="NAME=FOLDER")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--calibration", type=Path, required=True, help="the text that fixed pruning chooses on")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    folder = find_folder(arguments.model)
    windows = text_windows(folder, arguments.text, arguments.windows, PROMPT + SCORED)
    calibration = text_windows(folder, arguments.calibration, arguments.windows // 2, PROMPT)

    peers = {name: np.mean(each) for name, each in peer_losses(folder, calibration, windows, PROMPT, SHARE).items()}
    sources = {"int8": folder, "int4": folder} | dict(each.split("=") for each in arguments.converted)
    sources |= {rule: timing_twin(folder, rule, SHARE) for rule in ("GRIFFIN", "fixed")}
    runtimes = {name: Runtime(each, "int4" if name == "int4" else "int8", THREADS) for name, each in sources.items()}
    losses = {
        name: token_losses(each, windows.tolist(), PROMPT).mean()
        for name, each in runtimes.items()
        if name not in peers
    }
    # A rule's excess is over the dense model at its own precision.
    excess = {name: loss - losses["int8"] for name, loss in losses.items()}
    excess |= {rule: peers[rule] - peers["dense"] for rule in ("GRIFFIN", "fixed")}
    timers = {
        name: partial(time_requests, each, [windows[0, :PROMPT].tolist()], SCORED, 1.0)
        for name, each in runtimes.items()
    }
    runs = interleaved(timers, arguments.rounds)

    rows = {}
    print_row("", "Perplexity", "Excess loss", "Of GRIFFIN's", "Decode", "Speed-up", "Fewer bytes")
    for name, speeds in runs.items():
        rows[name] = {
            "loss": round(float(losses["int8"] + excess[name]), 4),
            "decode": round(median(speeds, "decode"), 1),
        }
        print_row(
            name,
            f"{np.exp(rows[name]['loss']):.1f}",
            f"{excess[name]:.3f}",
            f"{excess[name] / excess['GRIFFIN']:.2f}",
            rows[name]["decode"],
            ratio(column(speeds, "decode"), column(runs["int8"], "decode")),
            f"{median(runs['int8'], 'step_bytes') / median(speeds, 'step_bytes'):.2f}x",
        )
    known = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    arguments.out.write_text(json.dumps(known | {arguments.model.rpartition("/")[2]: rows}, indent=1) + "\n")
