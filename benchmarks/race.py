"""Bypath's weight formats against ik_llama.cpp's types: size, KL from the f32 model, prefill and decoding."""

import hashlib
import random
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from harness import (
    MOE,
    SMALL,
    THREADS,
    WINDOW,
    Table,
    column,
    interleaved,
    logprobs,
    mean_kl,
    mean_loss,
    new_parser,
    open_runtime,
    ratio,
    short_name,
    text_windows,
    time_random,
    work_path,
)
from ik_peer import SETTINGS, IkPeer

from bypath.checkpoint.source import open_source
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime

FORMATS = ["int8r", "int8", "int6", "int5", "int4", "int4-calibrated"]
PEER_TYPES = ["Q8_0", "Q5_K_M", "Q4_K_M", "IQ4_KS", "Q4_0"]
NARROW_TYPES = ["Q8_0", "Q5_0", "IQ4_NL", "Q4_0"]  # K-quants need widths that 256 divides, and the 135M's is 576
BROKEN_LOSS = 6  # nats; any real model does far better


def exact_logprobs(model, windows):
    """Kept between runs, since Granite takes over 5 GB at f32."""
    path = work_path(f"{short_name(model)}.{hashlib.sha256(repr(windows).encode()).hexdigest()[:16]}.npy")
    if not path.exists():
        runtime = Runtime(model, "f32", THREADS)
        np.save(path, [logprobs(runtime, window) for window in windows])
    return np.load(path)


def measure_kl(model, runtimes, peers, text, count):
    """The peer cuts the text into windows, and Bypath scores the same ids."""
    spans, path = text_windows(model, text, count + 1, WINDOW), work_path("windows.txt")
    path.write_text("".join(read_tokenizer(open_source(model)).decode_batch(spans)), encoding="utf-8")
    kls = {}
    for name, peer in peers.items():
        windows, found = peer.score(path, count)
        if (loss := mean_loss(found[0], windows[0])) > BROKEN_LOSS:
            raise SystemExit(
                f"{name} has a loss of {loss:.1f}, so it computes {model} wrongly. See docs/benchmarks.md."
            )
        exact = exact_logprobs(model, windows)
        kls[name] = statistics.fmean(map(mean_kl, exact, found))
    for name, runtime in runtimes.items():
        kls[name] = statistics.fmean(map(mean_kl, exact, map(partial(logprobs, runtime), windows)))
    return kls


def time_bypath(runtime, prompt_tokens, steps):
    """As the peer is timed: the second of two runs counts."""
    return [time_random(runtime, random.Random(0), prompt_tokens, steps) for _ in range(2)][-1]


def measure_speed(runtimes, peers, arguments):
    """By name and then by measure, the rate in each round. The peer gets its best setting for each measure."""
    lengths = arguments.prompt_tokens, arguments.new_tokens
    contenders = {(name, None): partial(time_bypath, runtime, *lengths) for name, runtime in runtimes.items()}
    for name, peer in peers.items():
        contenders |= {(name, setting): partial(peer.time, *lengths, setting) for setting in SETTINGS}
    runs, speeds = interleaved(contenders, arguments.rounds, warm_up=False), {name: {} for name in runtimes | peers}
    for name, figures in speeds.items():
        for measure in ("prefill", "decode"):
            rates = {setting: column(rounds, measure) for (each, setting), rounds in runs.items() if each == name}
            figures[measure] = max(rates.values(), key=statistics.median)
            if name in peers:
                figures[f"{measure}_by_setting"] = rates
    return speeds


def race(table, model, arguments):
    calibration, types = arguments.calibration, arguments.types or (NARROW_TYPES if SMALL in model else PEER_TYPES)
    peers = {f"ik_llama.cpp {each}": IkPeer(arguments.programs, model, each, calibration) for each in types}
    runtimes = {f"Bypath {each}": open_runtime(model, each, calibration) for each in arguments.weights}
    kls = measure_kl(model, runtimes, peers, arguments.text.read_text("utf-8"), arguments.windows)
    for number, (name, speed) in enumerate((speeds := measure_speed(runtimes, peers, arguments)).items()):
        size = peers[name].path.stat().st_size if name in peers else runtimes[name].backend.weight_bytes.total
        rates = [f"{statistics.median(speed[measure]):,.0f}" for measure in ("prefill", "decode")]
        match = ["none" if name in peers else "", "", ""]
        if name in peers and (as_close := [each for each in runtimes if kls[each] <= kls[name]]):
            best = max(as_close, key=lambda each: statistics.median(speeds[each]["decode"]))
            match = [best.split()[1], *(ratio(speeds[best][each], speed[each]) for each in ("prefill", "decode"))]
        cells = "" if number else short_name(model), name, f"{size / 1e6:,.0f}", f"{kls[name]:.4f}", *rates, *match
        table.add(*cells, model=model, bytes=size, kl=kls[name], **speed)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("programs", type=Path, help="the folder with ik_llama.cpp's programs")
    parser.add_argument("--text", type=Path, required=True, help="to measure the KL on")
    parser.add_argument("--calibration", type=Path, required=True, help="text for both engines to calibrate on")
    parser.add_argument("--models", nargs="+", default=[MOE, SMALL])
    parser.add_argument("--weights", nargs="+", default=FORMATS, help="Bypath's formats")
    parser.add_argument("--types", nargs="+", help="the peer's types; the default depends on the model")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    headings = "Model", "Weights", "MB", "KL", "Prefill", "Decode", "Bypath's match", "Prefill ratio", "Decode ratio"
    table = Table("race", arguments, *headings)
    for model in arguments.models:
        race(table, model, arguments)
    table.save()
