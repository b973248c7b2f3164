"""`bypath bench`"""

import statistics
import time
from itertools import chain, cycle, islice
from typing import TYPE_CHECKING, Annotated

from typer import Option

from bypath.cli import options
from bypath.errors import UsageError, check_integer

if TYPE_CHECKING:
    from bypath.engine.runtime import Runtime


@options.with_engine_flags
def bench(
    model: options.Model,
    engine: options.EngineOptions,
    data: options.Data = None,
    columns: options.Columns = None,
    prompt_tokens: Annotated[int | None, Option(help="Default: 512, or half the context if that is less.")] = None,
    new_tokens: Annotated[int | None, Option(help="Default: 128, or a quarter of the context.")] = None,
    batch: Annotated[int, Option(help="Requests at once.")] = 1,
    repeats: Annotated[int, Option(help="Timed runs; the median is reported.")] = 3,
    as_json: options.AsJson = False,
) -> None:
    """Measure a model's speed and memory on this machine."""
    started = time.perf_counter()
    from bypath.engine.runtime import Runtime
    from bypath.engine.scheduler import MOST_RUNNING
    from bypath.evaluate.speed import read_bandwidth, time_requests
    from bypath.machine import resident_memory

    check_integer("--repeats", repeats)
    check_integer("--batch", batch, most=MOST_RUNNING)
    runtime = Runtime(model, **engine)
    start_seconds, backend = time.perf_counter() - started, runtime.backend
    length = min(512, runtime.context // 2) if prompt_tokens is None else prompt_tokens
    steps = min(128, runtime.context // 4) if new_tokens is None else new_tokens
    check_integer("--prompt-tokens", length, most=runtime.context)
    ids = _ids(runtime, data or [], columns or [], batch * length)
    prompts = [ids[start : start + length] for start in range(0, len(ids), length)]
    # The first run only brings the weights into memory.
    runs = [time_requests(runtime, prompts, steps) for _ in range(1 + repeats)][1:]
    resident = resident_memory()
    runtime.close()  # the test of the bandwidth needs memory of its own
    bandwidth = read_bandwidth(backend.threads)
    prefill, decode = ([getattr(run, name) for run in runs] for name in ("prefill", "decode"))
    figures = {
        "prefill_tokens_per_second": statistics.median(prefill),
        "decode_tokens_per_second": statistics.median(decode),
        "prefill_range": [min(prefill), max(prefill)],
        "decode_range": [min(decode), max(decode)],
        **{name: getattr(runs[0], name) for name in ("step_bytes", "cache_bytes", "dense_cache_bytes")},
        "expert_loads_per_token": runs[-1].expert_loads,
        "bandwidth": bandwidth,
        "packed_bytes": backend.weight_bytes.total,
        "resident_bytes": resident,
        "start_seconds": start_seconds,
        **{"prompt_tokens": length, "new_tokens": steps, "batch": batch, "threads": backend.threads},
    }
    lines = [
        f"{backend.weights}, {backend.threads} threads, {batch} x ({length} + {steps}) tokens, "
        f"ready in {start_seconds:.1f} s",
        f"Prefill  {statistics.median(prefill):,.0f} tokens/s ({min(prefill):,.0f} to {max(prefill):,.0f})",
        f"Decode   {statistics.median(decode):,.0f} tokens/s ({min(decode):,.0f} to {max(decode):,.0f})",
        f"Memory   {resident / 1e6:,.0f} MB resident; {backend.weight_bytes.total / 1e6:,.1f} MB of weights",
        f"KV cache {runs[0].cache_bytes / 1e6:,.2f} MB; {runs[0].dense_cache_bytes / 1e6:,.2f} MB with nothing skipped",
    ]
    if runs[-1].expert_loads:
        lines.append(f"Experts  {runs[-1].expert_loads:,.1f} read from disk for each decoded token")
    if batch == 1 and engine["device"] == "cpu":
        rate, ceiling = runs[0].step_bytes * statistics.median(decode), bandwidth
        lines.append(f"Reading  {rate / 1e9:.1f} GB/s, {rate / ceiling:.0%} of a plain read of memory")
    options.report(figures, as_json, lines)


def _ids(runtime: "Runtime", data: list[str], columns: list[str], count: int) -> list[int]:
    """Real text if the model has a tokenizer, since what a router skips depends on it."""
    import numpy as np

    from bypath.checkpoint.tokenizer import read_tokenizer
    from bypath.data.corpus import encode
    from bypath.data.sources import find_sources

    if not data and not (runtime.folder / "tokenizer.json").is_file():
        return np.random.default_rng(0).integers(runtime.spec.vocab, size=count).tolist()
    pieces = chain.from_iterable(source.pieces() for source in find_sources(data, columns, runtime.folder))
    ids = chain.from_iterable(ids for ids, _ in encode(pieces, read_tokenizer(runtime.folder)))
    if not (found := list(islice(cycle(ids), count))):
        raise UsageError("The data holds no text.")
    return found
