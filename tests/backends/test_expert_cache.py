"""The bounded expert cache: exact at any budget, frugal with reads, and safe when a read goes wrong."""

import ctypes
import errno
import fcntl
import itertools
import operator
import os
import shutil
import signal
import threading
from unittest.mock import Mock

import pytest
from support import new_model, open_packed, random_ids, run_python, saved_model, shared_engine

import bypath
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError

CALLBACKS = []  # which must outlive their engines
PROMPTS = [random_ids(length, seed=length).tolist() for length in (3, 40, 11)]


def expert_bytes(routing, weights="int8"):
    return open_packed(saved_model(routing), weights).layout.expert_bytes


def bounded(routing, slots, weights="int8", **options):
    return bypath.Engine(saved_model(routing), weights, expert_bytes=slots * expert_bytes(routing, weights), **options)


def reading_through(monkeypatch, read):
    """Engines that start from now on call `read(descriptor, buffer, offset)` for their experts."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    CALLBACKS.append(
        signature(lambda file, at, size, offset: read(file, (ctypes.c_char * size).from_address(at), offset))
    )
    monkeypatch.setattr("bypath.backends.cpu.expert_cache.PREAD", CALLBACKS[-1])


def read_into(descriptor, buffer, offset):
    return os.preadv(descriptor, [buffer], offset)


def results(engine):
    return [(done.token_ids, done.logprobs) for done in engine.generate(PROMPTS, 12, 1.0, 0, logprobs=0)]


@pytest.mark.parametrize("slots", [1, 3, 9])
@pytest.mark.parametrize("weights", ["f32", "int4"])
@pytest.mark.parametrize("routing", ["moe", "both"])
def test_any_budget_gives_the_same_bits_and_is_kept(routing, weights, slots):
    engine = bounded(routing, slots, weights)
    assert results(engine) == results(shared_engine(routing, weights))
    cache = engine._runtime.backend.runner.experts
    assert (cache.addresses != 0).sum() <= slots and cache.nbytes <= slots * expert_bytes(routing, weights)


def test_one_slot_serves_a_model_with_one_layer_of_experts(tmp_path):
    """The slot then often holds the very expert that the next token needs first."""
    new_model("moe", token_expert_layers=[1], num_token_experts=4, experts_per_token=2).save_pretrained(tmp_path)
    engines = (bypath.Engine(tmp_path, threads=1, expert_bytes=each) for each in (expert_bytes("moe"), None))
    assert operator.eq(*(engine.generate([[1]], 80, 1.0, 0)[0].token_ids for engine in engines))


def test_reads_that_bypass_the_page_cache_give_the_same_bits(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("bypath.backends.cpu.start.bypasses_page_cache", lambda *given: True)
        engine = bounded("moe", 3)
    assert results(engine) == results(shared_engine("moe"))


def test_the_receipt_counts_the_reads_and_a_long_prompt_reads_each_expert_once(monkeypatch):
    reads = []
    reading_through(monkeypatch, lambda *arguments: reads.append(count := read_into(*arguments)) or count)
    stats = bounded("moe", 2).generate([random_ids(390).tolist()], 1)[0].stats
    assert (stats["expert_loads"], stats["expert_bytes_read"]) == (len(reads), sum(reads))
    assert len(reads) == 10 + 4  # in the last layer, only the last token runs its experts


def test_a_plan_that_fits_is_read_once():
    engine = bounded("experts", 6, prefix_cache=False)
    assert [engine.generate([[1, 2]], 30)[0].stats["expert_loads"] for _ in range(2)] == [6, 0]


def test_too_small_a_budget_is_refused_with_the_least_that_would_do():
    with pytest.raises(UsageError, match=f"least that would do is {expert_bytes('moe'):,}"):
        bypath.Engine(saved_model("moe"), expert_bytes=expert_bytes("moe") - 1)


def test_a_model_larger_than_the_free_memory_runs_and_says_what_it_chose(monkeypatch):
    size = open_packed(saved_model("moe"), "int8").layout.size
    monkeypatch.setattr("bypath.backends.cpu.start.free_memory", lambda: size)
    monkeypatch.setattr("bypath.backends.cpu.start.log.warning", (said := []).append)
    engine = bypath.Engine(saved_model("moe"), stickiness=0.3)
    assert engine._runtime.backend.budget.least_expert_bytes == expert_bytes("moe") and "will be slow" in said[0]
    monkeypatch.undo()
    expected = shared_engine("moe", stickiness=0.3).generate([[1, 2]], 20)[0].token_ids
    assert engine.generate([[1, 2]], 20)[0].token_ids == expected


def test_experts_that_were_packed_in_memory_are_never_read(tmp_path, monkeypatch):
    expected = results(shared_engine("moe"))
    (tmp_path / "file").touch()
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path / "file" / "cache"))
    reading_through(monkeypatch, lambda *arguments: -1)
    assert results(bypath.Engine(saved_model("moe"), cache_bytes=10**7)) == expected


@pytest.mark.parametrize("result", [0, -1])
def test_a_bad_read_is_a_clear_error_and_the_engine_recovers(monkeypatch, result):
    expected, calls, is_failing = results(shared_engine("moe")), itertools.count(), True
    reading_through(monkeypatch, lambda *given: result if is_failing and next(calls) > 25 else read_into(*given))
    engine = bounded("moe", 3)
    with pytest.raises(OSError, match="Cannot read an expert"):
        results(engine)
    is_failing = False
    assert results(engine) == expected


def test_partial_reads_are_continued_and_a_refused_direct_read_is_made_plainly(monkeypatch):
    expected = results(shared_engine("moe"))

    def partial(descriptor, buffer, offset):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        return -1 if is_direct else read_into(descriptor, memoryview(buffer)[:1000], offset)

    reading_through(monkeypatch, partial)
    with monkeypatch.context() as patched:
        patched.setattr("bypath.backends.cpu.start.bypasses_page_cache", lambda *given: True)
        patched.setattr(os, "preadv", Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
        engine = bounded("moe", 3)
    assert results(engine) == expected


def test_a_read_that_outlives_ctrl_c_harms_no_later_request(monkeypatch, paused_collector):
    expected, calls, released = results(shared_engine("moe")), itertools.count(), threading.Event()

    def slow(*arguments):
        if next(calls) == 12:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.wait(30)
        return read_into(*arguments)

    reading_through(monkeypatch, slow)
    engine, before = bounded("moe", 3), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            results(engine)
    finally:
        signal.signal(signal.SIGINT, before)
    threading.Timer(0.05, released.set).start()
    assert results(engine) == expected


def test_the_next_layers_experts_are_read_before_it_asks_and_change_no_bit(tmp_path):
    """Small blocks leave the residual stream nearly as it was, so most guesses are right."""
    model = new_model("moe", token_expert_layers=[0, 1, 2], num_token_experts=24, embedding_scale=30.0)
    model.save_pretrained(tmp_path)
    engine = bypath.Engine(tmp_path, expert_bytes=16 * expert_bytes("moe"))
    assert results(engine) == results(bypath.Engine(tmp_path))
    tallies = engine._runtime.backend.runner.experts.struct[0]
    assert tallies["right_guesses"] > 0.7 * tallies["read_guesses"] > 10


def test_a_file_cut_short_under_a_running_engine_is_named_and_packed_again(tmp_path):
    folder = shutil.copytree(saved_model("moe"), tmp_path / "model")
    runtime = Runtime(folder, expert_bytes=expert_bytes("moe"))
    model = runtime.backend.runner.model
    os.truncate(model.files[0].path, model.layout.expert_offset(5))
    with pytest.raises(OSError, match="cut short"):
        runtime.finish([runtime.scoring([1, 2], [3])])
    assert results(bypath.Engine(folder)) == results(shared_engine("moe"))


def test_a_bounded_engine_works_after_a_fork_with_no_torch_and_no_linux_features():
    script = f"""
        import mmap, os, sys, bypath
        del os.O_DIRECT, os.sched_getaffinity, os.posix_fadvise, mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE
        engine = bypath.Engine({str(saved_model("moe"))!r}, expert_bytes={3 * expert_bytes("moe")})
        run = lambda: engine.generate([[7, 8]], 20)[0].token_ids
        before = run()
        if not (child := os.fork()):
            os._exit(run() != before)
        print(run() == before, os.waitpid(child, 0)[1], "torch" in sys.modules)
    """
    assert run_python(script) == "True 0 False"
