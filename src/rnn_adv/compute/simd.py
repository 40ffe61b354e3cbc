"""Fixed-width vectors for Numba kernels.

Numba's own vectoriser keeps sums in memory; these values stay in registers. LLVM splits a vector over
whatever registers the processor has, and each lane is computed alone, so the width never changes a result.
Nothing here checks bounds. Vector loads and stores need the matrix's last axis to be contiguous.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from rnn_adv.compute.jit import define_intrinsic


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(name=f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _emit_address(
    context: Any, builder: Any, signature: Any, values: Any, pointee: Any, contiguous: bool = True
) -> Any:
    matrix_model = context.data_model_manager[signature.args[0]]
    data, strides = (matrix_model.get(builder, values[0], member) for member in ("data", "strides"))
    row, column = (context.cast(builder, values[i], signature.args[i], types.intp) for i in (1, 2))
    column_stride = (
        column.type(signature.args[0].dtype.bitwidth // 8) if contiguous else builder.extract_value(strides, 1)
    )
    offset = builder.add(builder.mul(row, builder.extract_value(strides, 0)), builder.mul(column, column_stride))
    start = builder.bitcast(data, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [offset]), context.get_value_type(pointee).as_pointer())


def _emit_call(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    empty = context.get_value_type(vector)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, value_type, vector.dtype), cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, vector.lanes)(None))


def _define_lanewise(argument_types: tuple[Any, ...], emit_operation: Callable[..., Any], result: Any = None) -> Any:
    """Return the signature and code generator of an operation whose scalar arguments are broadcast to every lane."""
    vector = next(value_type for value_type in argument_types if isinstance(value_type, Vector))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_operation(
            builder,
            *(_emit_broadcast(context, builder, v, k, vector) for v, k in zip(values, argument_types, strict=True)),
        )

    return (result or vector)(*argument_types), generate_code


@define_intrinsic
def load_vector(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """`matrix[row, column : column + lanes]`; `lanes` is a constant."""
    vector = Vector(matrix.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, values, vector), align=4)

    return vector(matrix, row, column, lanes), generate_code


@define_intrinsic
def store_vector(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _emit_address(context, builder, signature, values, vector), align=4)

    return (types.void(matrix, row, column, vector), generate_code) if vector.dtype == matrix.dtype else None


@define_intrinsic
def add_to_vector(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """`matrix[row, column : column + lanes] += vector`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, vector)
        builder.store(builder.fadd(builder.load(address, align=4), values[3]), address, align=4)

    return (types.void(matrix, row, column, vector), generate_code) if vector.dtype == matrix.dtype else None


@define_intrinsic
def load_scalar(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, without the test for negative indices."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_emit_address(context, builder, signature, values, matrix.dtype, contiguous=False))

    return matrix.dtype(matrix, row, column), generate_code


@define_intrinsic
def store_scalar(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column] = value`, without the test for negative indices."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, matrix.dtype, contiguous=False)
        builder.store(context.cast(builder, values[3], value, matrix.dtype), address)

    return types.void(matrix, row, column, value), generate_code


def _emit_row_access(context: Any, builder: Any, signature: Any, values: Any, vector: Vector, stored: Any) -> Any:
    """Load a vector or, if `stored` is one, store it. Only at the end of a row is the access masked, which is slow."""
    address, value_type = _emit_address(context, builder, signature, values, vector), context.get_value_type(vector)
    width = builder.extract_value(context.data_model_manager[signature.args[0]].get(builder, values[0], "shape"), 1)
    remaining = builder.sub(width, context.cast(builder, values[2], signature.args[2], types.intp))
    result = cgutils.alloca_once(builder, value_type)
    with builder.if_else(builder.icmp_signed(">=", remaining, width.type(vector.lanes)), likely=True) as (
        full,
        partial,
    ):
        with full:
            builder.store(stored or builder.load(address, align=4), address if stored else result, align=4)
        with partial:
            limits = _emit_broadcast(context, builder, remaining, types.intp, Vector(types.int32, vector.lanes))
            mask, alignment = builder.icmp_signed(">", limits, limits.type([*range(vector.lanes)])), cgutils.int32_t(4)
            name = f"v{vector.lanes}{value_type.element.intrinsic_name}.p0"
            if stored:
                _emit_call(builder, f"llvm.masked.store.{name}", ir.VoidType(), stored, address, alignment, mask)
            else:
                arguments = (address, alignment, mask, value_type(None))
                builder.store(_emit_call(builder, f"llvm.masked.load.{name}", value_type, *arguments), result)
    return None if stored else builder.load(result)


@define_intrinsic
def load_clipped(_: Any, matrix: Any, row: Any, column: Any, lanes: Any) -> Any:
    """Like `load_vector`, with zeros in the lanes past the end of the row."""
    vector = Vector(matrix.dtype, lanes.literal_value)

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_row_access(context, builder, signature, values, vector, None)

    return vector(matrix, row, column, lanes), generate_code


@define_intrinsic
def store_clipped(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    """Like `store_vector`, without the lanes past the end of the row."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _emit_row_access(context, builder, signature, values, vector, values[3])

    return (types.void(matrix, row, column, vector), generate_code) if vector.dtype == matrix.dtype else None


@define_intrinsic
def copy_row(_: Any, source: Any, source_row: Any, target: Any, target_row: Any) -> Any:
    """`target[target_row] = source[source_row, : target.shape[1]]`, for rows that do not overlap."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        zero = cgutils.intp_t(0)
        source_address, target_address = (
            _emit_address(context, builder, types.void(*parts, types.intp), [*part_values, zero], types.uint8, False)
            for parts, part_values in ((signature.args[:2], values[:2]), (signature.args[2:], values[2:]))
        )
        shape, size = (context.data_model_manager[target].get(builder, values[2], key) for key in ("shape", "itemsize"))
        cgutils.raw_memcpy(builder, target_address, source_address, builder.extract_value(shape, 1), size)

    return (types.void(source, source_row, target, target_row), generate_code) if source.dtype == target.dtype else None


@define_intrinsic
def broadcast_like(_: Any, like: Any, value: Any) -> Any:
    return _define_lanewise((like, value), lambda builder, like, value: value)


@define_intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once where the processor can."""

    def emit_operation(builder: Any, *values: Any) -> Any:
        value_type = values[0].type
        name = f"llvm.fmuladd.v{value_type.count}{value_type.element.intrinsic_name}"
        return _emit_call(builder, name, value_type, *values)

    return _define_lanewise((a, b, c), emit_operation)


@define_intrinsic
def select_greater(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `a > b`, `otherwise` in the rest."""
    return _define_lanewise(
        (a, b, then, otherwise), lambda ops, a, b, x, y: ops.select(ops.fcmp_ordered(">", a, b), x, y)
    )


@define_intrinsic
def select_equal(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `a == b`, `otherwise` in the rest."""
    return _define_lanewise(
        (a, b, then, otherwise), lambda ops, a, b, x, y: ops.select(ops.fcmp_ordered("==", a, b), x, y)
    )


@define_intrinsic
def max_lanes(_: Any, a: Any, b: Any) -> Any:
    """The lane-wise maximum; a NaN in `b` propagates."""
    return _define_lanewise((a, b), lambda ops, a, b: ops.select(ops.fcmp_ordered(">", a, b), a, b))


@define_intrinsic
def min_lanes(_: Any, a: Any, b: Any) -> Any:
    """The lane-wise minimum; a NaN in `b` propagates."""
    return _define_lanewise((a, b), lambda ops, a, b: ops.select(ops.fcmp_ordered("<", a, b), a, b))


def _emit_bitmask(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), ir.IntType(64))


@define_intrinsic
def mask_unequal(_: Any, a: Any, b: Any) -> Any:
    """An integer whose bit `i` says that lane `i` differs."""
    return _define_lanewise((a, b), lambda ops, a, b: _emit_bitmask(ops, ops.fcmp_unordered("!=", a, b)), types.int64)


@define_intrinsic
def mask_greater(_: Any, a: Any, b: Any) -> Any:
    return _define_lanewise((a, b), lambda ops, a, b: _emit_bitmask(ops, ops.fcmp_ordered(">", a, b)), types.int64)


@define_intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, ops, signature, values: ops.cttz(values[0], cgutils.true_bit)


def _define_reduction(vector: Vector, combine: Callable[..., Any]) -> Any:
    def emit_operation(builder: Any, value: Any) -> Any:
        while (half := value.type.count // 2) >= 1:
            masks = (ir.VectorType(cgutils.int32_t, half)(list(range(offset, offset + half))) for offset in (0, half))
            value = combine(builder, *(builder.shuffle_vector(value, value, mask) for mask in masks))
        return builder.extract_element(value, cgutils.int32_t(0))

    return _define_lanewise((vector,), emit_operation, vector.dtype)


@define_intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    return _define_reduction(vector, lambda ops, a, b: ops.fadd(a, b))


@define_intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    return _define_reduction(vector, lambda ops, a, b: ops.select(ops.fcmp_ordered(">", a, b), a, b))


def _define_operator(operation: Any, instruction: str) -> None:
    """Unlike with `overload`, no function is compiled for each pair of operand types."""

    @type_callable(operation)
    def create_typer(_: Any) -> Any:
        return lambda a, b: a if isinstance(a, Vector) else b if isinstance(b, Vector) else None

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit = _define_lanewise(signature.args, lambda ops, a, b: getattr(ops, instruction)(a, b))[1]
        return emit(context, builder, signature, values)

    for operand_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *operand_types)(generate_code)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)
