"""Timing the engine, and the memory bandwidth that bounds its decoding."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from bypath.engine.request import Generation
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import Sample, Sampler
from bypath.engine.scheduler import MOST_RUNNING
from bypath.errors import UsageError, check_integer

BANDWIDTH_BYTES = 2**28  # far past any CPU's cache
BANDWIDTH_PASSES = 20


class Speed(NamedTuple):
    prefill: float  # tokens a second
    decode: float  # tokens a second, over all the requests
    step_bytes: float  # the weights, keys and values that a lone request reads for one token
    cache_bytes: int  # held at the end
    dense_cache_bytes: int  # the same with no block skipped
    expert_loads: float  # for each decoded token
    expert_bytes_read: float  # likewise


def time_requests(
    runtime: Runtime,
    prompts: Sequence[Sequence[int]],
    steps: int,
    temperature: float = 0.0,
    sample: Sample | None = None,
    experts: Sequence[str] = (),
) -> Speed:
    """Prefill every prompt, and then decode them together for `steps` steps. `sample` replaces the sampler.

    `experts` names one for each prompt.
    """
    check_integer("The number of requests", len(prompts), most=MOST_RUNNING)
    check_integer("The number of new tokens", steps)
    prompt_tokens = sum(map(len, prompts))
    # The first requests decode while the last are prefilled, and none may finish before the clock stops.
    head_start = (prompt_tokens - len(prompts[0])) // (runtime.backend.step_tokens - len(prompts)) + 1
    if (longest := max(map(len, prompts)) + head_start + steps + 2) > runtime.context:
        raise UsageError(f"This needs a context of {longest:,} tokens, not {runtime.context:,}. Ask for fewer tokens.")
    requests = [
        runtime.generation(prompt, head_start + steps + 2, sample or Sampler(temperature, seed=seed), expert=name)
        for seed, (prompt, name) in enumerate(zip_longest(prompts, experts))
    ]
    with runtime.submitted(requests):
        started = time.perf_counter()
        runtime.wait(requests[-1], lambda: requests[-1].predicted)
        prefilled = time.perf_counter()
        made, before = sum(request.predicted for request in requests), _lengths(runtime, requests)
        loads = _loads(runtime, requests)
        runtime.wait(requests[-1], lambda: requests[-1].predicted > steps)
        finished, after = time.perf_counter(), _lengths(runtime, requests)
        made = sum(request.predicted for request in requests) - made
        loads = _loads(runtime, requests) - loads

    weights, cost = runtime.backend.weight_bytes, runtime.backend.cache_cost
    layer_bytes = (after - before) * (
        weights.blocks + cost.token_bytes * np.minimum((before + after) / 2, cost.most_tokens)
    )  # [requests, layers]
    bypasses = (made - (after - before).sum(0)) @ weights.bypasses
    return Speed(
        prefill=prompt_tokens / (prefilled - started),
        decode=made / (finished - prefilled),
        step_bytes=float(layer_bytes.sum() + bypasses) / made + weights.head,
        cache_bytes=sum(map(cost.of, after)),
        dense_cache_bytes=sum(cost.most(len(request.tokens) - 1) for request in requests),
        expert_loads=float(loads[0] / made),
        expert_bytes_read=float(loads[1] / made),
    )


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best pass of NumPy's vectorised maximum over a large array."""
    parts, best = np.array_split(np.ones(BANDWIDTH_BYTES // 4, np.int32), threads), np.inf
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(BANDWIDTH_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            best = min(best, time.perf_counter() - started)
    return BANDWIDTH_BYTES / best


def _loads(runtime: Runtime, requests: list[Generation]) -> np.ndarray:
    usages = [runtime.backend.stats(request.state) for request in requests]
    return np.sum([(usage.expert_loads, usage.expert_bytes_read) for usage in usages], 0)


def _lengths(runtime: Runtime, requests: list[Generation]) -> np.ndarray:
    if any(request.state is None for request in requests):
        raise UsageError("These requests do not fit in memory together. Ask for fewer, or for shorter ones.")
    return np.array([runtime.backend.stats(request.state).ran for request in requests])
