"""LFM2's gated convolution over the last few tokens, as model/mixer/short_conv.py defines it."""

import numpy as np

from bypath.backends.cpu.kernels import short_conv
from bypath.backends.cpu.mixer.base import RecurrentMixer, ScanShape
from bypath.backends.cpu.native import Structs
from bypath.backends.cpu.placement import Placer
from bypath.backends.cpu.sizes import BLOCK, padded, round_up
from bypath.backends.cpu.writer import Arrange, Writer
from bypath.errors import UsageError
from bypath.spec import RecurrentSpec


class ShortConv(RecurrentMixer):
    def __init__(self, placer: Placer, spec: RecurrentSpec) -> None:
        self.width, self.taps = round_up(spec.outputs, BLOCK), spec.state_size // spec.outputs + 1
        # The kernel checks no bounds.
        expected = 3 * spec.outputs, (self.taps - 1) * spec.outputs, [spec.outputs, 1, self.taps]
        if (spec.inputs, spec.state_size, spec.tensors.get("conv.weight")) != expected or spec.in_parts:
            raise UsageError("The sizes of a short_conv in layer_mixers do not fit each other.")
        shape = ScanShape([3 * self.width], self.width, self.width // BLOCK, (self.taps - 1) * BLOCK)
        super().__init__(placer, spec, shape, short_conv.convolve)
        self.weights, self.bias = placer.floats(self.taps * self.width), placer.floats(self.width)

    def arrange_inputs(self) -> list[Arrange]:
        return [_in_thirds]

    def pack(self, writer: Writer, prefix: str, gain: np.ndarray) -> None:
        self.put_projections(writer, gain)
        if self.spec.bias:
            writer.put_floats(self.into.bias, _in_thirds(writer.read(prefix + "in_proj.bias")))
            writer.put_floats(self.out.bias, writer.read(prefix + "out_proj.bias"))
        writer.put_floats(self.weights, padded(writer.read(prefix + "conv.weight")[:, 0].T, BLOCK))
        writer.put_if_stored(self.bias, prefix + "conv.bias")

    def own_struct(self, structs: Structs) -> np.ndarray:
        fields = {name: getattr(self, name) for name in ("width", "taps", "weights", "bias")}
        return structs.build(short_conv.ShortConv, fields)


def _in_thirds(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([padded(third, BLOCK, 0) for third in np.split(rows, 3)])


MIXER = ShortConv
