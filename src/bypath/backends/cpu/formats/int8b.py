"""Eight bits a weight, and a scale for each block, so that GGUF's Q8_0 loses nothing. A line holds one quad."""

from typing import TYPE_CHECKING

from llvmlite import ir

from bypath.backends.cpu.formats.base import BlockFormat
from bypath.backends.cpu.kernels.isa import BYTES
from bypath.backends.cpu.kernels.memory import read
from bypath.backends.cpu.sizes import LINE

if TYPE_CHECKING:
    from torch import Tensor


class Int8Blocks(BlockFormat):
    def encode_lines(self, quads: "Tensor") -> "Tensor":
        return quads

    def read_quad(self, builder: ir.IRBuilder, block: ir.Value, quad: int) -> ir.Value:
        return read(builder, block, BYTES, LINE * quad)


FORMAT = Int8Blocks("int8b", bits=8, trials=[-128.0 + trial for trial in range(6)])
