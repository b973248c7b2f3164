"""What a conversion cost and bought, measured on the engine beside the dense model at int8 and at int4."""

import statistics
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from bypath.checkpoint.snapshot import Snapshot
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sampler
from bypath.evaluate.speed import time_requests

ROUNDS, STEPS = 5, 32
MUCH_WORSE = 1.25  # times the perplexity


def receipt(dense: Snapshot, converted: Path, windows: list[list[int]]) -> dict[str, Any]:
    """A fifth of each window is its prompt: 128 tokens before an answer of 512."""
    prompt = len(windows[0]) // 5
    runtimes = {"before": Runtime(dense), "after": Runtime(converted), "int4": Runtime(dense, "int4")}
    figures = {name: {"resident_bytes": _memory(runtime, windows[0][:prompt])} for name, runtime in runtimes.items()}
    prompts, steps = [windows[turn % len(windows)][:prompt] for turn in range(ROUNDS)], min(STEPS, prompt)
    rounds = [[time_requests(runtime, [ids], steps) for runtime in runtimes.values()] for ids in prompts]
    for (name, runtime), speeds in zip(runtimes.items(), zip(*rounds)):
        losses = token_losses(runtime, windows, prompt)
        figures[name] |= {
            "loss": float(losses.mean()),
            "late_loss": float(losses[:, -prompt:].mean()),
            "decode_tokens_per_second": statistics.median(speed.decode for speed in speeds),
            "first_token_seconds": prompt / statistics.median(speed.prefill for speed in speeds),
            "step_bytes": statistics.median(speed.step_bytes for speed in speeds),
        }
    sizes = {"prompt_tokens": prompt, "answer_tokens": len(windows[0]) - prompt, "windows": len(windows)}
    return figures | sizes | {"verdicts": verdicts(figures)}


def token_losses(runtime: Runtime, windows: list[list[int]], prompt: int) -> np.ndarray:
    """[windows, tokens after the prompt]"""
    requests = [runtime.scoring(window[:prompt], window[prompt:]) for window in windows]
    runtime.finish(requests)
    return -np.array([request.logprobs for request in requests])


def verdicts(figures: dict[str, dict[str, float]]) -> list[str]:
    before, after, int4 = (figures[name] for name in ("before", "after", "int4"))
    speed, worse, said = "decode_tokens_per_second", np.exp(after["loss"] - before["loss"]), []
    if worse > MUCH_WORSE:
        said.append(f"The model got much worse: {worse:.2f} times the perplexity. Keep a larger share, or heal longer.")
    if after[speed] <= before[speed]:
        said.append("Decoding got no faster.")
    if int4["loss"] <= after["loss"] and int4[speed] >= after[speed]:
        said.append("int4 is the better deal: no slower, and it loses less. Run the dense model with --weights int4.")
    return said


def _memory(runtime: Runtime, prompt: list[int]) -> float:
    """What a new engine's first request makes resident."""
    process = psutil.Process()
    before = process.memory_info().rss
    runtime.finish([runtime.generation(prompt, STEPS, Sampler())])
    return max(0, process.memory_info().rss - before)
