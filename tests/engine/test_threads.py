"""The engine among other threads and processes."""

import gc
import inspect
import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
from support import random_ids, run_python, saved_model, shared_engine

import bypath
from bypath import machine


def tokens(engine, prompt):
    return engine.generate([prompt], 60, 1.0, 0)[0].token_ids


@pytest.mark.parametrize("engines", [1, 2])
def test_threads_may_share_an_engine_or_have_their_own(engines):
    prompts = random_ids(16, 140).tolist()
    pool = [bypath.Engine(saved_model("both"), threads=64) for _ in range(engines)]
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(tokens, pool * len(prompts), prompts, timeout=60))
    assert found == [tokens(shared_engine("both"), prompt) for prompt in prompts]


def test_an_engine_works_on_both_sides_of_a_fork():
    script = f"""
        import os, bypath
        engine = bypath.Engine({str(saved_model("both"))!r}, threads=2)
        run = lambda: engine.generate([[7] * 200], 50)[0].token_ids
        before = run()
        if not (child := os.fork()):
            os._exit(run() != before)
        print(run() == before, os.waitpid(child, 0)[1])
    """
    assert run_python(script) == "True 0"


def test_ctrl_c_stops_a_request_and_leaves_the_engine_whole(paused_collector):
    engine = shared_engine("both")
    expected = tokens(engine, [5])
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in (0.003, 0.011, 0.03):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                engine.generate([[1]] * 500, 390)
            assert tokens(engine, [5]) == expected
    finally:
        signal.signal(signal.SIGALRM, before)


def interrupted(work, moment):
    """Raise where Python looks for signals, on entering a function or leaving a builtin, for the `moment`-th time."""
    seen = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(seen) == moment:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_ctrl_c_at_any_moment_leaves_the_engine_to_other_threads(paused_collector, monkeypatch):
    monkeypatch.setattr("bypath.backends.cpu.start.usable_cores", lambda: 2)
    engine, found = bypath.Engine(saved_model("both")), SimpleQueue()

    def work():
        return engine.generate([[5, 6]], 2, ignore_eos=True)[0].token_ids

    expected, moment = work(), 0
    while interrupted(work, moment):
        threading.Thread(target=lambda: found.put(work()), daemon=True).start()
        assert found.get(timeout=30) == expected
        moment += 1
    assert moment > 100


def test_idle_workers_sleep_and_end_with_their_engine(monkeypatch):
    monkeypatch.setattr("bypath.backends.cpu.start.usable_cores", lambda: 2)
    others, engine = set(threading.enumerate()), bypath.Engine(saved_model("dense"))
    tokens(engine, [1])
    (worker,) = set(threading.enumerate()) - others
    for _ in range(200):
        worker.join(0.05)
        if asleep := sys._current_frames()[worker.ident].f_code.co_name == "_serve":
            break
    assert asleep
    del engine
    gc.collect()
    worker.join(10)
    assert not worker.is_alive()


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("250000 100000", 2), ("50000 100000", 1)])
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, quota, cores):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16), raising=False)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize("version", [1, 2])
def test_memory_follows_the_tightest_cgroup_above_the_process(tmp_path, monkeypatch, version):
    limit, usage, (cached, _) = machine.MEMORY_FILES[2 - version]
    folder = tmp_path / ("memory" if version == 1 else "") / "pod"
    (folder / "job").mkdir(parents=True)
    for name, text in {limit: "9000", usage: "5000", "memory.stat": f"{cached} 300", f"job/{limit}": "max"}.items():
        (folder / name).write_text(text)
    (tmp_path / "own").write_text("4:memory:/pod/job" if version == 1 else "0::/pod/job")
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.free_memory() == 4300


def test_a_cgroups_soft_limit_on_memory_counts_too(tmp_path, monkeypatch):
    files = {"memory.max": "max", "memory.high": "9000", "memory.current": "2000", "memory.stat": "inactive_file 500"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    assert machine.free_memory() == 7500
