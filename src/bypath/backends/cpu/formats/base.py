"""The formats with a scale for each block, which differ only in their bits."""

import numpy as np
from llvmlite import ir

from bypath.backends.cpu.kernels.compiled import native_function
from bypath.backends.cpu.kernels.isa import HALVES, ISA, Plain
from bypath.backends.cpu.kernels.lines import quad_fields, read_codes
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.kernels.scales import search_scales
from bypath.backends.cpu.kernels.weights import IntegerFormat
from bypath.backends.cpu.sizes import BLOCK, HALF_BLOCK_LENGTH, LANES, LINE, padded
from bypath.checkpoint.quantised import Encoding, Quantised


class BlockFormat(IntegerFormat):
    """Levels of a few bits, with a signed float16 scale for each row and block.

    A block of a tile is a cache line for each bit, then the 16 scales.
    """

    fine = "int8"
    table: tuple[int, ...] = ()  # the levels, if they are not evenly spaced

    def __init__(self, name: str, bits: int, trials: list[float]) -> None:
        """`trials` are the levels that a block's largest weight may map to. Clipping it gives the rest a finer step."""
        self.name, self.bits, self.trials = name, bits, trials
        self.zero_point, self.tile_block_bytes = 2 ** (bits - 1), bits * LINE + 2 * LANES
        self.needs_wide_sums = self.zero_point * (BLOCK // 2) ** 0.5 > HALF_BLOCK_LENGTH

    @property
    def encoding(self) -> Encoding:
        """Of the stored matrices that it takes as they are."""
        return Encoding(self.bits, bool(self.table))

    def quantise(self, matrix: np.ndarray, importance: np.ndarray) -> Quantised:
        """Round a float32 matrix of whole blocks. Each scale is the trial's with the least error, by `importance`."""
        tiles, weighing = (in_tiles(padded(each, LANES, 0)).mT.copy() for each in (matrix, importance))
        found = np.empty((len(tiles), tiles.shape[1] // BLOCK, LANES), np.float32)
        trials, table = np.array(self.trials, np.float32), np.array(self.table, np.float32)
        addresses = (each.ctypes.data for each in (tiles, weighing, found))
        lists = trials.ctypes.data, len(trials), table.ctypes.data, len(table)
        native_function(search_scales)(*addresses, found.size // LANES, *lists, self.zero_point)
        scales = self.storable(found.mT.reshape(-1, found.shape[1])[: len(matrix)])
        inverses = np.divide(1, scales, out=np.zeros(scales.shape, np.float32), where=scales != 0, dtype=np.float32)
        levels = self.nearest(matrix.reshape(len(matrix), -1, BLOCK) * inverses[..., None])
        return Quantised(levels.astype(np.int8), scales, self.encoding)

    @np.errstate(over="ignore")  # the engine and `quantize` both refuse what is not finite
    def storable(self, scales: np.ndarray) -> np.ndarray:
        """The nearest scales that the format holds, as float16."""
        return scales.astype(np.float16)

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """The level for each. `values` may be overwritten."""
        return np.rint(values, out=values).clip(-self.zero_point, self.zero_point - 1, out=values)

    def encode_tiles(self, tiles: np.ndarray, gain: np.ndarray | None) -> np.ndarray:
        # An error costs most on a large weight, and in a column whose inputs are large.
        rows = tiles.reshape(-1, tiles.shape[2])
        found = self.quantise(rows, abs(rows) if gain is None else abs(rows) * (gain * gain + 1e-8))
        return self.encode_levels(found.levels, found.scales)

    def encode_levels(self, levels: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """[rows, blocks, 32] signed levels and [rows, blocks] scales, of whole tiles -> [tiles, bytes]"""
        halves = in_tiles(scales.astype(np.float16)).mT.copy().view(np.uint8)
        codes = levels.astype(np.int8).view(np.uint8) + np.uint8(self.zero_point)
        return to_bytes(np.concatenate([*self.lines(codes), halves], 2))

    def lines(self, codes: np.ndarray) -> np.ndarray:
        """[rows, blocks, 32] bytes -> [bits, tiles, blocks, 64]"""
        words = in_tiles(np.ascontiguousarray(codes)).view(np.int32)
        quads = words.transpose(3, 0, 2, 1).copy().view(np.uint8)  # [quads, tiles, blocks, 64]
        lines = np.zeros((self.bits, *quads.shape[1:]), np.uint8)
        for quad, fields in zip(quads, quad_fields(self.bits)):
            for field in fields:
                lines[field.line] |= (quad >> field.in_code & 2**field.width - 1) << field.in_line
        return lines

    def read_quad(self, builder: ir.IRBuilder, isa: Plain, block: ir.Value, quad: int) -> ir.Value:
        return read_codes(builder, self.bits, block, quad)

    def read_block_scales(self, builder: ir.IRBuilder, block: ir.Value) -> ir.Value:
        return ISA.widen(builder, read(builder, block, HALVES, self.bits * LINE))


def in_tiles(rows: np.ndarray) -> np.ndarray:
    """[rows, ...] -> [tiles, 16, ...]"""
    return rows.reshape(-1, LANES, *rows.shape[1:])


def to_bytes(array: np.ndarray) -> np.ndarray:
    """[items, ...] -> [items, bytes]"""
    return np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
