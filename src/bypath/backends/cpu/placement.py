"""Where a tensor lies in a packed model. Each knows the fields of the native struct that describes it."""

from typing import Any, NamedTuple

from bypath.backends.cpu.formats import weight_format
from bypath.backends.cpu.kernels.weights import WeightFormat
from bypath.backends.cpu.sizes import BLOCK, DISK_BLOCK, LANES, LINE, OPERAND_BLOCK_BYTES, round_up
from bypath.spec import FfnSpec, ModelSpec


class Floats(NamedTuple):
    offset: int
    length: int


class Matrix(NamedTuple):
    format: WeightFormat
    offset: int
    tiles: int
    columns: int

    @property
    def size(self) -> int:
        return self.tiles * self.format.tile_bytes(self.columns)

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"tile_bytes": self.format.tile_bytes(self.columns)}


class Projection(NamedTuple):
    matrix: Matrix
    bias: Floats  # empty if it has none

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"has_bias": self.bias.length > 0}


class RowTable(NamedTuple):
    format: WeightFormat
    offset: int
    ranks: int  # each a row that reads and a row that writes
    columns: int

    @property
    def size(self) -> int:
        return 2 * self.ranks * self.format.row_bytes(self.columns)

    def fields(self) -> dict[str, Any]:
        row_bytes, blocks = self.format.row_bytes(self.columns), self.columns // BLOCK
        return {
            "format": self.format,
            "offset": self.offset,
            "count": self.ranks,
            "row_bytes": row_bytes,
            "blocks": blocks,
        }


class Swiglu(NamedTuple):
    gate_up: Matrix
    down: Matrix

    @property
    def size(self) -> int:
        return self.gate_up.size + self.down.size

    @property
    def operand_bytes(self) -> int:
        """Of one token's activations between the two matrices."""
        return operand_bytes(self.down.format, self.down.columns)

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"operand_bytes": self.operand_bytes}


class Region:
    """Hands out room, one tensor after another, each on a cache line of its own."""

    def __init__(self) -> None:
        self.size = 0

    def floats(self, length: int) -> Floats:
        return Floats(self._take(4 * length), length)

    def matrix(self, weights: WeightFormat, rows: int, columns: int) -> Matrix:
        matrix = Matrix(weights, self.size, round_up(rows, LANES) // LANES, round_up(columns, BLOCK))
        self._take(matrix.size)
        return matrix

    def row_table(self, weights: WeightFormat, ranks: int, columns: int) -> RowTable:
        table = RowTable(weights, self.size, ranks, round_up(columns, BLOCK))
        self._take(table.size)
        return table

    def _take(self, size: int) -> int:
        offset, self.size = self.size, round_up(self.size + size, LINE)
        return offset


class Placer(Region):
    """The region of a whole model, as a mixer or an FFN sees it while it takes its room."""

    def __init__(self, spec: ModelSpec, weights: str, roles: dict[str, str]) -> None:
        """`roles` names the format of those matrices that do not take `weights`; tensors.py defines the roles."""
        super().__init__()
        self.spec, self.format, self.roles = spec, weight_format(weights), roles
        self.width = round_up(spec.hidden, BLOCK)
        self.layer = 0  # the one that is being placed
        self.formats: set[WeightFormat] = set()  # whose routines the model needs
        self.tables: dict[str, Floats] = {}  # that the FFNs of several layers share
        self.expert_count = self.expert_bytes = 0  # over all layers; of one
        self.resident_bytes = 0  # of all that lies before the experts, once everything is placed
        self.matrices = Region() if spec.whole_experts else self  # a whole expert holds them all

    def format_of(self, role: str) -> WeightFormat:
        return self.used(self.roles.get(f"{self.layer}.{role}", self.format.name))

    def used(self, weights: str) -> WeightFormat:
        self.formats.add(found := weight_format(weights))
        return found

    def projection(self, role: str, rows: int, columns: int, bias: bool) -> Projection:
        matrix = self.matrices.matrix(self.format_of(role), rows, columns)
        return Projection(matrix, self.floats(matrix.tiles * LANES * bias))

    def swiglu(self, width: int, region: Region | None = None) -> Swiglu:
        region = region or self.matrices
        gate_up = region.matrix(self.format_of("gate_up"), 2 * width, self.spec.hidden)
        return Swiglu(gate_up, region.matrix(self.format_of("down"), self.width, width))

    def add_experts(self, ffn: FfnSpec) -> tuple[int, Swiglu]:
        """Return the index of the first, and where the matrices lie within each."""
        slot, first = Region(), self.expert_count
        swiglu = self.swiglu(ffn.width, slot)
        self.expert_count += ffn.experts
        self.expert_bytes = max(self.expert_bytes, round_up(slot.size, DISK_BLOCK))
        return first, swiglu

    def expert_offset(self, index: int) -> int:
        return self.resident_bytes + index * self.expert_bytes


def operand_bytes(weights: WeightFormat, columns: int) -> int:
    """Of a row of activations for this format. An odd number of cache lines, so that rows use different cache sets."""
    size = columns // BLOCK * OPERAND_BLOCK_BYTES if weights.zero_point else 4 * columns
    return (round_up(size, LINE) // LINE | 1) * LINE
