"""The gated short convolution. Threads share out the channels, and each scans the tokens in order."""

from numba import int64

from bypath.backends.cpu.kernels.memory import Address, FloatPointer, Struct, kernel, struct_at
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.recurrent import states_around
from bypath.backends.cpu.kernels.threads import ROW_WORK, run_job
from bypath.backends.cpu.kernels.vectors import Lanes, load, store
from bypath.backends.cpu.sizes import BLOCK, LANES

# `weights` is [taps, width], and a state is the last `taps - 1` inputs. In both the oldest comes first.
ShortConv = Struct("ShortConv", convolve=int64, width=int64, taps=int64, weights=FloatPointer, bias=FloatPointer)
_conv_at = struct_at(ShortConv)


def mix(step: Address, first: int, last: int, thread: int) -> None:
    own = _conv_at(step.layers[step.layer].mixer)
    run_job(step, own.convolve, own.width // BLOCK, step.active_count * own.width * ROW_WORK)


def convolve(step: Address, first: int, last: int, thread: int) -> None:
    layer = step.layers[step.layer]
    own = _conv_at(layer.mixer)
    for index in range(step.active_count):
        number = step.active[index]
        row, operand = step.projected + number * 3 * own.width, step.operands + number * step.operand_stride
        before, after = states_around(step, step.tokens[number], (own.taps - 1) * own.width)
        for block in range(first, last):
            low = _channels(own, row, before, after, block * BLOCK)
            high = _channels(own, row, before, after, block * BLOCK + LANES)
            store_operand(layer.mixer_out.reader, operand, block, low, high)


@kernel
def _channels(own: Address, row: Address, before: Address, after: Address, at: int) -> Lanes:
    """`row` is the input's gate, the output's gate, and the input."""
    width, newest = own.width, own.taps - 1
    gated = load(row + at) * load(row + (2 * width + at))
    total = load(own.bias + at) + load(own.weights + at) * load(before + at)
    for tap in range(1, own.taps):
        value = gated if tap == newest else load(before + (tap * width + at))
        total = total + load(own.weights + (tap * width + at)) * value
        store(after + ((tap - 1) * width + at), value)
    return total * load(row + (width + at))
