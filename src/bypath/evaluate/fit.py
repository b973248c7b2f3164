"""Whether a model will run here, in what memory and disk, and about how fast. It reads headers, and no weights."""

import mmap
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from bypath.backends.cpu.adapters import needs_of
from bypath.backends.cpu.budget import MARGIN_BYTES, refusal
from bypath.backends.cpu.expert_cache import READERS
from bypath.backends.cpu.layout import Layout
from bypath.backends.cpu.packed import open_direct
from bypath.backends.cpu.sequence import cache_cost, record_bytes
from bypath.backends.cpu.start import Start, expected_layout, plan_start
from bypath.backends.cpu.workspace import step_costs
from bypath.cache import cache_folder
from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.source import Found, find_source
from bypath.engine.adapters import Adapters
from bypath.engine.config import EngineConfig
from bypath.engine.snapshots import SnapshotPlanner
from bypath.errors import UsageError
from bypath.evaluate.speed import read_bandwidth
from bypath.machine import free_memory, in_units

SHORT_CHAT_TOKENS = 1024
BANDWIDTH_SHARE = 0.7  # of the best pass of a plain read of memory, which decoding reaches
CACHED_READ_SHARE = 0.15  # of the same, for copying an expert from the page cache and laying it out
UNHIDDEN_SHARE = 0.5  # of the reading or the computing, whichever is the shorter
PROBE_BYTES, PROBE_READS = 2**20, 128
USUAL_DISK_RATE = 1e9  # if it cannot be measured


def estimate(source: str, config: EngineConfig) -> dict[str, Any]:
    found = find_source(source, config.revision)
    if not found.fetch:
        found.folder.check_is_model()
    config.check_fits(spec := folder_architecture(found.folder).config.spec())
    if spec.ffns("neuron_pool"):
        raise UsageError("A model with converted FFNs runs on the torch backend, for which there is no estimate.")
    layout, needs_packing = expected_layout(found.folder, config)
    # Checking an adapter reads its base's weights, which must then be here.
    if not found.fetch and (adapters := Adapters(found.folder, config.adapters or {}).all):
        layout.add_adapters(needs_of(adapters, layout))
    start = plan_start(found.folder, config, layout, needs_packing)
    budget, packed_bytes = start.budget, layout.size * needs_packing
    problems = [refusal(budget, config)] * (budget.limit < budget.least)
    if budget.is_short:
        problems.append(f"It needs at least {in_units(budget.least)} of memory, and {in_units(free_memory())} is free.")
    problems += _disk_problems(found.download_bytes, packed_bytes)
    short = min(SHORT_CHAT_TOKENS, budget.context)
    return {
        "fits": not problems,
        "problems": problems,
        "peak_bytes": _peak(layout, start, config.context or short),
        "full_context_peak_bytes": _peak(layout, start, budget.context),
        "limit_bytes": budget.limit,
        "least_bytes": budget.least,
        "context": budget.context,
        "download_bytes": found.download_bytes,
        "disk_bytes": found.download_bytes + packed_bytes,
        "resident_expert_share": budget.most_expert_bytes / layout.all_expert_bytes if layout.banks else None,
        "decode_tokens_per_second": 1 / _token_seconds(found, layout, start, short // 2),
    }


def _peak(layout: Layout, start: Start, tokens: int) -> int:
    budget, token_work = start.budget, step_costs(layout, start.threads)[0]
    state = cache_cost(layout).most(tokens) + record_bytes(layout) * tokens
    state += SnapshotPlanner(cache_cost(layout)).most_bytes(tokens, budget.cache_bytes)
    running = budget.fixed_bytes + budget.most_expert_bytes + state + token_work * min(tokens, budget.step_tokens)
    return max(start.peak_bytes, min(running, max(budget.limit, budget.least)) - MARGIN_BYTES)


def _disk_problems(download_bytes: int, packed_bytes: int) -> list[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    disks: dict[int, tuple[Path, int]] = {}
    for folder, size in ((Path(HF_HUB_CACHE), download_bytes), (cache_folder("weights"), packed_bytes)):
        folder = _existing(folder)
        disks[folder.stat().st_dev] = folder, size + disks.get(folder.stat().st_dev, (folder, 0))[1]
    return [
        f"It needs {in_units(size)} on the disk of {folder}, which has {in_units(free)} free."
        for folder, size in disks.values()
        if size > (free := shutil.disk_usage(folder).free)
    ]


def _token_seconds(found: Found, layout: Layout, start: Start, position: int) -> float:
    bandwidth = read_bandwidth(start.threads)
    weights = layout.head.size + sum(layer.decode_bytes for layer in layout.layers)
    computing = (weights + cache_cost(layout).most(position)) / (BANDWIDTH_SHARE * bandwidth)
    routed = layout.spec.ffns("token_moe")
    # Tokens favour some experts. With a share of them on disk, about its square of a token's are missing.
    missing = (1 - start.budget.most_expert_bytes / layout.all_expert_bytes) ** 2 if routed else 0
    if not (
        read := missing * sum(routed[bank.layer].top_k * bank.size for bank in layout.banks if bank.layer in routed)
    ):
        return computing
    reading = read / (_disk_rate(found) if start.reads_bypass_page_cache else CACHED_READ_SHARE * bandwidth)
    return max(computing, reading) + UNHIDDEN_SHARE * min(computing, reading)


def _disk_rate(found: Found) -> float:
    """Bytes a second, from the model's own file if it is here, and otherwise from one written in the cache folder."""
    with suppress(OSError):
        if found.folder.is_gguf and found.folder.shards:
            return _read_rate(max(found.folder.shards, key=lambda shard: shard.state.st_size).path)
        with tempfile.NamedTemporaryFile(dir=_existing(cache_folder("weights"))) as file:
            file.writelines([os.urandom(PROBE_BYTES)] * PROBE_READS)
            file.flush()
            os.fsync(file.fileno())
            return _read_rate(Path(file.name))
    return USUAL_DISK_RATE


def _read_rate(path: Path) -> float:
    with open(open_direct(str(path)), "rb", 0) as file, ThreadPoolExecutor(READERS) as pool:  # noqa: PTH123
        stride = max(1, path.stat().st_size // PROBE_BYTES // PROBE_READS) * PROBE_BYTES
        targets = [mmap.mmap(-1, PROBE_BYTES) for _ in range(READERS)]

        def read(reader: int) -> int:
            numbers = range(reader, PROBE_READS, READERS)
            return sum(os.preadv(file.fileno(), [targets[reader]], number * stride) for number in numbers)

        started = time.perf_counter()
        return sum(pool.map(read, range(READERS))) / (time.perf_counter() - started)


def _existing(folder: Path) -> Path:
    return next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
