"""The same bits of a GGUF block in 16 rows at once, with Python's operators emitting the LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from llvmlite import ir
from numba.core import cgutils

from bypath.backends.cpu.kernels.isa import HALVES, I8, I32, I64, INTS, constant, joined, pick
from bypath.backends.cpu.kernels.memory import read, write
from bypath.backends.cpu.sizes import LANES

EACH_BYTE = 0x01010101
FOUR_WORDS = ir.VectorType(I32, 4)


def _operator(instruction: str) -> Callable[["Words", Any], "Words"]:
    def apply(self: "Words", other: "Words | int") -> "Words":
        right = other.value if isinstance(other, Words) else constant(INTS, other)
        return Words(self.builder, getattr(self.builder, instruction)(self.value, right))

    return apply


class Words:
    """32 unsigned bits for each row."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, __mul__ = _operator("shl"), _operator("lshr"), _operator("mul")

    def bits(self, first: int, count: int) -> "Words":
        return self >> first & 2**count - 1

    def in_bytes(self, first: int, count: int) -> "Words":
        """Those bits of each of the four bytes."""
        return self >> first & EACH_BYTE * (2**count - 1)

    def spread(self, first: int) -> "Words":
        """Four bits, as the lowest bits of the four bytes."""
        return self.bits(first, 4) * 0x00204081 & EACH_BYTE

    def look_up(self, name: str, table: Sequence[int]) -> Self:
        builder, found = self.builder, INTS(ir.Undefined)
        entries = builder.module.globals.get(name) or cgutils.global_constant(
            builder, name, ir.ArrayType(I32, len(table))(list(table))
        )
        for lane in map(I32, range(LANES)):
            entry = builder.gep(entries, [I32(0), builder.extract_element(self.value, lane)])
            found = builder.insert_element(found, builder.load(entry), lane)
        return type(self)(builder, found)

    def store(self, target: ir.Value, offset: int, size: int = 4) -> None:
        """The low `size` bytes of each."""
        kind = {1: ir.VectorType(I8, LANES), 2: HALVES, 4: INTS}[size]
        write(self.builder, self.builder.trunc(self.value, kind), target, offset)


class SourceBlock:
    """One block, of `size` bytes, in each of 16 rows that lie as the file has them."""

    def __init__(self, builder: ir.IRBuilder, start: ir.Value, row_bytes: ir.Value, size: int) -> None:
        self._builder, self._size, self._words = builder, size, dict[int, Words]()
        self._rows = [builder.gep(start, [builder.mul(row_bytes, I64(row))]) for row in range(LANES)]

    def word(self, offset: int) -> Words:
        if offset not in self._words:
            self._transpose(offset - max(0, (offset + 16 - self._size + 3) // 4 * 4))  # no read passes the block's end
        return self._words[offset]

    def bits(self, offset: int, first: int, count: int) -> Words:
        """Counted from the byte at `offset`. They must lie within one aligned word, or the block's last."""
        start = min((offset + first // 8) // 4 * 4, self._size - 4)
        return self.word(start).bits(8 * (offset - start) + first, count)

    def _transpose(self, offset: int) -> None:
        """Four words of each row. Every shuffle stays within 128 bits, which is cheap on any CPU."""
        builder = self._builder
        a, b, c, d = (
            joined(builder, [read(builder, row, FOUR_WORDS, offset) for row in self._rows[first::4]])
            for first in range(4)
        )

        def mixed(left: ir.Value, right: ir.Value, *pattern: int) -> ir.Value:
            return pick(builder, left, [start + at for start in range(0, LANES, 4) for at in pattern], right)

        for half in (0, 2):
            ab, cd = (mixed(*pair, half, LANES + half, half + 1, LANES + half + 1) for pair in ((a, b), (c, d)))
            for at in (0, 2):
                found = mixed(ab, cd, at, at + 1, LANES + at, LANES + at + 1)
                self._words.setdefault(offset + 4 * half + 2 * at, Words(builder, found))
