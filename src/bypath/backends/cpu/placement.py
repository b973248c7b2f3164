"""Where a tensor lies in a packed model. Each knows the fields of the native struct that describes it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bypath.backends.cpu.formats import weight_format
from bypath.backends.cpu.ggml.types import GGML_FORMATS
from bypath.backends.cpu.kernels.weights import WeightFormat
from bypath.backends.cpu.sizes import BLOCK, DISK_BLOCK, LANES, LINE, round_up
from bypath.spec import FfnSpec, ModelSpec
from bypath.tensors import PROJECTIONS


class Floats(NamedTuple):
    offset: int
    length: int


class Matrix(NamedTuple):
    format: WeightFormat
    offset: int
    tiles: int
    columns: int
    name: str  # of its tensor
    number: int = 0  # by which an adapter's update finds it

    @property
    def size(self) -> int:
        return self.tiles * self.format.tile_bytes(self.columns)

    def fields(self) -> dict[str, Any]:
        place = {"offset": self.offset, "tiles": self.tiles, "columns": self.columns, "number": self.number}
        return place | {"format": self.format, "tile_bytes": self.format.tile_bytes(self.columns)}


class Projection(NamedTuple):
    """Matrices that read the same input. The rows of each follow those of the one before."""

    matrices: list[Matrix]
    bias: Floats = Floats(0, 0)  # empty if it has none

    @property
    def tiles(self) -> int:
        return sum(matrix.tiles for matrix in self.matrices)

    @property
    def columns(self) -> int:
        return self.matrices[0].columns

    def fields(self) -> dict[str, Any]:
        shape = {"tiles": self.tiles, "columns": self.columns, "has_bias": self.bias.length > 0}
        return self._asdict() | shape | {"reader": reader_format(self.matrices), "count": len(self.matrices)}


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
    gate: Matrix
    up: Matrix
    down: Matrix

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self)

    @property
    def operand_bytes(self) -> int:
        """Of one token's activations on their way into `down`."""
        return operand_bytes(self.down.format, self.down.columns)

    def fields(self) -> dict[str, Any]:
        return self._asdict() | {"operand_bytes": self.operand_bytes}


class Bank(NamedTuple):
    """The experts of one layer, or those that are whole models."""

    layer: int
    first: int  # the index of its first expert, counted through all banks
    experts: int
    size: int  # of one expert, in whole disk blocks
    matrices: tuple[Matrix, ...]  # within each


class Region:
    """Hands out room, one tensor after another, each on a cache line of its own."""

    def __init__(self) -> None:
        self.size = 0

    def floats(self, length: int) -> Floats:
        return Floats(self._take(4 * length), length)

    def matrix(self, weights: WeightFormat, name: str, rows: int, columns: int) -> Matrix:
        matrix = Matrix(weights, self.size, round_up(rows, LANES) // LANES, round_up(columns, BLOCK), name)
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

    def __init__(self, spec: ModelSpec, weights: str, stored: dict[str, str], in_place: bool = False) -> None:
        """`stored` names, by tensor, the formats that take a matrix as it is stored. The others take `weights`.

        A model `in_place` runs from a GGUF file, and leaves its experts there, and any embedding that is not the head.
        """
        super().__init__()
        self.spec, self.format, self.stored, self.in_place = spec, weight_format(weights), stored, in_place
        self.width = round_up(spec.hidden, BLOCK)
        self.layer = 0  # the one that is being placed
        self.formats: set[WeightFormat] = set()  # whose routines the model needs
        self.all_matrices: list[Matrix] = []
        self.adaptable: list[Matrix] = []  # those, and the vectors that an adapter takes for matrices
        self.tables: dict[str, Floats] = {}  # that the FFNs of several layers share
        self.banks: list[Bank] = []
        self.snapshot_bytes = 0  # of the recurrent layers' states so far
        self.resident_bytes = 0  # of all that lies before the experts, once everything is placed
        self.matrices = Region() if spec.whole_experts else self  # a whole expert holds them all

    @property
    def expert_count(self) -> int:
        return sum(bank.experts for bank in self.banks)

    @property
    def expert_bytes(self) -> int:
        """Of the largest."""
        return max((bank.size for bank in self.banks), default=0)

    @property
    def all_expert_bytes(self) -> int:
        return sum(bank.experts * bank.size for bank in self.banks)

    def used(self, weights: str) -> WeightFormat:
        self.formats.add(found := GGML_FORMATS.get(weights) or weight_format(weights))
        return found

    def place(self, name: str, rows: int, columns: int, region: Region | None = None, usual: str = "") -> Matrix:
        weights = self.used(self.stored.get(name, usual or self.format.name))
        self.all_matrices.append(
            matrix := self.numbered((region or self.matrices).matrix(weights, name, rows, columns))
        )
        return matrix

    def numbered(self, matrix: Matrix) -> Matrix:
        self.adaptable.append(matrix._replace(number=len(self.adaptable)))
        return self.adaptable[-1]

    def in_layer(self, name: str) -> str:
        return f"model.layers.{self.layer}.{name}"

    def projection(self, rows: dict[str, int], columns: int, bias: bool = False, usual: str = "") -> Projection:
        """`rows` are by the name of each linear module in the layer."""
        matrices = [
            self.place(self.in_layer(f"{name}.weight"), size, columns, usual=usual) for name, size in rows.items()
        ]
        return Projection(matrices, self.floats(Projection(matrices).tiles * LANES * bias))

    def swiglu(self, ffn: FfnSpec, region: Region | None = None) -> Swiglu:
        gate, up, down = (
            self.in_layer(f"{ffn.name}.{name}") + ".weight" * (ffn.kind == "dense") for name in PROJECTIONS
        )
        into = [self.place(name, round_up(ffn.width, BLOCK), self.width, region) for name in (gate, up)]
        return Swiglu(into[0], into[1], self.place(down, self.width, ffn.width, region))

    def add_bank(self, count: int, slot: Region, matrices: tuple[Matrix, ...] = ()) -> Bank:
        self.banks.append(Bank(self.layer, self.expert_count, count, round_up(slot.size, DISK_BLOCK), matrices))
        return self.banks[-1]

    def expert_offset(self, index: int) -> int:
        return self.resident_bytes + sum(
            min(max(index - bank.first, 0), bank.experts) * bank.size for bank in self.banks
        )


def reader_format(matrices: Iterable[Matrix]) -> WeightFormat:
    """Of matrices that share an input, the format which limits that input most. Only GGUF's types differ there."""
    return max((matrix.format for matrix in matrices), key=lambda each: each.zero_point)


def operand_bytes(weights: WeightFormat, columns: int) -> int:
    """Of a row of activations for this format. An odd number of cache lines, so that rows use different cache sets."""
    return (round_up(columns // BLOCK * weights.operand_block_bytes, LINE) // LINE | 1) * LINE
