"""All that differs between instruction sets: the integer dot products, a table of bytes, and float16.

The choice follows Numba's own target, so NUMBA_CPU_NAME and NUMBA_CPU_FEATURES force it.
Every instruction set gives the same integers.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils, config
from numba.core.registry import cpu_target

from bypath.backends.cpu.sizes import LANES

NON_TEMPORAL = 4  # as a level of the cache: for what is read once, and should push nothing else out
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # from Linux's headers

I8, I16, I32, I64, FLOAT = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(FLOAT, LANES)
HALVES = ir.VectorType(I16, LANES)  # float16, held as integers
SHORTS, BYTES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I8, 4 * LANES)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def lanewise(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    """One of LLVM's float intrinsics, such as fabs or fmuladd."""
    vector = arguments[0].type
    return call(builder, f"llvm.{name}.v{vector.count}f32", vector, *arguments)


def pick(builder: ir.IRBuilder, vector: ir.Value, lanes: Sequence[int], second: ir.Value | None = None) -> ir.Value:
    return builder.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(lanes))(list(lanes)))


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = LANES) -> ir.Value:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
    return pick(builder, single, [0] * lanes)


def constant(vector: ir.VectorType, value: float) -> ir.Constant:
    return vector([value] * vector.count)


def larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def prefetch(builder: ir.IRBuilder, address: ir.Value, offset: ir.Value, level: int = 1) -> None:
    """Into a level of the cache. Any address will do: a prefetch neither faults nor makes a page resident."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.gep(address, [offset]), I32(0), I32(4 - level), I32(1))


def _in_registers(builder: ir.IRBuilder, count: int, name: str, result: ir.VectorType, *vectors: ir.Value) -> ir.Value:
    """Apply a machine instruction to each of the `count` registers that a 64-byte vector takes."""
    kind, parts = ir.VectorType(result.element, result.count // count), (_split(builder, v, count) for v in vectors)
    return joined(builder, [call(builder, name, kind, *arguments) for arguments in zip(*parts)])


def _in_order(builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
    """Pin AVX2 sums here with empty assembly. LLVM would put all the products before the adds, and spill them."""
    parts = _split(builder, sums, 2)
    return joined(builder, [builder.asm(ir.FunctionType(v.type, [v.type]), "", "=x,0", [v], True) for v in parts])


def _split(builder: ir.IRBuilder, vector: ir.Value, count: int) -> list[ir.Value]:
    size = vector.type.count // count
    return [pick(builder, vector, range(first, first + size)) for first in range(0, count * size, size)]


def joined(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    while len(parts) > 1:
        parts = [pick(builder, a, range(2 * a.type.count), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


@dataclass(frozen=True)
class Plain:
    """A block's 16 sums: `start`, then `add` for each four columns, then `finish`."""

    name: str
    registers: int  # that one vector takes
    has_float16: bool = True
    features: str = ""  # that a function must ask for, since Numba's target may lack them

    def with_wide_sums(self) -> "Plain":
        """The form for weights whose half blocks may pass what 16 bits can sum."""
        return self

    def correction(self, builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
        """One 32-bit word for `start`, from the two sums that cancel the weights' zero point in each half block."""
        return builder.add(*(builder.extract_element(halves, I32(half)) for half in range(2)))

    def start(self, builder: ir.IRBuilder, correction: ir.Value) -> ir.Value:
        return splat(builder, correction)

    def add(
        self, builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value, zero_point: int
    ) -> ir.Value:
        """Each lane gains the product of four unsigned `weights` and four signed `inputs`."""
        wide = ir.VectorType(I16, BYTES.count)
        products = builder.mul(builder.zext(weights, wide), builder.sext(inputs, wide))
        words = [
            builder.bitcast(
                pick(builder, products, [4 * lane + half + i for lane in range(LANES) for i in (0, 1)]), INTS
            )
            for half in (0, 2)
        ]
        for word in words:
            for top in (word, builder.shl(word, constant(INTS, 16))):
                sums = builder.add(sums, builder.ashr(top, constant(INTS, 16)))
        return sums

    def finish(self, builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return sums

    def cancel(self, builder: ir.IRBuilder, sums: ir.Value, correction: ir.Value) -> ir.Value:
        """Take the zero point out of finished sums, if `start` was not given the correction."""
        return builder.add(sums, correction)

    def add_pairs(self, builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        """Each lane gains the product of two pairs of signed 16-bit integers."""
        wide = ir.VectorType(I32, SHORTS.count)
        products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
        return builder.add(sums, builder.add(*(pick(builder, products, range(at, wide.count, 2)) for at in (0, 1))))

    def look_up(self, builder: ir.IRBuilder, table: Sequence[int], codes: ir.Value) -> ir.Value:
        """Each byte, from 0 to 15, becomes that entry of the table."""
        found = constant(BYTES, table[0])
        for code, entry in enumerate(table[1:], 1):
            found = builder.select(
                builder.icmp_signed("==", codes, constant(BYTES, code)), constant(BYTES, entry), found
            )
        return found

    def widen(self, builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
        """float16, given as 16-bit integers, to float32."""
        if self.has_float16:
            return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        # Without hardware LLVM would call a runtime library that Numba does not link.
        moved = builder.and_(builder.shl(builder.sext(bits, INTS), constant(INTS, 13)), constant(INTS, 0x8FFFE000))
        return builder.fmul(builder.bitcast(moved, FLOATS), constant(FLOATS, 2.0**112))


class X86(Plain):
    def add_pairs(self, builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return _in_order(builder, builder.add(sums, _in_registers(builder, 2, "llvm.x86.avx2.pmadd.wd", INTS, a, b)))

    def look_up(self, builder: ir.IRBuilder, table: Sequence[int], codes: ir.Value) -> ir.Value:
        name = "llvm.x86.avx512.pshuf.b.512" if self.registers == 1 else "llvm.x86.avx2.pshuf.b"
        return _in_registers(builder, self.registers, name, BYTES, BYTES([*table] * 4), codes)


class Avx2(X86):
    """Sums stay in 16 bits for a block, which halves the multiplies. They may wrap; `sizes` bounds where they end."""

    def with_wide_sums(self) -> Plain:
        return WideAvx2(self.name, self.registers)

    def correction(self, builder: ir.IRBuilder, halves: ir.Value) -> ir.Value:
        return builder.bitcast(builder.trunc(halves, ir.VectorType(I16, 2)), I32)

    def start(self, builder: ir.IRBuilder, correction: ir.Value) -> ir.Value:
        return builder.bitcast(splat(builder, correction), SHORTS)

    def add(
        self, builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value, zero_point: int
    ) -> ir.Value:
        pairs = _in_registers(builder, 2, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, weights, inputs)
        return _in_order(builder, builder.add(sums, pairs))

    def finish(self, builder: ir.IRBuilder, sums: ir.Value) -> ir.Value:
        return _in_registers(builder, 2, "llvm.x86.avx2.pmadd.wd", INTS, sums, constant(SHORTS, 1))


class WideAvx2(X86):
    def add(
        self, builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value, zero_point: int
    ) -> ir.Value:
        pairs = _in_registers(builder, 2, "llvm.x86.avx2.pmadd.ub.sw", SHORTS, weights, inputs)
        fours = _in_registers(builder, 2, "llvm.x86.avx2.pmadd.wd", INTS, pairs, constant(SHORTS, 1))
        return _in_order(builder, builder.add(sums, fours))


class Vnni(X86):
    def add(
        self, builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value, zero_point: int
    ) -> ir.Value:
        # LLVM 22 takes these as bytes, and upgrades this older spelling when it reads the module.
        words = (builder.bitcast(weights, INTS), builder.bitcast(inputs, INTS))
        name = f"llvm.x86.avx512.vpdpbusd.{512 // self.registers}"
        return _in_registers(builder, self.registers, name, INTS, sums, *words)

    def add_pairs(self, builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        name = f"llvm.x86.avx512.vpdpwssd.{512 // self.registers}"
        return _in_registers(
            builder, self.registers, name, INTS, sums, *(builder.bitcast(each, INTS) for each in (a, b))
        )


class ArmDot(Plain):
    """`sdot` takes signed weights, so their zero point comes off first and nothing is left to cancel."""

    def start(self, builder: ir.IRBuilder, correction: ir.Value) -> ir.Value:
        return constant(INTS, 0)

    def cancel(self, builder: ir.IRBuilder, sums: ir.Value, correction: ir.Value) -> ir.Value:
        return sums

    def add(
        self, builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, inputs: ir.Value, zero_point: int
    ) -> ir.Value:
        signed = builder.add(weights, constant(BYTES, -zero_point))
        return _in_registers(builder, 4, "llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, sums, signed, inputs)

    def look_up(self, builder: ir.IRBuilder, table: Sequence[int], codes: ir.Value) -> ir.Value:
        return _in_registers(builder, 4, "llvm.aarch64.neon.tbl1.v16i8", BYTES, BYTES([*table] * 4), codes)


def host_features(triple: str, features: str) -> str:
    """LLVM does not report Arm Linux's dot product, so the kernel is asked, unless the user has set the target."""
    if triple.startswith("aarch64") and "linux" in triple and config.CPU_FEATURES is None:
        return features + ",+dotprod" * bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    return features


def choose(triple: str, features: str) -> Plain:
    have = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if triple.startswith(("aarch64", "arm64")):
        # LLVM lists no features on Apple's chips, all of which have the dot product.
        has_dot = "dotprod" in have or "apple" in triple
        return ArmDot("arm-dot", 4, features="+neon,+dotprod") if has_dot else Plain("plain", 4)
    if not {"avx2", "f16c"} <= have:
        return Plain("plain", 4, has_float16="f16c" in have)
    if {"avx512vnni", "avx512bw"} <= have:
        return Vnni("avx512-vnni", 1)
    return Vnni("avx-vnni", 2) if "avxvnni" in have else Avx2("avx2", 2)


TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, CPU name, features
ISA = choose(TARGET[0], host_features(TARGET[0], TARGET[2]))
