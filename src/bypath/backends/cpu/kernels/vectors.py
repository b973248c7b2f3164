"""Sixteen float32 lanes as one value in a kernel. LLVM splits it over whatever registers the CPU has."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import float32, int64, none, types
from numba.extending import lower_builtin, models, register_model, type_callable

from bypath.backends.cpu.kernels.isa import FLOATS, I32, INTS, constant, lanewise, larger, pick, splat
from bypath.backends.cpu.kernels.memory import FloatPointer, primitive, read, write
from bypath.backends.cpu.sizes import LANES

ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
Lanes = Any  # a Vector, inside a kernel


class _Vector(types.Type):
    pass


Vector = _Vector("Vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def _define_operator(symbol: Any, instruction: str) -> None:
    """The right side may be a vector or a number."""
    type_callable(symbol)(lambda context: lambda left, right: Vector if left == Vector else None)

    @lower_builtin(symbol, _Vector, types.Any)
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        (left, right), kind = values, signature.args[1]
        right = right if kind == Vector else splat(builder, context.cast(builder, right, kind, float32))
        return getattr(builder, instruction)(left, right)


for _symbol, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _define_operator(_symbol, _instruction)


def fold(builder: ir.IRBuilder, combine: Callable[..., ir.Value], vector: ir.Value, lanes: int = 1) -> ir.Value:
    """Combine the two halves of a vector until `lanes` are left: the same order on every CPU."""
    while (half := vector.type.count // 2) >= lanes:
        vector = combine(pick(builder, vector, range(half)), pick(builder, vector, range(half, 2 * half)))
    return vector


filled = primitive(Vector, float32)(splat)
maximum = primitive(Vector, Vector, Vector)(larger)


@primitive(Vector, Vector, Vector, Vector)
def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return lanewise(builder, "fmuladd", a, b, c)


@primitive(Vector, Vector, float32, float32)
def clipped(builder: ir.IRBuilder, x: ir.Value, least: ir.Value, most: ir.Value) -> ir.Value:
    """What is not a number stays so."""
    x, most = larger(builder, splat(builder, least), x), splat(builder, most)
    return builder.select(builder.fcmp_ordered("<", most, x), most, x)


@primitive(Vector, FloatPointer)
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return read(builder, address, FLOATS)


@primitive(none, FloatPointer, Vector)
def store(builder: ir.IRBuilder, address: ir.Value, vector: ir.Value) -> None:
    write(builder, vector, address)


@primitive(float32, Vector)
def total(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(fold(builder, builder.fadd, vector), I32(0))


@primitive(float32, Vector)
def largest(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.extract_element(fold(builder, partial(larger, builder), vector), I32(0))


@primitive(Vector, Vector, int64, int64, float32)
def lanes_between(builder: ir.IRBuilder, vector: ir.Value, first: ir.Value, end: ir.Value, rest: ir.Value) -> ir.Value:
    lanes, (first, end) = INTS(list(range(LANES))), (splat(builder, builder.trunc(each, I32)) for each in (first, end))
    kept = builder.and_(builder.icmp_signed(">=", lanes, first), builder.icmp_signed("<", lanes, end))
    return builder.select(kept, vector, splat(builder, rest))


@primitive(types.UniTuple(Vector, 2), Vector, Vector)
def hadamard(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Rotate a block of two vectors. Doing so again undoes it."""
    pair = ir.ArrayType(FLOATS, 2)(ir.Undefined)
    for half, vector in enumerate((builder.fadd(low, high), builder.fsub(low, high))):
        for distance in (1, 2, 4, 8):
            own = builder.fmul(vector, FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)]))
            vector = builder.fadd(own, pick(builder, vector, [lane ^ distance for lane in range(LANES)]))
        pair = builder.insert_value(pair, builder.fmul(vector, constant(FLOATS, (2 * LANES) ** -0.5)), half)
    return pair


@primitive(Vector, Vector)
def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2 ** n times a series in what is left. Arguments are held within 60 of 0, so no product goes subnormal."""
    number, fma = partial(constant, FLOATS), partial(lanewise, builder, "fmuladd")
    x = larger(builder, x, number(-60.0))
    x = builder.select(builder.fcmp_ordered("<", x, number(60.0)), x, number(60.0))
    shifted = fma(x, number(1 / math.log(2)), number(ROUNDER))
    power = builder.fsub(shifted, number(ROUNDER))
    coarse = 355 / 512  # of ln 2, so short that its products are exact
    rest = fma(power, number(coarse - math.log(2)), fma(power, number(-coarse), x))
    series = number(1 / math.factorial(6))
    for degree in reversed(range(6)):
        series = fma(series, rest, number(1 / math.factorial(degree)))
    exponent = builder.shl(builder.bitcast(shifted, INTS), constant(INTS, 23))
    return builder.bitcast(builder.add(builder.bitcast(series, INTS), exponent), FLOATS)
