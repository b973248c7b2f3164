"""What the kernels need of a weight format. formats/ and ggml/ have the formats, and docs/engine.md draws them.

A matrix is a run of tiles. A tile holds 16 rows side by side, so one vector holds one sum for each row and no kernel
ever adds across a vector. Columns come in blocks of 32, and activations are quantised in the same blocks.

A low-rank map lies as rows instead: a float32 scale, padding, and the blocks.

A format writes its bytes with numpy, and reads them by emitting LLVM IR for sums.py.
"""

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.kernels.isa import I64, Plain
from bypath.backends.cpu.sizes import BLOCK, OPERAND_BLOCK_BYTES, SPAN_OPERAND_BLOCK_BYTES, round_up

ROW_HEADER_BYTES = 16


class WeightFormat:
    name: str
    fine: str  # the format for the matrices that suffer most: the embedding, the head and low-rank maps
    is_fit_for_head = False  # whether the embedding and the head take this format all the same
    tile_header_bytes = 0
    tile_block_bytes: int
    row_block_bytes = 0  # only a format that is some other's `fine` one has rows
    operand_block_bytes = 4 * BLOCK  # of the activations that it multiplies
    zero_point = 0  # what an integer format stores for 0, since x86's byte products take unsigned weights
    is_rotated = False  # whether each block of a tile's row has been through `vectors.hadamard`
    needs_wide_sums = False  # whether half a block of weights can be longer than sizes.HALF_BLOCK_LENGTH

    def tile_bytes(self, columns: int) -> int:
        return self.tile_header_bytes + round_up(columns, BLOCK) // BLOCK * self.tile_block_bytes

    def row_bytes(self, columns: int) -> int:
        return ROW_HEADER_BYTES + round_up(columns, BLOCK) // BLOCK * self.row_block_bytes

    def encode_tiles(self, tiles: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        """[tiles, 16, columns] -> [tiles, bytes]. `gain` is that of the norm which makes the input, if one does."""
        raise NotImplementedError

    def encode_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[rows, columns] -> a scale [rows, 1], and the blocks [rows, bytes]."""
        raise NotImplementedError

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        """One block of a row as two vectors of floats, without the row's scale."""
        raise NotImplementedError


class FloatFormat(WeightFormat):
    def read_column(self, builder: ir.IRBuilder, tile: ir.Value, column: ir.Value) -> ir.Value:
        """A vector with one float for each row."""
        raise NotImplementedError


class PairFormat(WeightFormat):
    """16-bit integers, which multiply rows of the same. It is for the KV cache, and not a choice for weights."""

    def read_pair(self, builder: ir.IRBuilder, tile: ir.Value, offset: ir.Value) -> ir.Value:
        """Two columns of each row, from the line at `offset`."""
        raise NotImplementedError


class IntegerFormat(WeightFormat):
    operand_block_bytes = OPERAND_BLOCK_BYTES

    def block_address(self, builder: ir.IRBuilder, tile: ir.Value, number: ir.Value) -> ir.Value:
        offset = builder.add(builder.mul(number, I64(self.tile_block_bytes)), I64(self.tile_header_bytes))
        return builder.gep(tile, [offset])

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        """Columns `4 * quad` to `4 * quad + 3` of a tile's block, as 16 rows of 4 unsigned bytes."""
        raise NotImplementedError

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value | None:
        """A vector with one float for each row, if the format has a scale for each block."""
        return None

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value | None:
        """Likewise, if it has a scale for each whole row."""
        return None


class SpanFormat(IntegerFormat):
    """One of GGUF's. Its activations carry plain sums and no correction, so that all such formats can share them."""

    operand_block_bytes, needs_wide_sums = SPAN_OPERAND_BLOCK_BYTES, True
    span = BLOCK  # the columns of a row come in whole spans
    parts = 1  # of a block, each with its own scale
    largest: int  # of the bytes that `read_quad` gives

    def read_scales(self, builder: ir.IRBuilder, tile: ir.Value, number: ir.Value, part: int) -> list[ir.Value]:
        """For each row, the scale of one part of a block; and then what is added to its weights, if anything is."""
        raise NotImplementedError

    def emit_lay_out(self, builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        """From the file's rows to tiles. It takes where they go, the rows, the number of tiles, and the columns."""
        raise NotImplementedError
