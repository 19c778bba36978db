"""SIMD vectors for numba kernels: a few float32 values (*lanes*) that stay in the CPU's vector registers.

numba vectorises a loop over a row, but writes its sums back to memory after every row. With these operations a kernel
keeps the sums in registers over all of a node's neighbours. LLVM splits a vector into whichever registers the CPU has.

Each operation is a numba intrinsic. Its Python body sees the arguments' types, and returns a signature and a function
that generates LLVM code from the arguments' values.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_FLOAT = ir.FloatType()
_INT32 = ir.IntType(32)
_STORED_TYPES = {types.float32: _FLOAT, types.uint16: ir.HalfType(), types.int16: ir.IntType(16)}


def lanes_for(width: int) -> int:
    """Returns the length of vector to use on rows of `width` values. It is never more than `width`."""
    if width % 256 == 0 and binding.get_host_cpu_features().get("avx512f"):
        return 256  # half of the 32 registers of AVX-512
    return next(lanes for lanes in (64, 8, 1) if lanes <= width)


class Vector(types.Type):
    """numba's type for a vector of `lanes` float32 values."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector({lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    """Returns a vector with `scalar` in every lane."""
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    in_first_lane = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, ir.VectorType(_INT32, lanes)(None))


def _pointer(context: Any, builder: Any, array_type: Any, arguments: Any, pointee_type: Any) -> Any:
    """Returns a pointer to `array[row, column]`, which are the first three arguments. Bounds are not checked."""
    array_value, row, column = arguments[:3]
    array = context.make_array(array_type)(context, builder, array_value)
    element = cgutils.get_item_pointer(context, builder, array_type, array, [row, column])
    return builder.bitcast(element, pointee_type.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_typing: Any, lanes: Any) -> Any:
    """Returns a vector of zeros. `lanes` must be known when the kernel is compiled."""

    def generate(_context: Any, _builder: Any, _signature: Any, _arguments: Any) -> Any:
        return ir.VectorType(_FLOAT, lanes.literal_value)(None)

    return Vector(lanes.literal_value)(lanes), generate


@intrinsic
def load(_typing: Any, table: Any, row: Any, column: Any, like: Any) -> Any:
    """Returns `table[row, column:]` as a vector as long as the vector `like`, whose values are not used.

    The table holds float32, int16, or float16. numba has no float16, so such a table is passed as uint16.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        stored_type = ir.VectorType(_STORED_TYPES[table.dtype], like.lanes)
        values = builder.load(_pointer(context, builder, table, arguments, stored_type), align=1)
        to_float32 = builder.sitofp if table.dtype == types.int16 else builder.fpext
        return to_float32(values, ir.VectorType(_FLOAT, like.lanes))

    return like(table, types.intp, types.intp, like), generate


@intrinsic
def store(_typing: Any, table: Any, row: Any, column: Any, vector: Any, skipped: Any) -> Any:
    """Writes a vector to `table[row, column:]`, except for its first `skipped` values."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        values, num_skipped = arguments[3:]
        pointer = _pointer(context, builder, table, arguments, values.type)
        first_lane = _broadcast(builder, num_skipped, vector.lanes)
        skips_none = builder.icmp_signed("==", num_skipped, _INT32(0))
        with builder.if_else(skips_none, likely=True) as (whole_vector, part_of_vector):
            with whole_vector:
                builder.store(values, pointer, align=1)
            with part_of_vector:
                lane_numbers = first_lane.type(list(range(vector.lanes)))
                is_skipped = builder.icmp_signed("<", lane_numbers, first_lane)
                old_values = builder.load(pointer, align=1)
                builder.store(builder.select(is_skipped, old_values, values), pointer, align=1)

    return types.void(table, types.intp, types.intp, vector, types.int32), generate


@intrinsic
def add_scaled(_typing: Any, total: Any, factor: Any, vector: Any) -> Any:
    """Returns `total + factor * vector`, by a fused multiply-add where the CPU has one."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        total_value, factor_value, vector_value = arguments
        product = builder.fmul(_broadcast(builder, factor_value, total.lanes), vector_value, flags=["contract"])
        return builder.fadd(total_value, product, flags=["contract"])

    return total(total, types.float32, total), generate


@intrinsic
def maximum(_typing: Any, one: Any, other: Any) -> Any:
    """Returns the element-wise maximum. A NaN wins, so that it is not lost."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        a, b = arguments
        a_is_larger = builder.fcmp_ordered(">=", a, b)
        a_is_nan = builder.fcmp_unordered("uno", a, a)
        return builder.select(builder.or_(a_is_larger, a_is_nan), a, b)

    return one(one, one), generate


@intrinsic
def where_positive(_typing: Any, condition: Any, vector: Any) -> Any:
    """Returns `vector` where `condition` is above zero, and zero elsewhere."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        condition_value, vector_value = arguments
        zero = condition_value.type(None)
        return builder.select(builder.fcmp_ordered(">", condition_value, zero), vector_value, zero)

    return condition(condition, condition), generate


@intrinsic
def prefetch(_typing: Any, table: Any, row: Any, column: Any) -> Any:
    """Asks the CPU to start loading the cache line of `table[row, column]`, which may be out of bounds."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, table, arguments, ir.IntType(8))
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], function_type)
        builder.call(function, [pointer, _INT32(0), _INT32(2), _INT32(1)])  # for reading, into the L2 cache, as data

    return types.void(table, types.intp, types.intp), generate
