"""What a weight format must say. docs/engine.md draws the layouts.

A matrix is a run of tiles. A tile holds 16 rows side by side, so one vector holds one sum for each row and no kernel
ever adds across a vector. Columns come in blocks of 32, and activations are quantised in the same blocks.

What is read a neuron at a time lies as rows instead: a float32 scale, padding, and the blocks.

A format writes with torch, which it imports only then, and reads by emitting LLVM IR for kernels/tiles.py.
"""

from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.sizes import BLOCK, LANES, round_up

if TYPE_CHECKING:
    from torch import Tensor

ROW_HEADER_BYTES = 16


class WeightFormat:
    name: str
    fine: str  # the format for the matrices that suffer most: the embedding, the head and low-rank maps
    tile_header_bytes = 0
    tile_block_bytes: int
    row_block_bytes: int
    zero_point = 0  # what an integer format stores for 0, since x86's byte products take unsigned weights

    def tile_bytes(self, columns: int) -> int:
        return self.tile_header_bytes + round_up(columns, BLOCK) // BLOCK * self.tile_block_bytes

    def row_bytes(self, columns: int) -> int:
        return ROW_HEADER_BYTES + round_up(columns, BLOCK) // BLOCK * self.row_block_bytes

    def encode_tiles(self, tiles: "Tensor", gain: "Tensor | None") -> "Tensor":
        """[tiles, 16, columns] -> [tiles, bytes]. `gain` is that of the norm which makes the input, if one does."""
        raise NotImplementedError

    def encode_rows(self, rows: "Tensor") -> tuple["Tensor", "Tensor"]:
        """[rows, columns] -> a scale [rows, 1], and the blocks [rows, bytes]."""
        raise NotImplementedError

    def read_row_block(self, builder: ir.IRBuilder, block: ir.Value) -> list[ir.Value]:
        """One block of a row as two vectors of floats, without the row's scale."""
        raise NotImplementedError


class FloatFormat(WeightFormat):
    def read_column(self, builder: ir.IRBuilder, tile: ir.Value, column: ir.Value) -> ir.Value:
        """A vector with one float for each row."""
        raise NotImplementedError


class IntegerFormat(WeightFormat):
    def read_quad(self, builder: ir.IRBuilder, block: ir.Value, quad: int) -> ir.Value:
        """Columns `4 * quad` to `4 * quad + 3` of a tile's block, as 16 rows of 4 unsigned bytes."""
        raise NotImplementedError

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value | None:
        """A vector with one float for each row, if the format has a scale for each block."""
        return None

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value | None:
        """Likewise, if it has a scale for each whole row."""
        return None


def to_bytes(tensor: "Tensor") -> "Tensor":
    """[items, ...] -> [items, bytes]"""
    import torch

    return tensor.flatten(1).contiguous().view(torch.uint8)


def quantise_blocks(
    tiles: "Tensor", importance: "Tensor", trials: list[float], zero_point: int
) -> tuple["Tensor", "Tensor"]:
    """[tiles, 16, columns] -> levels [tiles, 16, blocks, 32], and a signed float16 scale [tiles, 16, blocks, 1].

    `trials` are the levels that a block's largest weight may map to.
    """
    from bypath.backends.cpu.kernels.compiled import native_function
    from bypath.backends.cpu.kernels.scales import search_scales

    weights, importance, tried = tiles.mT.contiguous(), importance.mT.contiguous(), tiles.new_tensor(trials)
    found = tiles.new_empty(len(tiles), tiles.shape[2] // BLOCK, LANES)
    addresses = (each.data_ptr() for each in (weights, importance, found))
    native_function(search_scales)(*addresses, found.numel() // LANES, tried.data_ptr(), len(trials), zero_point)
    scales = found.mT[..., None].half()
    levels = tiles.unflatten(2, (-1, BLOCK)) * scales.float().reciprocal().nan_to_num(0, 0, 0)
    return (levels.round_().clamp_(-zero_point, zero_point - 1) + zero_point).byte(), scales
