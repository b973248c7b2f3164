"""Several adapters on one engine: in a batch, in the prefix cache, in memory, and what is refused."""

import os
import shutil

import pytest
import torch
from adapter_files import IDS, engine_scores, model_scores, our_adapter, peft_adapter
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from stock_models import save_stock
from support import FIXTURES, close, documents, edit_json, new_model, random_ids, saved_model, shared_model

import bypath
from bypath.checkpoint.adapters.planner import read_features
from bypath.checkpoint.tokenizer import read_tokenizer
from bypath.engine.runtime import Runtime
from bypath.engine.sampling import SamplingParams
from bypath.engine.saved_prefixes import SavedPrefixes
from bypath.errors import UsageError
from bypath.files import read_json

NAMES = ["a", "b", "c"]
PROMPT = random_ids(70).tolist()


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """By routing: the folders by name, and the first one's model. Their ranks differ."""
    made = {}

    def of(routing):
        if routing not in made:
            folder = tmp_path_factory.mktemp(routing)
            models = [our_adapter(saved_model(routing), folder / name, at, 3 + 3 * at) for at, name in enumerate(NAMES)]
            made[routing] = {name: folder / name for name in NAMES}, models[0]
        return made[routing]

    return of


def started(runtime, prompt, name):
    return runtime.generations(prompt, SamplingParams(6, logprobs=2, expert=name))[0]


def finished(runtime, prompt, name):
    runtime.finish([request := started(runtime, prompt, name)])
    return request


def test_every_routing_scores_as_in_training(routing, adapters):
    folders, model = adapters(routing)
    with torch.no_grad():
        expected = model(IDS, plan_tokens=1).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    for backend in ("native", "torch"):
        close(engine_scores(folders["a"], backend=backend), expected, 3e-4)


@pytest.mark.parametrize(
    ("routing", "weights"), [("delta", "int8"), ("both", "f32"), ("windows", "int4"), ("whole", "int8")]
)
def test_a_request_has_the_same_bits_alone_and_in_any_batch(routing, weights, adapters):
    options = {"adapters": adapters(routing)[0]}
    alone, plain = Runtime(saved_model(routing), weights, 1, **options), Runtime(saved_model(routing), weights, 1)
    bounded = {"expert_bytes": alone.backend.runner.model.layout.expert_bytes or None}
    shared = Runtime(saved_model(routing), weights, 2, cached_prefixes=3, draft="auto", **options | bounded)

    @given(
        st.lists(st.tuples(documents(1, 40), st.sampled_from([None, *NAMES])), min_size=2, max_size=6),
        st.integers(7, 90),
    )
    def check(asked, step_tokens):
        shared.backend.step_tokens = step_tokens
        shared.finish(requests := [started(shared, PROMPT[:9] + prompt, name) for prompt, name in asked])
        for request, (_, name) in zip(requests, asked):
            assert request.logprobs == finished(alone if name else plain, request.prompt, name).logprobs

    check()


@pytest.mark.parametrize("routing", ["delta", "both"])
def test_the_torch_backend_runs_them_in_one_step(routing, adapters, monkeypatch):
    runtime, steps = Runtime(saved_model(routing), "f32", backend="torch", adapters=adapters(routing)[0]), []
    monkeypatch.setattr(
        runtime.backend, "step", lambda chunks, run=runtime.backend.step: steps.append(len(chunks)) or run(chunks)
    )
    runtime.finish(requests := [started(runtime, PROMPT[: 9 + 5 * at], name) for at, name in enumerate([*NAMES, None])])
    assert set(steps) == {4}
    for request in requests:
        alone = finished(runtime, request.prompt, request.expert.name)
        assert [each.logprob for each in request.logprobs] == pytest.approx(
            [each.logprob for each in alone.logprobs], abs=1e-4
        )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_prefix_is_shared_only_under_one_adapter(backend, adapters):
    runtime = Runtime(saved_model("dense"), cached_prefixes=8, backend=backend, adapters=adapters("dense")[0])
    cached = [finished(runtime, PROMPT, name).cached_tokens for name in ("a", "b", None, "A", None)]
    assert cached == [0, 0, 0, 69, 69]


def test_a_saved_prefix_is_of_no_use_to_an_adapter_that_was_replaced(adapters, tmp_path):
    named = {"a": shutil.copytree(adapters("dense")[0]["a"], tmp_path / "a")}

    def cached_tokens():
        saved = SavedPrefixes(
            runtime := Runtime(saved_model("dense"), cached_prefixes=8, adapters=named), tmp_path / "kept"
        )
        saved.load()
        found = finished(runtime, PROMPT, "a").cached_tokens
        saved.save()
        return found

    assert [cached_tokens(), cached_tokens()] == [0, 69]
    shutil.copytree(adapters("dense")[0]["b"], named["a"], dirs_exist_ok=True)
    assert cached_tokens() == 0


def test_idle_ones_stay_on_disk_and_requests_wait_for_a_slot(adapters, monkeypatch):
    roomy = Runtime(saved_model("moe"), adapters=adapters("moe")[0])
    assert not roomy.backend.adapters.loaded
    monkeypatch.setattr("bypath.backends.cpu.budget.ADAPTERS_SHARE", 0)
    runtime = Runtime(saved_model("moe"), adapters=adapters("moe")[0])
    runtime.finish(requests := [started(runtime, PROMPT, name) for name in [*NAMES, None, *NAMES]])
    assert len(runtime.backend.adapters.loaded) == 1
    assert all(each.logprobs == finished(roomy, PROMPT, each.expert.name).logprobs for each in requests)
    needs, least = runtime.backend.runner.model.layout.adapters, Runtime(saved_model("moe")).backend.budget
    assert needs.nbytes >= sum(each.size for each in next(iter(runtime.backend.adapters.loaded.values())).memory[1:])
    assert (
        runtime.backend.budget.least - runtime.backend.budget.fixed_bytes
        > least.least - least.fixed_bytes + needs.nbytes
    )


def test_a_running_engine_keeps_its_adapter_and_a_damaged_one_fails_alone(adapters, tmp_path):
    named = {name: shutil.copytree(folder, tmp_path / name) for name, folder in adapters("dense")[0].items()}
    weights = load_file(path := named["b"] / "adapter_model.safetensors")
    save_file({name: each * torch.nan for name, each in weights.items()}, path)
    runtime = Runtime(saved_model("dense"), adapters=named)
    shutil.rmtree(named["a"])
    with pytest.raises(UsageError, match="not finite"):
        runtime.finish(requests := [started(runtime, PROMPT, name) for name in "ab"])
    untouched = Runtime(saved_model("dense"), adapters=adapters("dense")[0])
    assert requests[0].logprobs == finished(untouched, PROMPT, "a").logprobs


def test_a_completion_names_its_adapter_and_counts_its_flops(adapters):
    engine = bypath.Engine(saved_model("dense"), adapters=adapters("dense")[0])
    plain, adapted = (engine.generate([PROMPT], 1, expert=name)[0].stats for name in (None, "a"))
    weights = sum(each.numel() for each in load_file(adapters("dense")[0]["a"] / "adapter_model.safetensors").values())
    assert (plain["adapter"], adapted["adapter"], adapted["flops"] - plain["flops"]) == (None, "a", 2 * 70 * weights)
    with pytest.raises(UsageError, match=r"no expert or adapter called 'd'. There are a, b, c"):
        engine.generate([PROMPT], expert="d")


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_models_own_expert_runs_in_place_of_the_plan(backend):
    engine, model = bypath.Engine(saved_model("whole"), "f32", backend=backend), shared_model("whole")
    for expert in (0, "1", 2):
        plan = model.make_plan(IDS[:, :9])._replace(experts=torch.tensor([[int(expert)]]))
        expected = model(IDS, plan=plan).logits[0, 8:-1].log_softmax(-1).gather(1, IDS[0, 9:, None])[:, 0]
        close(torch.tensor(engine.score(IDS[0, :9], IDS[0, 9:], expert=expert)), expected, 1e-4)
    with pytest.raises(UsageError, match="one of 0, 1, 2"):
        engine.generate([PROMPT], expert=3)
    with pytest.raises(UsageError, match="mixes 2 experts"):
        bypath.Engine(saved_model("experts"), expert=0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_stock(folder := tmp_path_factory.mktemp("llama"), "llama"), folder


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused_by_name(llama, tmp_path, settings, named):
    peft_adapter(llama[0], tmp_path, **settings)
    with pytest.raises(UsageError, match=named):
        engine_scores(llama[1], tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"of_the_future": 2}, "of_the_future"), ({"peft_type": "IA3"}, "peft_type"), ({"r": 4}, "has the shape")),
        *(({"r": "8"}, "rank"), ({"rank_pattern": {"(": 2}}, "patterns"), ({"target_parameters": 5}, "targets")),
    ],
)
def test_an_edited_config_gets_one_message(llama, tmp_path, changes, message):
    peft_adapter(llama[0], tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(UsageError, match=message):
        engine_scores(llama[1], tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "theirs", "ours"),
    [
        ("llama", {"intermediate_size": 60}, "has the shape", "has the shape"),
        ("llama", {"num_hidden_layers": 4}, "fewer layers", "is for a llama"),
        ("llama", {"num_hidden_layers": 2}, "no matrix within", "is for a llama"),
        ("qwen3", {}, None, "is a qwen3"),
    ],
)
def test_another_architecture_or_shape_is_refused(llama, tmp_path, kind, changes, theirs, ours):
    save_stock(tmp_path / "other", kind, **changes)
    peft_adapter(llama[0], tmp_path / "theirs")
    our_adapter(llama[1], tmp_path / "ours")
    for name, message in {"ours": ours, **({"theirs": theirs} if theirs else {})}.items():
        with pytest.raises(UsageError, match=message):
            engine_scores(tmp_path / "other", tmp_path / name)


def test_it_never_runs_on_a_changed_base_by_accident(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new_model("dense").save_pretrained("base")
    expected = model_scores(our_adapter("base", adapter := tmp_path / "a"))
    monkeypatch.chdir(adapter)
    os.utime(tmp_path / "base" / "model.safetensors")
    close(engine_scores("."), expected, 1e-4)
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    new_model("dense", seed=1).save_pretrained(tmp_path / "base")
    for use in (engine_scores, bypath.load, lambda adapter: engine_scores(tmp_path / "base", adapter)):
        with pytest.raises(UsageError, match="has changed since"):
            use(adapter)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UsageError, match=r"its base cannot be opened.*--adapter"):
        engine_scores(adapter)
    close(engine_scores(tmp_path / "copy", adapter), expected, 1e-4)


def test_a_base_on_the_hub_is_pinned_to_its_revision(tmp_path, monkeypatch):
    snapshots = {None: tmp_path / "models--owner--name" / "snapshots" / "first"}
    new_model("dense").save_pretrained(snapshots[None])
    monkeypatch.setattr("bypath.checkpoint.source.download", lambda repo, revision, patterns: snapshots[revision])
    expected = model_scores(our_adapter("owner/name", adapter := tmp_path / "a"))
    snapshots |= {"first": snapshots[None], None: snapshots[None].with_name("second")}
    new_model("dense", seed=1).save_pretrained(snapshots[None])
    close(engine_scores(adapter), expected, 1e-4)
    with pytest.raises(UsageError, match="has changed since"):
        engine_scores("owner/name", adapter)


def test_a_truncated_or_pickled_adapter_and_a_wrong_option(llama, tmp_path, command):
    peft_adapter(llama[0], tmp_path)
    flags = ["generate", llama[1], "--prompt=a"]
    assert "NAME=DIR" in command(*flags, f"--adapter={tmp_path}", status=2).err
    assert "no adapter's folder" in command(*flags, f"--adapter=a={llama[1]}", status=2).err
    assert "Choose one" in command(*flags, f"--adapter=a={tmp_path}", f"--adapter=b={tmp_path}", status=2).err
    os.truncate(weights := tmp_path / "adapter_model.safetensors", 5000)
    assert "truncated" in command(*flags, f"--adapter=a={tmp_path}", status=2).err
    weights.rename(tmp_path / "adapter_model.bin")
    assert "can run code" in command(*flags, f"--adapter=a={tmp_path}", status=2).err


def test_an_adapter_ends_its_turns_where_its_training_did_and_the_base_does_not(adapters, tmp_path):
    named = {"a": shutil.copytree(adapters("dense")[0]["a"], tmp_path / "a")}
    free = [finished(Runtime(saved_model("dense"), adapters=named), PROMPT, name).tokens[70:] for name in ("a", None)]
    (named["a"] / "generation_config.json").write_text(f'{{"eos_token_id": {[free[0][0], free[1][0]]}}}')
    runtime = Runtime(saved_model("dense"), adapters=named)
    assert [finished(runtime, PROMPT, name).tokens[70:] for name in ("a", None)] == [free[0][:1], free[1]]


def test_a_stored_folder_of_experts_plans_and_scores_as_it_did(monkeypatch):
    """Never make the fixture again."""
    monkeypatch.chdir(FIXTURES)
    engine = bypath.Engine("adapters_1/run", "f32")
    for name, expected in read_json(FIXTURES / "adapters_1" / "expected.json").items():
        assert engine.generate([expected["context"]], 1)[0].stats["adapter"] == name
        assert engine.score(expected["context"], " the river") == pytest.approx(expected["scores"], abs=1e-4)
        assert (
            read_features(read_tokenizer(FIXTURES / "format_1" / "run"), expected["context"]).tolist()
            == expected["features"]
        )
