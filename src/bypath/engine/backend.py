"""The boundary between the scheduler and a device."""

import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from bypath.checkpoint.arch import folder_architecture
from bypath.checkpoint.snapshot import Snapshot
from bypath.checkpoint.source import Found
from bypath.engine.adapters import BASE, Adapters, Expert, with_lent_template
from bypath.engine.config import EngineConfig
from bypath.errors import UsageError, check_choice, require_extra
from bypath.spec import ModelSpec

# Each module has `open_backend(folder, config, adapters)`, and is imported only when it is chosen.
BACKENDS = {"native": "bypath.backends.cpu.backend", "torch": "bypath.backends.torch.backend"}
UNBOUNDED = 2**40


@dataclass(frozen=True, eq=False)
class CacheCost:
    """The bytes of one sequence's state: its KV cache, and what recurrent layers keep."""

    token_bytes: np.ndarray  # [layers] for each token that runs the layer
    most_tokens: np.ndarray  # [layers] that a layer holds at once: UNBOUNDED, or a window and its margin
    fixed_bytes: int = 0
    state_bytes: int = 0  # of the recurrent layers' part in a snapshot

    def of(self, ran: Sequence[int] | np.ndarray) -> int:
        return self.fixed_bytes + int(self.token_bytes @ np.minimum(ran, self.most_tokens))

    def most(self, tokens: int) -> int:
        return self.of(np.array(tokens))

    def of_snapshots(self, positions: Collection[int], length: int) -> int:
        """What they add to a sequence of this length. A window's snapshot is the keys and values before it."""
        if not positions:
            return 0
        slides, ends = self.most_tokens < UNBOUNDED, sorted({0, length, *positions})
        held = np.minimum(np.diff(ends)[:, None], self.most_tokens).sum(0) - np.minimum(length, self.most_tokens)
        return len(positions) * self.state_bytes + int(self.token_bytes @ (held * slides))

    @cached_property
    def per_token(self) -> int:
        """The most that one token can add."""
        return max(1, sum(self.token_bytes.tolist()))

    @cached_property
    def window_token_bytes(self) -> int:
        """The part of that which a window lets go again, some time after the token's step."""
        return int(self.token_bytes @ (self.most_tokens < UNBOUNDED))

    @cached_property
    def snapshot_bytes(self) -> int:
        """The most that one can take. It is 0 if every layer can go back to any token."""
        return self.state_bytes + int(self.token_bytes @ (self.most_tokens * (self.most_tokens < UNBOUNDED)))

    def tokens_within(self, nbytes: int, context: int) -> int:
        """The longest sequence that fits, up to `context`."""
        return bisect_right(range(1, context + 1), nbytes, key=self.most)


class SequenceState(Protocol):
    """What a backend holds for one request: its KV cache, its recurrent states and its plan."""

    computed: int  # the tokens that have run
    # What is left of copying its prefix, in small parts. A step does them first, unless the scheduler already has.
    copies: deque[Callable[[], None]]
    # The lengths to which its recurrent and windowed layers can go back. Those past `computed` are still to be taken.
    snapshots: frozenset[int]

    @property
    def nbytes(self) -> int:
        """What it holds now, and what its snapshots will."""

    def keep_snapshots(self, positions: Iterable[int]) -> None:
        """Drop all others. A position that has been passed without one is left out."""

    def reachable(self, tokens: int) -> int:
        """The most tokens, up to these, from which all its layers can go on."""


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
    context: int  # the most tokens in a request
    weight_bytes: WeightBytes
    cache_bytes: int  # the budget for all sequences' states, which the scheduler keeps to
    cache_cost: CacheCost
    step_tokens: int  # the most in the next step
    step_predictions: int  # the most rows of logits in one step
    adapter_slots: int  # how many adapters can run at once
    is_batch_invariant: bool  # a token's logits have the same bits in any step, so drafts cannot change them

    @property
    def state_key(self) -> str | None:
        """See StorableState."""

    def allocate(self, prompt: list[int], longest: int, stickiness: float, expert: Expert = BASE) -> SequenceState:
        """The state of a sequence that will run at most `longest` tokens."""

    def step(self, chunks: Sequence[Chunk]) -> np.ndarray:
        """Run each chunk. Return [predictions, vocab] float32 logits, in order, which the next step may overwrite.

        If it raises, the states of these chunks can only be freed.
        """

    def truncate(self, state: Any, tokens: int) -> None:
        """Forget all but the first `tokens`, which must include the prompt.

        It can always forget a draft. Beyond that, it may have to go further back, to what is `reachable`.
        """

    def copy_prefix(self, source: Any, target: Any, tokens: int, is_last_use: bool = False) -> int:
        """Start the new `target` from `source`, with which it shares `tokens`. Return how many could be reused.

        On its last use, a source that was of any use may give its memory away, and can then only be freed.
        """

    def free(self, state: Any) -> None: ...

    def stats(self, state: Any) -> Usage: ...

    def routes(self, state: Any) -> Routes: ...

    def close(self) -> None:
        """Give back threads and memory. No other call follows."""


class StorableState(SequenceState, Protocol):
    """A backend that has a `state_key` has these states. That key names all that their bytes depend on."""

    def description(self) -> dict[str, Any]:
        """As JSON, all but its arrays."""

    def restore(self, description: dict[str, Any]) -> None:
        """On a new state, whose `arrays` must then be filled."""

    def arrays(self) -> list[np.ndarray]:
        """Each is contiguous."""


def open_backend(found: Found, config: EngineConfig) -> tuple[Snapshot, Adapters, Backend]:
    """Unless the config names it, the backend follows the device and the model. It is asked before any download."""
    if not found.fetch:
        found.folder.check_is_model()
    config.check_fits(spec := folder_architecture(found.folder).config.spec())
    name, work = config.backend or ("native" if config.device == "cpu" else "torch"), "The torch backend"
    check_choice("backend", name, BACKENDS)
    if name == "native" and spec.ffns("neuron_pool"):
        # Only the torch model defines a converted FFN. It runs as floats, with no expert cache.
        config = replace(config, weights="f32", expert_bytes=None)
        name, work = "torch", "A model with converted FFNs"
    if name == "torch":
        require_extra("train", work)
        if config.memory_bytes:
            raise UsageError(f"{work} cannot keep to a limit on memory. Leave out memory_bytes (--memory).")
    elif sys.platform == "win32":
        raise UsageError('The native backend needs Linux or macOS. On Windows, run under WSL, or use backend="torch".')
    module = import_module(BACKENDS[name])
    if found.fetch and name == "native":
        module.check_before_download(found.folder, config)
    folder = found.whole()
    folder.check_is_model()
    adapters = Adapters(folder, named := config.adapters or {})
    return with_lent_template(folder, named), adapters, module.open_backend(folder, config, adapters.all)
