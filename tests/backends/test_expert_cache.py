"""The bounded expert cache: exact at any budget, frugal with reads, and safe when a read goes wrong."""

import errno
import fcntl
import itertools
import operator
import os
import shutil
import signal
import threading

import pytest
from support import new_model, open_packed, random_ids, run_python, saved_model, shared_engine

import bypath
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError

PROMPTS = [random_ids(length, seed=length).tolist() for length in (3, 40, 11)]


def expert_bytes(routing, weights="int8"):
    return open_packed(saved_model(routing), weights).layout.expert_bytes


def bounded(routing, slots, weights="int8", **options):
    return bypath.Engine(saved_model(routing), weights, expert_bytes=slots * expert_bytes(routing, weights), **options)


def results(engine):
    return [(done.token_ids, done.logprobs) for done in engine.generate(PROMPTS, 12, 1.0, 0, logprobs=0)]


@pytest.mark.parametrize("slots", [1, 3, 9])
@pytest.mark.parametrize("weights", ["f32", "int4"])
@pytest.mark.parametrize("routing", ["moe", "both"])
def test_any_budget_gives_the_same_bits_and_is_kept(routing, weights, slots):
    engine = bounded(routing, slots, weights)
    assert results(engine) == results(shared_engine(routing, weights))
    cache = engine._runtime.backend.runner.experts
    assert (cache.addresses != 0).sum() <= slots and cache._memory.nbytes == slots * expert_bytes(routing, weights)


def test_one_slot_serves_a_model_with_one_layer_of_experts(tmp_path):
    """The slot then often holds the very expert that the next token needs first."""
    new_model("moe", token_expert_layers=[1], num_token_experts=4, experts_per_token=2).save_pretrained(tmp_path)
    engines = (bypath.Engine(tmp_path, threads=1, expert_bytes=each) for each in (expert_bytes("moe"), None))
    assert operator.eq(*(engine.generate([[1]], 80, 1.0, 0)[0].token_ids for engine in engines))


def test_reads_that_bypass_the_page_cache_give_the_same_bits():
    engine = bounded("moe", 3)
    engine._runtime.backend.runner.model.bypass_page_cache()
    assert results(engine) == results(shared_engine("moe"))


def test_the_receipt_counts_the_reads_and_a_long_prompt_reads_each_expert_once(monkeypatch):
    reads, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(count := read(*arguments)) or count)
    stats = bounded("moe", 2).generate([random_ids(390).tolist()], 1)[0].stats
    assert (stats["expert_loads"], stats["expert_bytes_read"]) == (len(reads), sum(reads))
    assert len(reads) == 20


def test_a_plan_that_fits_is_read_once():
    engine = bounded("experts", 6, prefix_cache=False)
    assert [engine.generate([[1, 2]], 30)[0].stats["expert_loads"] for _ in range(2)] == [6, 0]


def test_too_small_a_budget_is_refused_with_the_least_that_would_do():
    with pytest.raises(UsageError, match=f"least that would do is {expert_bytes('moe'):,}"):
        bypath.Engine(saved_model("moe"), expert_bytes=expert_bytes("moe") - 1)


def test_a_model_larger_than_the_free_memory_runs_and_says_what_it_chose(monkeypatch):
    size = open_packed(saved_model("moe"), "int8").layout.size
    monkeypatch.setattr("bypath.backends.cpu.backend.free_memory", lambda: size)
    monkeypatch.setattr("bypath.backends.cpu.budget.log.warning", (said := []).append)
    engine = bypath.Engine(saved_model("moe"), stickiness=0.3)
    assert 1 <= engine._runtime.backend.runner.experts.slots < 20 and "read from disk" in said[0]
    monkeypatch.undo()
    expected = shared_engine("moe", stickiness=0.3).generate([[1, 2]], 20)[0].token_ids
    assert engine.generate([[1, 2]], 20)[0].token_ids == expected


def test_experts_that_were_packed_in_memory_are_never_read(tmp_path, monkeypatch):
    expected, size = results(shared_engine("moe")), open_packed(saved_model("moe"), "int8").layout.size
    (tmp_path / "file").touch()
    monkeypatch.setenv("BYPATH_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr("bypath.backends.cpu.backend.free_memory", lambda: 2 * size)
    assert results(bypath.Engine(saved_model("moe"), cache_bytes=10**7)) == expected


@pytest.mark.parametrize("fault", ["short", "failed"])
def test_a_bad_read_is_a_clear_error_and_the_engine_recovers(monkeypatch, fault):
    engine, read, calls = bounded("moe", 3), os.preadv, itertools.count()

    def faulty(descriptor, buffers, offset):
        if next(calls) != 25:
            return read(descriptor, buffers, offset)
        if fault == "failed":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return 0

    monkeypatch.setattr(os, "preadv", faulty)
    with pytest.raises(OSError, match="Start again"):
        results(engine)
    assert results(engine) == results(shared_engine("moe"))


def test_partial_reads_are_continued_and_a_refused_direct_read_is_made_plainly(monkeypatch):
    engine, read = bounded("moe", 3), os.preadv

    def awkward(descriptor, buffers, offset):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return read(descriptor, [buffers[0][:1000]], offset)

    engine._runtime.backend.runner.model.bypass_page_cache()
    monkeypatch.setattr(os, "preadv", awkward)
    assert results(engine) == results(shared_engine("moe"))


def test_a_read_that_outlives_ctrl_c_harms_no_later_request(monkeypatch, paused_collector):
    engine, read, calls = bounded("moe", 20), os.preadv, itertools.count()
    released, finished = threading.Event(), threading.Event()

    def slow(descriptor, buffers, offset):
        if next(calls) != 12:
            return read(descriptor, buffers, offset)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        released.wait(30)
        buffers[0][:] = bytes(len(buffers[0]))
        finished.set()
        return len(buffers[0])

    monkeypatch.setattr(os, "preadv", slow)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            results(engine)
    finally:
        signal.signal(signal.SIGINT, before)
    results(engine)
    released.set()
    assert finished.wait(30) and results(engine) == results(shared_engine("moe"))


def test_a_file_cut_short_under_a_running_engine_is_named_and_packed_again(tmp_path):
    folder = shutil.copytree(saved_model("moe"), tmp_path / "model")
    runtime = Runtime(folder, expert_bytes=expert_bytes("moe"))
    model = runtime.backend.runner.model
    os.truncate(model.path, model.layout.expert_offset(5))
    with pytest.raises(OSError, match="cut short"):
        runtime.finish([runtime.scoring([1, 2], [3])])
    assert results(bypath.Engine(folder)) == results(shared_engine("moe"))


def test_a_bounded_engine_works_after_a_fork_with_no_torch_and_no_linux_features():
    script = f"""
        import mmap, os, sys, bypath
        del os.O_DIRECT, os.sched_getaffinity, os.posix_fadvise, mmap.MADV_HUGEPAGE, mmap.MADV_NOHUGEPAGE
        engine = bypath.Engine({str(saved_model("moe"))!r}, expert_bytes={3 * expert_bytes("moe")})
        engine._runtime.backend.runner.model.bypass_page_cache()
        run = lambda: engine.generate([[7, 8]], 20)[0].token_ids
        before = run()
        if not (child := os.fork()):
            os._exit(run() != before)
        print(run() == before, os.waitpid(child, 0)[1], "torch" in sys.modules)
    """
    assert run_python(script) == "True 0 False"
