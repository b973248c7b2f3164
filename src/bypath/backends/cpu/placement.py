"""Where a tensor lies in a packed model. Each knows the fields of the native struct that describes it."""

from typing import Any, NamedTuple

from bypath.backends.cpu.formats.base import WeightFormat
from bypath.backends.cpu.sizes import BLOCK, LANES, LINE, OPERAND_BLOCK_BYTES, round_up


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


class RowTable(NamedTuple):
    format: WeightFormat
    offset: int
    items: int  # neurons of three rows, or ranks of two
    rows_each: int
    columns: int

    @property
    def size(self) -> int:
        return self.items * self.rows_each * self.format.row_bytes(self.columns)

    def fields(self) -> dict[str, Any]:
        row_bytes, blocks = self.format.row_bytes(self.columns), self.columns // BLOCK
        return {
            "format": self.format,
            "offset": self.offset,
            "count": self.items,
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

    def row_table(self, weights: WeightFormat, items: int, rows_each: int, columns: int) -> RowTable:
        table = RowTable(weights, self.size, items, rows_each, round_up(columns, BLOCK))
        self._take(table.size)
        return table

    def swiglu(self, gate_up: WeightFormat, down: WeightFormat, hidden: int, width: int) -> Swiglu:
        return Swiglu(self.matrix(gate_up, 2 * width, hidden), self.matrix(down, round_up(hidden, BLOCK), width))

    def _take(self, size: int) -> int:
        offset, self.size = self.size, round_up(self.size + size, LINE)
        return offset


def operand_bytes(weights: WeightFormat, columns: int) -> int:
    """Of a row of activations for this format. An odd number of cache lines, so that rows use different cache sets."""
    size = columns // BLOCK * OPERAND_BLOCK_BYTES if weights.zero_point else 4 * columns
    return (round_up(size, LINE) // LINE | 1) * LINE
