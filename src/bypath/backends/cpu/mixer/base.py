"""What a kind of mixer must say to this backend: a projection in, its own jobs and struct, and a projection out."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from bypath.backends.cpu.kernels import recurrent
from bypath.backends.cpu.native import Structs, lazy_zeros
from bypath.backends.cpu.placement import Placer, Projection
from bypath.backends.cpu.sizes import LANES
from bypath.backends.cpu.writer import Arrange, Writer
from bypath.engine.backend import UNBOUNDED
from bypath.spec import RecurrentSpec

Copies = Iterable[Callable[[], None]]


class MixerState:
    """What one sequence keeps in one layer, on pages of its own. Here, tokens are those that ran the layer."""

    def __init__(self, mixer: Any, capacity: int) -> None:
        self.mixer, self.memory = mixer, lazy_zeros(mixer.state_room(capacity), np.uint8)
        self.gone = set[int]()  # the chunks of it that a window has let go

    def can_resume(self, tokens: int) -> bool:
        """Whether it still has what the token after so many reads. The sequence answers for recurrent states."""
        return True

    def keep(self, lengths: Collection[int], ran: int) -> None:
        """It may let go of whatever it does not need to go on from one of these lengths, now that `ran` have run."""

    def copy(self, source: Self, tokens: int) -> Copies:
        """Start from where `source` can resume. Return the work, which can wait while `source` runs on."""
        return ()

    def take_over(self, source: Self, tokens: int) -> Copies:
        """As `copy`, from a source that has room enough, and that nobody will use again."""
        return self.copy(source, tokens)

    def arrays(self, tokens: int) -> list[np.ndarray]:
        """All that it holds after so many."""
        return [self.memory]


class Mixer:
    """Built as `(placer, spec)`, when it takes its room in the layout."""

    # The first runs once for each step, on its first thread. It turns the active tokens' rows of `Step.projected` into
    # their operand rows, and shares out the other jobs to do so.
    jobs: tuple[Callable[..., None], ...]
    state: type[MixerState]
    into: Projection
    out: Projection
    token_bytes: int  # that a sequence's state grows by with each token
    most_tokens = UNBOUNDED  # that it holds at once
    fixed_bytes = 0  # that it takes beside those
    state_bytes = 0  # its part of a snapshot, which is the start of its state
    open_pages = 2  # the most pages of its state that are only partly filled

    @property
    def decode_bytes(self) -> int:
        return sum(matrix.size for matrix in (*self.into.matrices, *self.out.matrices))

    def arrange_inputs(self) -> list[Arrange]:
        """For each matrix of `into`, what moves and pads its rows, along the first axis. An adapter's go alike."""
        return [np.asarray] * len(self.into.matrices)

    def arrange_outputs(self, columns: np.ndarray) -> np.ndarray:
        """The same for the columns of `out`."""
        return columns

    def put_projections(self, writer: Writer, gain: np.ndarray) -> None:
        for matrix, arrange in zip(self.into.matrices, self.arrange_inputs()):
            writer.put_matrix(matrix, gain, arrange)
        writer.put_matrix(self.out.matrices[0], None, lambda rows: self.arrange_outputs(rows.T).T)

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


class ScanShape(NamedTuple):
    """The spec's sizes, with whatever padding the kernel needs. Each is whole vectors of floats."""

    rows: list[int]  # of each matrix that makes the inputs
    outputs: int
    parts: int
    part_size: int
    scratch: int = 0  # that `advance` needs


class RecurrentMixer(Mixer):
    """kernels/recurrent.py scans the tokens. A kind provides `advance`, which takes one through a part of the state."""

    state = MixerState

    def __init__(self, placer: Placer, spec: RecurrentSpec, shape: ScanShape, advance: Callable[..., None]) -> None:
        self.spec, self.shape, self.jobs = spec, shape, (recurrent.mix, recurrent.scan, advance)
        rows = {f"mixer.{name}": count for name, count in zip(spec.projections, shape.rows, strict=True)}
        self.into = placer.projection(rows, placer.spec.hidden, spec.bias)
        self.out = placer.projection({"mixer.out_proj": placer.width}, shape.outputs, spec.bias)
        self.token_bytes, self.state_bytes = 0, 4 * shape.parts * shape.part_size
        self.fixed_bytes = self.state_bytes + 4 * 2 * recurrent.LOG_ROWS * self.into.tiles * LANES
        self.snapshot_offset, placer.snapshot_bytes = placer.snapshot_bytes, placer.snapshot_bytes + self.state_bytes

    def own_struct(self, structs: Structs) -> np.ndarray:
        """That `advance` finds at `Recurrent.kind`."""
        raise NotImplementedError

    def struct(self, structs: Structs, step_tokens: int) -> np.ndarray:
        fields = {
            **{"scan": recurrent.scan, "advance": self.jobs[2], "kind": self.own_struct(structs)},
            **{"parts": self.shape.parts, "part_size": self.shape.part_size, "row_size": self.into.tiles * LANES},
            **{"spare_at": self.shape.scratch, "snapshot_offset": self.snapshot_offset},
            "runs": structs.shared.setdefault("spans", np.zeros(step_tokens + 1, np.int64)),
        }
        return structs.build(recurrent.Recurrent, fields)

    def state_room(self, capacity: int) -> int:
        return self.fixed_bytes

    def scratch_size(self) -> tuple[int, int]:
        return self.shape.scratch + self.shape.part_size, 0
