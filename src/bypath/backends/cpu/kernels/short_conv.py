"""The gated short convolution. A part of its state is a block of channels."""

from numba import int64

from bypath.backends.cpu.kernels.memory import Address, FloatPointer, Struct, kernel, struct_at
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.recurrent import recurrent_at
from bypath.backends.cpu.kernels.vectors import Lanes, load, store
from bypath.backends.cpu.sizes import BLOCK, LANES

# `weights` is [taps, width], and a part is its channels' last `taps - 1` inputs. In both the oldest comes first.
ShortConv = Struct("ShortConv", width=int64, taps=int64, weights=FloatPointer, bias=FloatPointer)
_conv_at = struct_at(ShortConv)


def convolve(step: Address, block: int, last: int, thread: int) -> None:
    layer, visit = step.layers[step.layer], step.scratch[thread].visit
    own = _conv_at(recurrent_at(layer.mixer).kind)
    low = _channels(own, visit.inputs, visit.state, block * BLOCK)
    high = _channels(own, visit.inputs, visit.state + LANES, block * BLOCK + LANES)
    if visit.has_operand:
        store_operand(layer.mixer_out.reader, visit.operand, block, low, high)


@kernel
def _channels(own: Address, row: Address, state: Address, at: int) -> Lanes:
    """`row` is the input's gate, the output's gate, and the input."""
    width, newest = own.width, own.taps - 1
    gated = load(row + at) * load(row + (2 * width + at))
    total = load(own.bias + at) + load(own.weights + at) * load(state)
    for tap in range(1, own.taps):
        value = gated if tap == newest else load(state + tap * BLOCK)
        total = total + load(own.weights + (tap * width + at)) * value
        store(state + (tap - 1) * BLOCK, value)
    return total * load(row + (width + at))
