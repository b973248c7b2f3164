"""C-like pointers and structs for Numba. They carry no reference counts, so one address gives a thread the whole step.

`pointer + n` and `pointer[n]` count items. A struct value is a pointer too: `struct[n]` is its nth neighbour.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_jitable,
    register_model,
    type_callable,
)
from numba.np.numpy_support import as_dtype

from bypath.backends.cpu.kernels.isa import I8, I64, prefetch

Address = Any  # a Pointer or a Struct, inside a kernel
ADDRESS = I8.as_pointer()

OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Any:
    """Make a function callable from other kernels. Unlike `njit`, this compiles no copy for each constant argument."""
    return register_jitable(**OPTIONS)(function)


def primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM IR, callable from kernels with these types."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            return emit(builder, *cgutils.unpack_tuple(builder, values[0])) or context.get_dummy_value()

        def typer(typing_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return decorate


class Pointer(types.Type):
    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Pointer[{item}]")


class Struct(types.Type):
    """`dtype` is the same layout for NumPy, with addresses as integers."""

    def __init__(self, name: str, /, **fields: Any) -> None:
        self.fields = fields
        stored = {
            key: np.int64 if isinstance(kind, Pointer | Struct) else as_dtype(kind) for key, kind in fields.items()
        }
        self.dtype = np.dtype(list(stored.items()), align=True)
        self.offsets = {key: field[1] for key, field in dict(self.dtype.fields or ()).items()}
        super().__init__(name)


BytePointer, FloatPointer, IntPointer = Pointer(types.int8), Pointer(types.float32), Pointer(types.int64)


@register_model(Pointer)
@register_model(Struct)
class _AddressModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ADDRESS)


def typed(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, offset: ir.Value | int = 0) -> ir.Value:
    """A pointer to `kind`, `offset` bytes past `address`."""
    moved = builder.gep(address, [I64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, kind.as_pointer())


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type, offset: ir.Value | int = 0) -> ir.Value:
    return builder.load(typed(builder, address, kind, offset), align=1)


def write(builder: ir.IRBuilder, value: ir.Value, address: ir.Value, offset: ir.Value | int = 0) -> None:
    builder.store(value, typed(builder, address, value.type, offset), align=1)


def _field(context: Any, builder: ir.IRBuilder, struct: Struct, address: ir.Value, name: str) -> ir.Value:
    return typed(builder, address, context.get_value_type(struct.fields[name]), struct.offsets[name])


@infer_getattr
class _Fields(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> Any:
        return struct.fields.get(name)


@lower_getattr_generic(Struct)
def _get_field(context: Any, builder: ir.IRBuilder, struct: Struct, address: ir.Value, name: str) -> ir.Value:
    return builder.load(_field(context, builder, struct, address, name))


@lower_setattr_generic(Struct)
def _set_field(context: Any, builder: ir.IRBuilder, signature: Any, values: Any, name: str) -> None:
    struct, kind = signature.args
    builder.store(
        context.cast(builder, values[1], kind, struct.fields[name]), _field(context, builder, struct, values[0], name)
    )


def _moved(builder: ir.IRBuilder, kind: Pointer | Struct, address: ir.Value, count: ir.Value) -> ir.Value:
    size = kind.dtype.itemsize if isinstance(kind, Struct) else kind.item.bitwidth // 8
    return builder.gep(address, [builder.mul(count, I64(size))])


def _item(context: Any, builder: ir.IRBuilder, pointer: Pointer, address: ir.Value, index: ir.Value) -> ir.Value:
    return typed(builder, _moved(builder, pointer, address, index), context.get_value_type(pointer.item))


@type_callable(operator.add)
def _type_add(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, Pointer) else None


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda kind, index: kind if isinstance(kind, Struct) else kind.item if isinstance(kind, Pointer) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda pointer, index, value: types.none if isinstance(pointer, Pointer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
@lower_builtin(operator.getitem, Struct, types.Integer)
def _add(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return _moved(builder, signature.args[0], *values)


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get_item(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.load(_item(context, builder, signature.args[0], *values))


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _set_item(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    pointer, _, kind = signature.args
    builder.store(context.cast(builder, values[2], kind, pointer.item), _item(context, builder, pointer, *values[:2]))
    return context.get_dummy_value()


@lower_builtin(operator.is_, Struct, Struct)
def _is(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
    return builder.icmp_unsigned("==", *values)


def struct_at(struct: Struct) -> Any:
    """A kernel that takes an address for that of this struct."""
    return primitive(struct, BytePointer)(lambda builder, address: address)


as_bytes = primitive(BytePointer, FloatPointer)(lambda builder, address: address)
bytes_at = primitive(BytePointer, types.int64)(lambda builder, address: builder.inttoptr(address, ADDRESS))
as_floats = primitive(FloatPointer, BytePointer)(lambda builder, address: address)
read_soon = primitive(types.none, BytePointer, types.int64)(prefetch)  # an address, and the bytes ahead of it
