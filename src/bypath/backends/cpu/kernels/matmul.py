"""Products with weights, for the other kernels.

Each goes through the address of a routine that was compiled for the weights' format. So the step is the same machine
code for every format, and a start compiles only the formats that its model has.
"""

from typing import Any

from llvmlite import ir
from numba import float32, int64, none

from bypath.backends.cpu.kernels.isa import FLOAT, I64
from bypath.backends.cpu.kernels.memory import (
    ADDRESS,
    Address,
    BytePointer,
    FloatPointer,
    IntPointer,
    kernel,
    primitive,
)

Rows = tuple[Address, int, Address]  # see tiles.Rows
_ROWS = (BytePointer, int64, IntPointer)

# The result and the arguments of each routine, by its field in structs.Format.
ROUTINES: dict[str, tuple[Any, ...]] = {
    "multiply": (none, BytePointer, int64, int64, int64, *_ROWS, *_ROWS, int64, int64),
    "read_row": (none, BytePointer, int64, int64, FloatPointer),
    "row_dot": (float32, BytePointer, int64, BytePointer, FloatPointer),
    "add_row": (none, BytePointer, int64, BytePointer, FloatPointer, float32),
    "lay_out": (none, BytePointer, BytePointer, int64, int64),
}


def routine_type(name: str) -> ir.FunctionType:
    result, *arguments = (
        {none: ir.VoidType(), int64: I64, float32: FLOAT}.get(each, ADDRESS) for each in ROUTINES[name]
    )
    return ir.FunctionType(result, arguments)


def _caller(name: str) -> Any:
    result, *arguments = ROUTINES[name]

    def call(builder: ir.IRBuilder, routine: ir.Value, *values: ir.Value) -> ir.Value | None:
        returned = builder.call(builder.inttoptr(routine, routine_type(name).as_pointer()), values)
        return None if result is none else returned

    return primitive(result, int64, *arguments)(call)


_multiply, _read_row, _row_dot, _add_row, _lay_out = map(_caller, ROUTINES)


@kernel
def multiply_tiles(
    weights: Address, tiles: tuple[Address, int, int, int], inputs: Rows, outputs: Rows, tokens: int, adding: bool
) -> None:
    """`tiles` is their address, the bytes and the columns of one, and their count. Each is read from memory once."""
    _multiply(weights.multiply, *tiles, *inputs, *outputs, tokens, adding)


@kernel
def multiply(
    matrix: Address, base: Address, first: int, last: int, inputs: Rows, outputs: Rows, tokens: int, adding: bool
) -> None:
    """Tiles `first` to `last` of a matrix whose offset counts from `base`. The first lands at the start of each row."""
    start = base + (matrix.offset + first * matrix.tile_bytes)
    tiles = (start, matrix.tile_bytes, matrix.columns, last - first)
    multiply_tiles(matrix.format, tiles, inputs, outputs, tokens, adding)


@kernel
def read_row(matrix: Address, base: Address, tile: int, lane: int, target: Address) -> None:
    _read_row(matrix.format.read_row, base + (matrix.offset + tile * matrix.tile_bytes), matrix.columns, lane, target)


@kernel
def row_dot(rows: Address, row: Address, x: Address, ahead: Address) -> float:
    """`ahead` is a row to fetch meanwhile."""
    return _row_dot(rows.format.row_dot, row, rows.blocks, ahead, x)


@kernel
def add_row(rows: Address, row: Address, factor: float, target: Address, ahead: Address) -> None:
    _add_row(rows.format.add_row, row, rows.blocks, ahead, target, float32(factor))


@kernel
def add_low_rank(rows: Address, base: Address, first: int, last: int, x: Address, sign: float, target: Address) -> None:
    """Ranks `first` to `last` of a linear map, each a row that reads and a row that writes."""
    size = rows.row_bytes
    for rank in range(first, last):
        row = base + (rows.offset + 2 * rank * size)
        add_row(rows, row + size, sign * row_dot(rows, row, x, row + 2 * size), target, row + 3 * size)


@kernel
def lay_out(matrix: Address, target: Address, rows: Address, tiles: int) -> None:
    """Some of a matrix's tiles, from its rows in a GGUF file."""
    _lay_out(matrix.format.lay_out, target, rows, tiles, matrix.columns)
