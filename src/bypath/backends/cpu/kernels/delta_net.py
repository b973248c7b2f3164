"""Gated DeltaNet, as model/mixer/delta_net.py defines it. A part of its state is a key head with its value heads.

Every token takes the same two passes over a matrix, in prefill as in decoding, so its bits do not depend on its step. A
matrix lies in strips of 32 columns, each of which stays in the first cache between the passes.
"""

import math

from numba import float32, int64

from bypath.backends.cpu.kernels.memory import Address, FloatPointer, Struct, as_bytes, kernel, read_soon, struct_at
from bypath.backends.cpu.kernels.operands import store_operand
from bypath.backends.cpu.kernels.recurrent import recurrent_at
from bypath.backends.cpu.kernels.residual import dot, inverse_rms
from bypath.backends.cpu.kernels.vectors import Lanes, exp, filled, load, multiply_add, store
from bypath.backends.cpu.sizes import BLOCK, LANES
from bypath.spec import KEY_EPS

LEAST_LOG_DECAY = -60.0  # so that no state goes subnormal

# A token's inputs are every head's rate, every head's beta, each part's channels (query, key, values), and the gates.
DeltaNet = Struct(
    "DeltaNet",
    **dict.fromkeys(("key_dim", "true_key_dim", "value_dim", "true_value_dim", "taps"), int64),
    group=int64,  # the value heads of a key head
    channels=int64,  # of a part
    **dict.fromkeys(("betas_at", "channels_at", "gates_at"), int64),
    conv=FloatPointer,  # [part, vector, tap, lane]; a part starts with its last inputs, laid out likewise
    rate_scales=FloatPointer,  # [head] -exp(A_log)
    rate_biases=FloatPointer,
    gain=FloatPointer,
    output_heads=FloatPointer,  # [head] where `mixer_out` reads each
)
_delta_net_at = struct_at(DeltaNet)


def advance(step: Address, part: int, last: int, thread: int) -> None:
    layer, visit, query = step.layers[step.layer], step.scratch[thread].visit, step.scratch[thread].floats
    own = _delta_net_at(recurrent_at(layer.mixer).kind)
    key_dim, value_dim, inputs = own.key_dim, own.value_dim, visit.inputs
    _convolve(
        own,
        own.conv + part * own.channels * own.taps,
        inputs + (own.channels_at + part * own.channels),
        visit.state,
        query,
    )
    key, output = query + key_dim, query + own.channels
    _to_length(query, key_dim, float32(1 / math.sqrt(own.true_key_dim)))
    _to_length(key, key_dim, float32(1))
    overlap = dot(query, key, key_dim)
    for member in range(own.group):
        head, value = part * own.group + member, key + (key_dim + member * value_dim)
        beta = float32(1) / (float32(1) + math.exp(-inputs[own.betas_at + head]))
        rate = inputs[head] + own.rate_biases[head]
        softplus = rate if rate > 20 else math.log1p(math.exp(rate))
        decay = math.exp(max(own.rate_scales[head] * softplus, float32(LEAST_LOG_DECAY)))
        matrix = visit.state + ((own.taps - 1) * own.channels + member * key_dim * value_dim)
        for at in range(0, value_dim, BLOCK):
            _update_strip(matrix + at * key_dim, query, key_dim, value + at, output + at, (decay, beta, overlap))
        if visit.has_operand:
            factor, gate = inverse_rms(output, value_dim, own.true_value_dim, step.eps), inputs + own.gates_at
            for at in range(0, value_dim, BLOCK):
                low = _gated(output + at, factor, own.gain + at, gate + (head * value_dim + at))
                high = _gated(
                    output + (at + LANES), factor, own.gain + (at + LANES), gate + (head * value_dim + at + LANES)
                )
                block = (int64(own.output_heads[head]) * value_dim + at) // BLOCK
                store_operand(layer.mixer_out.reader, visit.operand, block, low, high)


@kernel
def _silu(x: Lanes) -> Lanes:
    return x / (exp(x * -1) + 1)


@kernel
def _gated(output: Address, factor: float, gain: Address, gate: Address) -> Lanes:
    return load(output) * factor * load(gain) * _silu(load(gate))


@kernel
def _convolve(own: Address, weights: Address, inputs: Address, state: Address, results: Address) -> None:
    newest = own.taps - 1
    for at in range(0, own.channels, LANES):
        taps, window = weights + at * own.taps, state + at * newest
        total = load(taps) * load(window)
        for tap in range(1, own.taps):
            value = load(inputs + at) if tap == newest else load(window + tap * LANES)
            total = multiply_add(load(taps + tap * LANES), value, total)
            store(window + (tap - 1) * LANES, value)
        store(results + at, _silu(total))


@kernel
def _to_length(x: Address, size: int, length: float) -> None:
    factor = length / math.sqrt(dot(x, x, size) + float32(KEY_EPS))
    for at in range(0, size, LANES):
        store(x + at, load(x + at) * factor)


@kernel
def _update_strip(
    strip: Address, query: Address, rows: int, value: Address, output: Address, factors: tuple[float, float, float]
) -> None:
    """The key follows the query. The output comes from the old state and the update, so one pass finds both sums."""
    (decay, beta, overlap), key = factors, query + rows
    # Even and odd rows have their own sums, so that enough products are under way at once.
    key_low = key_high = query_low = query_high = filled(0)
    odd_key_low = odd_key_high = odd_query_low = odd_query_high = filled(0)
    for row in range(0, rows, 2):
        low, high = load(strip + row * BLOCK), load(strip + (row * BLOCK + LANES))
        k, q = filled(key[row]), filled(query[row])
        key_low, key_high = multiply_add(k, low, key_low), multiply_add(k, high, key_high)
        query_low, query_high = multiply_add(q, low, query_low), multiply_add(q, high, query_high)
        low, high = load(strip + (row + 1) * BLOCK), load(strip + ((row + 1) * BLOCK + LANES))
        k, q = filled(key[row + 1]), filled(query[row + 1])
        odd_key_low, odd_key_high = multiply_add(k, low, odd_key_low), multiply_add(k, high, odd_key_high)
        odd_query_low, odd_query_high = multiply_add(q, low, odd_query_low), multiply_add(q, high, odd_query_high)

    low = (load(value) - (key_low + odd_key_low) * decay) * beta
    high = (load(value + LANES) - (key_high + odd_key_high) * decay) * beta
    store(output, (query_low + odd_query_low) * decay + low * overlap)
    store(output + LANES, (query_high + odd_query_high) * decay + high * overlap)
    fade = filled(decay)
    for row in range(rows):
        at = strip + row * BLOCK
        for line in range(2):  # of the next strip, since this pass leaves memory idle
            read_soon(as_bytes(at + line * LANES), 4 * rows * BLOCK)
        store(at, multiply_add(load(at), fade, low * key[row]))
        store(at + LANES, multiply_add(load(at + LANES), fade, high * key[row]))
