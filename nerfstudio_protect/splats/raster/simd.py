"""A numba type for vectors of 16 float32 lanes, so that kernels do not depend on auto-vectorization.

LLVM maps a vector to one AVX-512, two AVX2 or four NEON registers. Arithmetic broadcasts scalars. Comparisons return a
mask for `where` and `any_lane`. No function checks array bounds.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import lower_builtin, models, register_model, type_callable

Lanes = Any
"""Type annotation of a vector in kernels."""

LANE_COUNT = 16

_INT = ir.IntType(32)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
_INT_VECTOR = ir.VectorType(_INT, LANE_COUNT)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for inlining into kernels, without a Python wrapper."""
    options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba.extending.intrinsic
"""numba's decorator for a function that maps argument types to a signature and a code generator."""


class _Vector(types.Type):
    def __init__(self, bits: int) -> None:
        super().__init__(name=f"Lanes{bits}")
        self.bits = bits


_lanes, _mask = _Vector(32), _Vector(1)


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(
            manager, vector, _FLOAT_VECTOR if vector == _lanes else ir.VectorType(ir.IntType(1), LANE_COUNT)
        )


def _shuffle_lanes(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(_INT_VECTOR, lane_indices))


def _broadcast_arguments(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return `arguments` with each scalar broadcast to all lanes."""
    vectors = []
    for value_type, value in zip(signature.args, arguments, strict=True):
        if not isinstance(value_type, _Vector):
            number = context.cast(builder, value, value_type, types.float32)
            value = builder.insert_element(ir.Constant(_FLOAT_VECTOR, None), number, _INT(0))
            value = _shuffle_lanes(builder, value, value, [0] * LANE_COUNT)
        vectors.append(value)
    return vectors


def _define_operator(function: Any, result: _Vector, emit_ir: Callable[..., Any]) -> None:
    def infer_type(left: Any, right: Any) -> _Vector | None:
        return result if isinstance(left, _Vector) or isinstance(right, _Vector) else None

    type_callable(function)(lambda context: infer_type)
    for operand_types in ((_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector)):
        lower_builtin(function, *operand_types)(lambda *call: emit_ir(call[1], *_broadcast_arguments(*call)))


for _name, _opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _define_operator(
            getattr(operator, _prefix + _name),
            _lanes,
            lambda builder, a, b, opcode=_opcode: getattr(builder, opcode)(a, b, flags=["contract"]),
        )
_define_operator(operator.lt, _mask, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_define_operator(operator.gt, _mask, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_define_operator(operator.and_, _mask, lambda builder, a, b: builder.and_(a, b))


def _define_llvm_intrinsic(name: str) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value_type = ir.FunctionType(_FLOAT_VECTOR, [_FLOAT_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, value_type, f"llvm.{name}.v{LANE_COUNT}f32"), arguments
        )

    return intrinsic(lambda typing_context, value: (_lanes(value), emit_ir))


sqrt, floor, ceil, absolute = map(_define_llvm_intrinsic, ("sqrt", "floor", "ceil", "fabs"))


@intrinsic
def broadcast(typing_context: Any, number: Any) -> Any:
    return _lanes(number), lambda *call: _broadcast_arguments(*call)[0]


@intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    return _lanes(), lambda *call: ir.Constant(_FLOAT_VECTOR, [float(lane) for lane in range(LANE_COUNT)])


@intrinsic
def where(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    return _lanes(mask, if_true, if_false), lambda *call: call[1].select(*_broadcast_arguments(*call))


@intrinsic
def any_lane(typing_context: Any, mask: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(mask), emit_ir


@intrinsic
def sum_lanes(typing_context: Any, values: Any) -> Any:
    """Return a vector whose lane i is the sum of the lanes of `values[i]`, for a tuple of up to 16 vectors."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vectors = cgutils.unpack_tuple(builder, arguments[0])
        vectors += [ir.Constant(_FLOAT_VECTOR, None)] * (LANE_COUNT - len(vectors))
        even_lanes, odd_lanes = (list(range(start, 2 * LANE_COUNT, 2)) for start in (0, 1))
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [
                builder.fadd(_shuffle_lanes(builder, *pair, even_lanes), _shuffle_lanes(builder, *pair, odd_lanes))
                for pair in pairs
            ]
        return vectors[0]

    return _lanes(values), emit_ir


def _get_element_pointer(context: Any, builder: Any, value_type: Any, table: Any, row: Any, column: Any) -> Any:
    array = context.make_array(value_type)(context, builder, table)
    return cgutils.get_item_pointer(context, builder, value_type, array, [row, column])


def _get_row_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    pointer = _get_element_pointer(context, builder, signature.args[0], arguments[0], row, row.type(0))
    return builder.bitcast(pointer, _FLOAT_VECTOR.as_pointer())


def _get_column_pointers(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    rows = cgutils.unpack_tuple(builder, arguments[1])
    column = context.cast(builder, arguments[2], signature.args[2], types.intp)
    return [_get_element_pointer(context, builder, signature.args[0], arguments[0], row, column) for row in rows]


@intrinsic
def load(typing_context: Any, table: Any, row: Any) -> Any:
    """Load `row` of a C-contiguous float32 `table` with 16 columns."""
    return _lanes(table, row), lambda *call: call[1].load(_get_row_pointer(*call), align=4, typ=_FLOAT_VECTOR)


@intrinsic
def store(typing_context: Any, table: Any, row: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_row_pointer(context, builder, signature, arguments), align=4)

    return types.void(table, row, value), emit_ir


@intrinsic
def _prefetch_address(typing_context: Any, table: Any, row: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = builder.bitcast(_get_row_pointer(context, builder, signature, arguments), cgutils.voidptr_t)
        value_type = ir.FunctionType(ir.VoidType(), [address.type, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
        builder.call(function, [address, _INT(0), _INT(3), _INT(1)])

    return types.void(table, row), emit_ir


@jit_inline
def prefetch_row(table: Any, rows: Any, index: int) -> None:
    """Prefetch the row of `table` that a loop over `rows` reads 12 iterations after `index`."""
    _prefetch_address(table, rows[min(index + 12, len(rows) - 1)])


@intrinsic
def load_row_indices(typing_context: Any, rows: Any, start: Any) -> Any:
    """Return `rows[start : start + 16]` as a tuple, padded with the last element of the int64 array `rows`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(rows)(context, builder, arguments[0])
        last_index = builder.sub(array.nitems, array.nitems.type(1))
        indices = [builder.add(arguments[1], last_index.type(lane)) for lane in range(LANE_COUNT)]
        indices = [builder.select(builder.icmp_signed("<", index, last_index), index, last_index) for index in indices]
        pointers = [cgutils.get_item_pointer(context, builder, rows, array, [index]) for index in indices]
        return context.make_tuple(builder, signature.return_type, [builder.load(pointer) for pointer in pointers])

    return types.UniTuple(types.int64, LANE_COUNT)(rows, types.intp), emit_ir


@intrinsic
def gather(typing_context: Any, table: Any, rows: Any, column: Any) -> Any:
    """Load `column` of a float32 `table` at the 16 indices in `rows`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.Constant(_FLOAT_VECTOR, None)
        for lane, pointer in enumerate(_get_column_pointers(context, builder, signature, arguments)):
            vector = builder.insert_element(vector, builder.load(pointer), _INT(lane))
        return vector

    return _lanes(table, rows, column), emit_ir


@intrinsic
def scatter(typing_context: Any, table: Any, rows: Any, column: Any, value: Any) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for lane, pointer in enumerate(_get_column_pointers(context, builder, signature, arguments)):
            builder.store(builder.extract_element(arguments[3], _INT(lane)), pointer)

    return types.void(table, rows, column, value), emit_ir


@intrinsic
def _shift_into_exponent(typing_context: Any, value: Any) -> Any:
    """Return the floats whose exponent fields are the low bits of `value`."""

    def emit_ir(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        shifted_bits = builder.shl(
            builder.bitcast(arguments[0], _INT_VECTOR), ir.Constant(_INT_VECTOR, [23] * LANE_COUNT)
        )
        return builder.bitcast(shifted_bits, _FLOAT_VECTOR)

    return _lanes(value), emit_ir


@jit_inline
def clip(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Clamp `value` to [`low`, `high`], propagating NaN."""
    value = where(value < low, low, value)
    return where(value > high, high, value)


@jit_inline
def exp(value: Lanes) -> Lanes:
    """Approximate exp with a relative error of 4e-6, saturating at 2 ** ±80 to avoid subnormals and infinities."""
    power = clip(value * math.log2(math.e), -80.0, 80.0)
    rounding_constant = 1.5 * 2**23 + 127  # Addition leaves the biased, rounded exponent in the low bits.
    rounded_power = power + rounding_constant
    x = power - (rounded_power - rounding_constant)
    series = 1.0 + x * (0.69314697 + x * (0.24022120 + x * (0.05550713 + x * (0.00967554 + x * 0.00132765))))
    return series * _shift_into_exponent(rounded_power)
