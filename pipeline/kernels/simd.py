"""Vectors for numba kernels: a few float32 values that stay in the CPU's vector registers.

numba vectorises a loop over a row, but writes its sums back to memory after every row. With these operations a kernel
keeps them in registers over all of a node's neighbours. LLVM splits a vector into whichever registers the CPU has.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FLOAT, _INT32 = ir.FloatType(), ir.IntType(32)


def lanes_for(width: int) -> int:
    """Returns the length of vector to use on rows of `width` values. It is never more than `width`."""
    if width % 256 == 0 and binding.get_host_cpu_features().get("avx512f"):  # half of its 32 registers
        return 256
    return next(lanes for lanes in (64, 8, 1) if lanes <= width)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_INT32, lanes)(None))


def _pointer(context: Any, builder: Any, array_type: Any, arguments: Any, kind: Any) -> Any:
    """Returns a pointer to a value of `kind` at (array, row, column), with no check of the bounds."""
    array = context.make_array(array_type)(context, builder, arguments[0])
    element = cgutils.get_item_pointer(context, builder, array_type, array, arguments[1:3])
    return builder.bitcast(element, kind.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_typing: Any, lanes: Any) -> Any:
    """Returns a vector of zeros. `lanes` must be known when the kernel is compiled."""
    return Vector(lanes.literal_value)(lanes), lambda *_: ir.VectorType(_FLOAT, lanes.literal_value)(None)


@intrinsic
def load(_typing: Any, table: Any, row: Any, column: Any, like: Any) -> Any:
    """Returns `table[row, column:]` as a vector as long as `like`.

    The table holds float32, int16, or float16. numba has no float16, so such a table is passed as uint16.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        stored = {types.float32: _FLOAT, types.uint16: ir.HalfType(), types.int16: ir.IntType(16)}[table.dtype]
        values = builder.load(_pointer(context, builder, table, arguments, ir.VectorType(stored, like.lanes)), align=1)
        widen = builder.sitofp if table.dtype == types.int16 else builder.fpext
        return widen(values, arguments[3].type)

    return like(table, types.intp, types.intp, like), generate


@intrinsic
def store(_typing: Any, table: Any, row: Any, column: Any, vector: Any, skipped: Any) -> Any:
    """Writes a vector to `table[row, column:]`, but for its first `skipped` values."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values, lanes = arguments[3], vector.lanes
        pointer, first = _pointer(context, builder, table, arguments, values.type), _splat(builder, arguments[4], lanes)
        with builder.if_else(builder.icmp_signed("==", arguments[4], _INT32(0)), likely=True) as (whole, part):
            with whole:
                builder.store(values, pointer, align=1)
            with part:
                kept = builder.icmp_signed("<", first.type(list(range(lanes))), first)
                builder.store(builder.select(kept, builder.load(pointer, align=1), values), pointer, align=1)

    return types.void(table, types.intp, types.intp, vector, types.int32), generate


@intrinsic
def add_scaled(_typing: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Returns `total + factor * vector`, by a fused multiply-add where the CPU has one."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        product = builder.fmul(_splat(builder, arguments[1], total.lanes), arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return total(total, types.float32, total), generate


@intrinsic
def maximum(_typing: Any, one: Any, other: Any) -> Any:
    """Returns the larger of each pair of values. A NaN wins, so that it is not lost."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        a, b = arguments
        return builder.select(builder.or_(builder.fcmp_ordered(">=", a, b), builder.fcmp_unordered("uno", a, a)), a, b)

    return one(one, one), generate


@intrinsic
def where_positive(_typing: Any, test: Any, vector: Any) -> Any:
    """Returns `vector` where `test` is above zero, and zero elsewhere."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        zero = arguments[0].type(None)
        return builder.select(builder.fcmp_ordered(">", arguments[0], zero), arguments[1], zero)

    return test(test, test), generate


@intrinsic
def prefetch(_typing: Any, table: Any, row: Any, column: Any) -> Any:
    """Asks the CPU to start loading the cache line of `table[row, column]`. That place need not exist."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, table, arguments, ir.IntType(8))
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # for reading, into the second level

    return types.void(table, types.intp, types.intp), generate
