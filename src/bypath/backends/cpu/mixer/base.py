"""What a kind of mixer must say to this backend: a projection in, its own jobs and struct, and a projection out."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy as np

from bypath.backends.cpu.kernels.recurrent import RECENT_STATES, state_index
from bypath.backends.cpu.native import Structs
from bypath.backends.cpu.placement import Placer, Projection
from bypath.backends.cpu.writer import Writer
from bypath.spec import SNAPSHOT_TOKENS, RecurrentSpec

Copies = Iterable[Callable[[], None]]


class MixerState:
    """What one sequence keeps in one layer. Here, tokens are those that ran the layer."""

    def __init__(self, mixer: Any, memory: np.ndarray, capacity: int) -> None:
        self.mixer, self.memory, self.capacity = mixer, memory, capacity

    def reachable(self, tokens: int, ran: int) -> int:
        """The most tokens, up to `tokens`, that it can go back to now that `ran` have run. A KV cache can be cut."""
        return tokens

    def truncate(self, tokens: int, ran: int) -> None:
        """Go back to a reachable number of tokens."""

    def copy(self, source: Self, tokens: int) -> Copies:
        """Start from a reachable state of `source`. Return the work that can wait, while `source` runs on."""
        raise NotImplementedError


class Mixer:
    """Built as `(placer, spec)`, when it takes its room in the layout."""

    # The first runs once for each step, on its first thread. It turns the active tokens' rows of `Step.projected` into
    # their operand rows, and shares out the other jobs to do so.
    jobs: tuple[Callable[..., None], ...]
    state: type[MixerState]
    into: Projection
    out: Projection
    token_bytes: int  # that a sequence's state grows by, on average, with each token
    fixed_bytes = 0  # that it takes beside those
    open_pages = 2  # the most pages of its state that are only partly filled

    @property
    def decode_bytes(self) -> int:
        return sum(matrix.size for matrix in (*self.into.matrices, *self.out.matrices))

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        """`prefix` starts the names of its tensors, and `gain` is that of the norm before it."""
        raise NotImplementedError

    def struct(self, structs: Structs, step_tokens: int) -> np.ndarray:
        """Its own, which its jobs find at `Layer.mixer`."""
        raise NotImplementedError

    def state_room(self, capacity: int) -> int:
        """The bytes of address space for a sequence of up to this many tokens."""
        return self.token_bytes * capacity

    def scratch_size(self) -> tuple[int, int]:
        """The floats and the row indices that it needs in each thread's `Scratch`."""
        return 0, 0

    def fields(self, structs: Structs, step_tokens: int) -> dict[str, Any]:
        """Its part of structs.Layer."""
        own = self.struct(structs, step_tokens)
        return {"mixer_in": self.into, "mix": self.jobs[0], "mixer": own, "mixer_out": self.out}


class RecurrentState(MixerState):
    """The latest few states, for rejected drafts, and a snapshot at intervals, for the prefix cache."""

    _oldest = 0  # of the recent states that were written here and are still whole

    def reachable(self, tokens: int, ran: int) -> int:
        is_recent = tokens >= max(self._oldest, ran - RECENT_STATES + 1)
        return tokens if is_recent else tokens - tokens % SNAPSHOT_TOKENS

    def truncate(self, tokens: int, ran: int) -> None:
        self._oldest = min(tokens, max(self._oldest, ran - RECENT_STATES + 1))

    def copy(self, source: Self, tokens: int) -> Copies:
        ours, theirs = (each.memory.reshape(-1, self.mixer.state_bytes) for each in (self, source))
        ours[state_index(tokens)], self._oldest = theirs[state_index(tokens)], tokens
        snapshots = slice(RECENT_STATES, RECENT_STATES + tokens // SNAPSHOT_TOKENS + 1)
        return [partial(np.copyto, ours[snapshots], theirs[snapshots])]


class RecurrentMixer(Mixer):
    state = RecurrentState

    def __init__(self, placer: Placer, spec: RecurrentSpec, inputs: int, state_size: int) -> None:
        """`inputs` and `state_size` are the spec's, with whatever padding the kernel needs."""
        self.spec, self.state_bytes = spec, 4 * state_size
        self.into = placer.projection({"mixer.in_proj": inputs}, placer.spec.hidden, spec.bias)
        self.out = placer.projection({"mixer.out_proj": placer.width}, spec.outputs, spec.bias)
        self.token_bytes, self.fixed_bytes = self.state_bytes // SNAPSHOT_TOKENS, (RECENT_STATES + 1) * self.state_bytes

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        writer.put_matrix(self.into.matrices[0], gain, self.laid_out)
        writer.put_matrix(self.out.matrices[0])
        if self.spec.bias:
            writer.put_floats(self.into.bias, self.laid_out(writer.read(prefix + "in_proj.bias")))
            writer.put_floats(self.out.bias, writer.read(prefix + "out_proj.bias"))

    def state_room(self, capacity: int) -> int:
        return self.fixed_bytes + capacity // SNAPSHOT_TOKENS * self.state_bytes

    def laid_out(self, rows: np.ndarray) -> np.ndarray:
        """Those of `in_proj`, in the order and with the padding that the kernel reads."""
        return rows
