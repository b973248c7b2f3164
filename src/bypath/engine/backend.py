"""The boundary between the scheduler and a device."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from bypath.checkpoint.snapshot import Snapshot
from bypath.errors import UsageError, check_choice, check_integer
from bypath.spec import ModelSpec

# Each module has `open_backend(folder, options)`, and is imported only when it is chosen.
BACKENDS = {"native": "bypath.backends.cpu.backend", "torch": "bypath.backends.torch.backend"}
DEVICE_BACKENDS = {"cpu": "native"}  # torch serves every other device


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """The arguments of `Engine` that reach a backend. None leaves the choice to it."""

    device: str
    weights: str | None
    threads: int | None
    context: int | None
    cache_bytes: int | None
    expert_bytes: int | None
    share: float | None

    def __post_init__(self) -> None:
        for name in ("threads", "context", "cache_bytes", "expert_bytes"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value)

    def check_fits(self, spec: ModelSpec) -> None:
        if self.context and self.context > spec.context:
            raise UsageError(f"context {self.context:,} is past this model's limit of {spec.context:,} tokens.")
        if self.share is not None and not spec.routed_layers:
            raise UsageError("share sets the depth routers, and this model has none.")


class SequenceState(Protocol):
    """What a backend holds for one request: its KV cache and its plan."""

    computed: int  # the tokens that have run
    # What is left of copying its prefix, in small parts. A step does them first, unless the scheduler already has.
    copies: deque[Callable[[], None]]

    @property
    def boundary(self) -> int | None:
        """A position that no chunk may cross, since the plan is made there."""

    @property
    def kv_lengths(self) -> np.ndarray:
        """[layers] the KV cache slots in use. A token takes one in each layer that it runs."""


class Chunk(NamedTuple):
    state: Any  # the backend's own SequenceState
    ids: list[int]  # the sequence's next tokens
    predictions: int  # how many of the last ones get logits


@dataclass(frozen=True)
class Usage:
    """What one sequence has cost."""

    ran: list[int]  # for each layer, the tokens that ran it
    prompt_ran: list[int] = field(default_factory=list)  # those of them that ran the whole of a neuron pool
    experts: list[int] = field(default_factory=list)  # the plan, best first
    expert_loads: int = 0
    expert_bytes_read: int = 0


@dataclass(frozen=True)
class Routes:
    """Every choice that the routers made for one sequence. What a model does not choose is empty."""

    depth_scores: dict[int, list[float]]  # by layer, one for each token
    thresholds: dict[int, float]  # by layer
    expert_weights: list[float]  # of `Usage.experts`
    neurons: dict[int, list[int]]  # by layer
    token_experts: dict[int, np.ndarray]  # by layer, [tokens, top-k], best first
    loads: list[tuple[int, int, int]]  # the position, the layer and the expert of each read from disk


class WeightBytes(NamedTuple):
    total: int
    head: int
    blocks: list[int]  # for each layer, what a decoding token reads if it runs the block
    bypasses: list[int]  # and if it skips the block


class Backend(Protocol):
    spec: ModelSpec
    weights: str  # the name of their format
    threads: int
    weight_bytes: WeightBytes
    cache_bytes: int  # the budget for the KV cache, which the scheduler keeps to
    slot_bytes: int  # of one token's key and value in one layer
    step_tokens: int  # the most in one step
    step_predictions: int  # the most rows of logits in one step
    is_batch_invariant: bool  # a token's logits have the same bits in any step, so drafts cannot change them

    def allocate(self, prompt: list[int], longest: int, stickiness: float) -> SequenceState:
        """The state of a sequence that will run at most `longest` tokens."""

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Run each chunk. Return [predictions, vocab] float32 logits, in order, which the next step may overwrite.

        If it raises, the states of these chunks can only be freed.
        """

    def truncate(self, state: Any, tokens: int) -> None:
        """Forget all but the first `tokens`, which must include the prompt."""

    def copy_prefix(self, source: Any, target: Any, tokens: int) -> int:
        """Start the new `target` from `source`, with which it shares `tokens`. Return how many could be reused."""

    def free(self, state: Any) -> None: ...

    def stats(self, state: Any) -> Usage: ...

    def routes(self, state: Any) -> Routes: ...

    def close(self) -> None:
        """Give back threads and memory. No other call follows."""


def backend_for(device: str) -> str:
    return DEVICE_BACKENDS.get(device, "torch")


def open_backend(name: str | None, folder: Snapshot, options: BackendOptions) -> Backend:
    """With no `name`, the backend follows the device."""
    name = name or backend_for(options.device)
    check_choice("backend", name, BACKENDS)
    if name == "native" and sys.platform == "win32":
        raise UsageError('The native backend needs Linux or macOS. On Windows, run under WSL, or use backend="torch".')
    return import_module(BACKENDS[name]).open_backend(folder, options)
