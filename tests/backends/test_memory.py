"""The limit on the whole process's memory, and `fit`. Each engine has a process of its own, whose peak is its alone."""

import json
import re
from dataclasses import replace
from unittest.mock import Mock

import pytest
from gguf_files import quantised
from hypothesis import given
from hypothesis import strategies as st
from support import open_packed, random_ids, run_python, saved_model, watched_run

import bypath
from bypath.backends.cpu.budget import divide_memory
from bypath.backends.cpu.governor import Governor
from bypath.backends.cpu.sequence import record_bytes
from bypath.cli.options import size_in_bytes
from bypath.engine.backend import Chunk
from bypath.engine.config import EngineConfig
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError

# 113 MB of experts, and 17 kB of KV cache for each token.
LARGE = {"num_token_experts": 64, "num_hidden_layers": 16, "max_position_embeddings": 30_000}
RUN = """
    import json, re, bypath
    from bypath.errors import UsageError
    try:
        engine = bypath.Engine({path!r}, **{options})
    except UsageError as error:
        print(json.dumps(str(error)))
        raise SystemExit
    experts = engine._runtime.backend.runner.experts
    found = {{"context": engine._runtime.context, "held": [], "ids": []}}
    for prompt in {prompts}:
        (done,) = engine.generate([prompt], 8, 1.0, 0, logprobs=0)
        found["held"].append(experts.nbytes), found["ids"].append([done.token_ids, done.logprobs])
    found["peak"] = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    print(json.dumps(found))
"""
SHORT, LONG = "[(i * i) % 83 for i in range(500)]", "[(i * i + i // 83) % 83 for i in range(2500)]"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = quantised(tmp_path_factory.mktemp("large"), ["Q4_K"], **LARGE)
    bypath.Engine(path).generate([[1]], 1)  # so that no later process has to compile
    return path


def run(path, prompts="[]", **options):
    return json.loads(run_python(RUN.format(path=str(path), options=options, prompts=prompts)))


def least(path, **options):
    return int(re.search(r"--memory (\d+)MB", run(path, memory_bytes=10**6, **options))[1]) * 10**6


def test_the_limit_holds_the_experts_make_room_and_no_bit_changes(large):
    prompts = f"[{SHORT}, {LONG}, {LONG} + [1, 2]]"
    limit, whole = least(large, context=2600) + 20 * 10**6, run(large, prompts)
    bounded = run(large, prompts, memory_bytes=limit, context=2600)
    assert bounded["ids"] == whole["ids"]
    assert bounded["peak"] <= limit < whole["peak"]
    assert min(bounded["held"][1:]) < bounded["held"][0]


@pytest.mark.parametrize(("spare", "releases"), [(10**9, 0), (10**6, 1)])
def test_a_long_steps_working_memory_goes_once_the_kv_cache_needs_its_place(large, monkeypatch, spare, releases):
    backend = Runtime(large, context=2000, threads=1).backend
    governor, state = Governor(backend.budget, backend.runner), backend.allocate([1] * 1000, 1000, 0)
    governor.before_step([Chunk(state, [1] * 600, 0)])
    monkeypatch.setattr(backend.runner.workspace, "release", release := Mock())
    monkeypatch.setattr(governor, "_spare", lambda: spare)
    governor.before_step([Chunk(state, [1] * 300, 0)])
    assert release.call_count == releases


def test_a_next_turn_that_takes_over_a_kv_cache_makes_room_for_what_it_still_copies(monkeypatch):
    monkeypatch.setattr("bypath.engine.prefix_cache.HANDED_OVER_BYTES", 0)
    runtime = Runtime(saved_model("delta"), cached_prefixes=4, threads=1)
    backend, earlier = runtime.backend, watched_run(runtime, random_ids(80).tolist())[0].tokens
    backend._governor = Governor(backend.budget, backend.runner)
    monkeypatch.setattr(backend._governor, "_leave", leave := Mock())
    assert watched_run(runtime, [*earlier, 3, 4, 5])[0].cached_tokens == 85
    copied = backend.cache_cost.fixed_bytes + 85 * record_bytes(backend.runner.model.layout)
    assert leave.call_args_list[0].args[0] >= copied


def test_the_least_that_a_refusal_names_is_enough_and_the_context_shrinks_to_fit(large):
    found = run(large, f"[{SHORT}]", memory_bytes=(limit := least(large)))
    assert found["peak"] <= limit and 512 <= found["context"] < 30_000
    assert "context of 30,000 tokens" in run(large, memory_bytes=limit, context=30_000)


def test_fit_says_what_a_run_then_takes(large):
    flags = [str(large), "--json"]
    script = "from bypath.cli import main; main({})"
    figures = json.loads(run_python(script.format(["fit", *flags])))
    assert figures["fits"] and figures["disk_bytes"] == figures["download_bytes"] == 0
    assert figures["peak_bytes"] == pytest.approx(run(large, f"[{LONG}[:1000]]")["peak"], rel=0.15)
    assert figures["decode_tokens_per_second"] > 0
    figures = json.loads(run_python(script.format(["fit", *flags, "--memory=50MB"])))
    assert not figures["fits"] and "least that would do" in figures["problems"][0]


def test_a_start_prints_the_division_and_a_mistake_gets_one_message(command):
    model = saved_model("moe")
    assert re.search("Memory: at most .*\nContext: 400", command("bench", model, "--memory=64gb").err)
    assert "with its unit" in command("generate", model, "--prompt=a", "--memory=4", status=2).err
    assert "least that would do" in command("bench", model, "--memory=1MB", status=2).err
    assert "It fits" in command("fit", model).out
    with pytest.raises(UsageError, match="cannot keep to a limit"):
        bypath.Engine(model, backend="torch", memory_bytes=10**10)


def test_the_finer_controls_and_the_free_memory_only_bound_their_own_parts():
    layout = open_packed(saved_model("moe"), "int8").layout
    layout.spec, free = replace(layout.spec, context=10**6), 10**8

    def budget(**options):
        return divide_memory(layout, EngineConfig(**options), 2, 0, free, 0)

    assert budget(expert_bytes=10**12) == budget() and budget().context > 10_000
    assert budget(cache_bytes=10**12).cache_bytes < budget(memory_bytes=10**12).limit == free
    layout.resident_bytes = 2 * free  # which the system can page, since they are mapped
    assert budget().is_short and budget().context > 2000 and budget(context=256).limit >= budget(context=256).least
    assert budget(context=10**6).limit < budget(context=10**6).least


@pytest.mark.parametrize(("text", "size"), [("4GB", 4e9), ("1.5 gib", 1.5 * 2**30), ("800M", 8e8), (" .5Tb", 5e11)])
def test_sizes(text, size):
    assert size_in_bytes("--memory", text) == size


@given(
    limit=st.integers(1, 60 * 10**6),
    context=st.none() | st.integers(1, 400),
    expert_bytes=st.none() | st.integers(10**4, 10**6),
)
def test_the_parts_never_add_up_to_more_than_the_limit(limit, context, expert_bytes):
    layout = open_packed(saved_model("moe"), "int8").layout
    config = EngineConfig(memory_bytes=24 * 10**6 + limit // 30, context=context, expert_bytes=expert_bytes)
    budget = divide_memory(layout, config, 2, 0, 10**9, 0)
    parts = budget.fixed_bytes + budget.work_bytes + budget.cache_bytes + budget.least_expert_bytes
    assert parts <= max(budget.limit, budget.least) and budget.context == (context or 400)
    assert layout.expert_bytes <= budget.least_expert_bytes <= budget.most_expert_bytes <= (expert_bytes or 10**9)
