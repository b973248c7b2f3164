"""What a weight format must say. docs/engine.md draws the layouts.

A matrix is a run of tiles. A tile holds 16 rows side by side, so one vector holds one sum for each row and no kernel
ever adds across a vector. Columns come in blocks of 32, and activations are quantised in the same blocks.

What is read a neuron at a time lies as rows instead: a float32 scale, padding, and the blocks.

A format writes with torch, which it imports only then, and reads by emitting LLVM IR for kernels/sums.py.
"""

from functools import reduce
from typing import TYPE_CHECKING, NamedTuple

from llvmlite import ir

from bypath.backends.cpu.kernels.isa import BYTES, HALVES, ISA, SHORTS, Plain, constant
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import BLOCK, HALF_BLOCK_LENGTH, LANES, LINE, round_up

if TYPE_CHECKING:
    from torch import Tensor

    from bypath.checkpoint.quantised import Quantised

ROW_HEADER_BYTES = 16


class WeightFormat:
    name: str
    fine: str  # the format for the matrices that suffer most: the embedding, the head and low-rank maps
    is_fit_for_head = False  # whether the embedding and the head take this format all the same
    tile_header_bytes = 0
    tile_block_bytes: int
    row_block_bytes = 0  # a format without rows leaves them to its `fine` one
    zero_point = 0  # what an integer format stores for 0, since x86's byte products take unsigned weights
    is_rotated = False  # whether each block of a tile's row has been through `vectors.hadamard`
    needs_wide_sums = False  # whether half a block of weights can be longer than sizes.HALF_BLOCK_LENGTH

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
    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        """Columns `4 * quad` to `4 * quad + 3` of a tile's block, as 16 rows of 4 unsigned bytes."""
        raise NotImplementedError

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value | None:
        """A vector with one float for each row, if the format has a scale for each block."""
        return None

    def read_row_scales(self, builder: ir.IRBuilder, tile: ir.Value) -> ir.Value | None:
        """Likewise, if it has a scale for each whole row."""
        return None


class Field(NamedTuple):
    """Where some bits of a quad's levels lie, in every byte of a line."""

    line: int
    in_line: int
    in_level: int
    width: int


def _place_quads(bits: int) -> list[list[Field]]:
    """A pieced quad comes right after the lines that it reads, while those are still in registers."""
    quads, pieces, filled = [], list[Field](), 0
    for line in range(bits):
        quads.append([Field(line, 0, 0, bits)])
        used = bits
        while width := min(8 - used, bits - filled):
            pieces.append(Field(line, used, filled, width))
            used, filled = used + width, (filled + width) % bits
            if not filled:
                quads, pieces = [*quads, pieces], []
    return quads


class BlockFormat(IntegerFormat):
    """Levels of a few bits, with a signed float16 scale for each row and block.

    A block of a tile is a cache line for each bit, then the 16 scales. Each line holds one quad in its low bits, which
    one instruction unpacks. The other quads are pieced together from the bits that are left.
    """

    fine = "int8"
    table: tuple[int, ...] = ()  # the levels, if they are not evenly spaced

    def __init__(self, name: str, bits: int, trials: list[float]) -> None:
        """`trials` are the levels that a block's largest weight may map to. Clipping it gives the rest a finer step."""
        self.name, self.bits, self.trials = name, bits, trials
        self.zero_point, self.tile_block_bytes = 2 ** (bits - 1), bits * LINE + 2 * LANES
        self.needs_wide_sums = self.zero_point * (BLOCK // 2) ** 0.5 > HALF_BLOCK_LENGTH
        self._fields = _place_quads(bits)

    def quantise(self, matrix: "Tensor", importance: "Tensor") -> "Quantised":
        """Round a float32 matrix of whole blocks. Each scale is the trial's with the least error, by `importance`."""
        import torch.nn.functional as F

        from bypath.backends.cpu.kernels.compiled import native_function
        from bypath.backends.cpu.kernels.scales import search_scales
        from bypath.checkpoint.quantised import Quantised

        padding = (0, 0, 0, -len(matrix) % LANES)
        tiles, weighing = (
            F.pad(each, padding).unflatten(0, (-1, LANES)).mT.contiguous() for each in (matrix, importance)
        )
        found, trials = tiles.new_empty(len(tiles), tiles.shape[1] // BLOCK, LANES), tiles.new_tensor(self.trials)
        addresses, blocks = (each.data_ptr() for each in (tiles, weighing, found)), found.numel() // LANES
        table = tiles.new_tensor(self.table)
        lists = trials.data_ptr(), len(trials), table.data_ptr(), len(table)
        native_function(search_scales)(*addresses, blocks, *lists, self.zero_point)
        scales = self.storable(found.mT.flatten(0, 1)[: len(matrix)])
        levels = matrix.unflatten(1, (-1, BLOCK)) * scales.float().reciprocal().nan_to_num(0, 0, 0)[..., None]
        return Quantised(self.nearest(levels).char(), scales, self.bits, bool(self.table))

    def storable(self, scales: "Tensor") -> "Tensor":
        """The nearest scales that the format holds, as float16."""
        return scales.half()

    def nearest(self, values: "Tensor") -> "Tensor":
        """The level for each. `values` may be overwritten."""
        return values.round_().clamp_(-self.zero_point, self.zero_point - 1)

    def encode_tiles(self, tiles: "Tensor", gain: "Tensor | None") -> "Tensor":
        # An error costs most on a large weight, and in a column whose inputs are large.
        rows = tiles.flatten(0, 1)
        found = self.quantise(rows, rows.abs() * (1 if gain is None else gain.square() + 1e-8))
        return self.encode_levels(found.levels, found.scales)

    def encode_levels(self, levels: "Tensor", scales: "Tensor") -> "Tensor":
        """[rows, blocks, 32] signed levels and [rows, blocks] scales, of whole tiles -> [tiles, bytes]"""
        import torch

        halves = scales.half().unflatten(0, (-1, LANES)).mT.contiguous().view(torch.uint8)
        return to_bytes(torch.cat([*self.lines((levels.short() + self.zero_point).byte()), halves], 2))

    def lines(self, codes: "Tensor") -> "Tensor":
        """[rows, blocks, 32] bytes -> [bits, tiles, blocks, 64]"""
        import torch

        words = codes.contiguous().unflatten(0, (-1, LANES)).view(torch.int32)
        quads = words.permute(3, 0, 2, 1).contiguous().view(torch.uint8)  # [quads, tiles, blocks, 64]
        lines = quads.new_zeros(self.bits, *quads.shape[1:])
        for quad, fields in zip(quads, self._fields):
            for field in fields:
                lines[field.line] |= (quad >> field.in_level & 2**field.width - 1) << field.in_line
        return lines

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        def moved(field: Field) -> ir.Value:
            line, shift = read(builder, block, SHORTS, LINE * field.line), field.in_line - field.in_level
            mask = constant(SHORTS, 0x0101 * (2**field.width - 1) << field.in_level)
            return builder.and_(builder.lshr(line, constant(SHORTS, shift)), mask)

        return builder.bitcast(reduce(builder.or_, map(moved, self._fields[quad])), BYTES)

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
        return ISA.widen(builder, read(builder, block, HALVES, self.bits * LINE))


def to_bytes(tensor: "Tensor") -> "Tensor":
    """[items, ...] -> [items, bytes]"""
    import torch

    return tensor.flatten(1).contiguous().view(torch.uint8)
