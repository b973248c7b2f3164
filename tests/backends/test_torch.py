"""What only the torch backend promises. The meta device stands in for a GPU: it has no values to wait for."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, new_model, random_ids, saved_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import bypath
from bypath.backends.torch.backend import TorchBackend
from bypath.engine.backend import Chunk
from bypath.engine.config import EngineConfig
from bypath.engine.runtime import Runtime
from bypath.errors import UsageError
from bypath.model.devices import to_device


class Waits(TorchDispatchMode):
    """Counts the copies from the meta device to the host, and makes up their values."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.aten._to_copy.default and arguments[0].is_meta and str(options.get("device")) == "cpu":
            self.count += 1
            return torch.ones(arguments[0].shape, dtype=options.get("dtype", arguments[0].dtype))
        return function(*arguments, **options or {})


@pytest.mark.parametrize(
    ("routing", "routers"), [("dense", 0), ("experts", 0), ("both", 2), ("converted", 1), ("moe", 2)]
)
def test_a_decoding_step_waits_once_and_once_more_for_each_router(routing, routers, monkeypatch):
    monkeypatch.setattr("torch.autocast", lambda *arguments, **options: nullcontext())  # it knows no meta device
    backend = TorchBackend(new_model(routing), EngineConfig())
    states = [backend.allocate([1, 2, 3][:length], 9, 0) for length in (1, 3)]
    backend.step([Chunk(state, [1, 2, 3][: state.prompt_length], 1) for state in states])
    backend.model.to(backend_device := torch.device("meta"))
    backend.device = backend_device
    for pool in backend.pools:
        pool.device, pool.stored = backend_device, {layer: stored.to("meta") for layer, stored in pool.stored.items()}
    for state in states:
        if (plan := state.plan) is not None:
            on_host = ("experts",) if routing != "converted" else ()
            state.plan = plan._replace(**{k: v.to("meta") for k, v in plan._asdict().items() if k not in on_host})
    with Waits() as waits:
        backend.step([Chunk(state, [4], 1) for state in states])
    assert waits.count == 1 + routers


@pytest.mark.parametrize("routing", ["depth", "both", "moe"])
def test_only_the_chosen_blocks_and_experts_are_computed(routing):
    backend = Runtime(saved_model(routing), backend="torch").backend
    state = backend.allocate([1, 2], 40, 0)
    with FlopCounterMode(display=False) as counter:
        for token in random_ids(30).tolist():
            backend.step([Chunk(state, [token], 1)])
    spec, counts = backend.spec, counter.get_flop_counts()["Global"]
    weights = spec.weights_used(30, backend.stats(state).ran) + 30 * spec.hidden * spec.vocab
    assert counts[torch.ops.aten.mm] == 2 * weights


def test_pages_are_used_again():
    runtime = Runtime(saved_model("depth"), backend="torch")
    sizes = []
    for _ in range(4):
        runtime.finish([runtime.generation(prompt, 20, lambda logits: 1) for prompt in random_ids(3, 30).tolist()])
        sizes.append([stored.shape for pool in runtime.backend.pools for stored in pool.stored.values()])
    assert sizes[0] == sizes[-1]


def test_weights_default_to_the_models_own_type(tmp_path, routing):
    new_model(routing).bfloat16().save_pretrained(tmp_path)
    runtime = Runtime(tmp_path, backend="torch")
    requests = [runtime.generation(prompt, 4, lambda logits: 1) for prompt in ([1], [2, 3])]
    runtime.finish(requests)
    assert (runtime.backend.weights, requests[1].predicted) == ("bf16", 4)


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"expert_bytes": 10**9}])
def test_what_is_native_only_is_refused_by_name(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        bypath.Engine(saved_model("moe"), backend="torch", **options)


@pytest.mark.parametrize(("device", "waits"), [("cuda", False), ("mps", True), ("cpu", True), ("xpu", True)])
def test_a_copy_waits_wherever_it_could_outlive_its_source(device, waits):
    tensor = SimpleNamespace(to=lambda device, non_blocking: not non_blocking)
    assert to_device(tensor, torch.device(device)) == waits
    assert [path.name for path in (ROOT / "src").rglob("*.py") if "non_blocking=" in path.read_text()] == ["devices.py"]


@pytest.mark.parametrize("options", [{}, {"weights": "int8"}, {"weights": "int4", "expert_bytes": 10**9}])
def test_a_model_with_converted_ffns_takes_this_backend_in_float32(tmp_path, options):
    new_model("converted").bfloat16().save_pretrained(tmp_path)
    backend = Runtime(tmp_path, **options).backend
    assert isinstance(backend, TorchBackend) and backend.weights == "f32"
