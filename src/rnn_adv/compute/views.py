"""Matrix views for kernels, without bounds checks or reference counts.

NumPy's slicing and `reshape` compile slowly, and give each memory layout its own type and so each callee another
specialization. These views all have one type. The array that they refer to must outlive them.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from rnn_adv.compute.jit import define_intrinsic


def _define_view(array: Any, bounds: tuple[Any, ...], compute_geometry: Any) -> Any:
    """`compute_geometry(builder, strides, *bounds)` returns the view's offset in bytes, its shape and its strides."""
    view_type = types.Array(array.dtype, 2, "A")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        model, view_model = context.data_model_manager[array], context.data_model_manager[view_type]
        data, strides, item_size = (model.get(builder, values[0], name) for name in ("data", "strides", "itemsize"))
        offset, shape, strides = compute_geometry(builder, cgutils.unpack_tuple(builder, strides), *values[1:])
        members = {
            "nitems": builder.mul(*shape),
            "itemsize": item_size,
            "data": builder.bitcast(builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset]), data.type),
            "shape": cgutils.pack_array(builder, shape),
            "strides": cgutils.pack_array(builder, strides),
        }
        view = context.get_constant_null(view_type)
        for name, value in members.items():
            view = view_model.set(builder, view, value, name)
        return view

    return view_type(array, *[types.intp] * len(bounds)), generate_code


@define_intrinsic
def view_matrix(_: Any, flat: Any, offset: Any, row_count: Any, column_count: Any) -> Any:
    """`flat[offset:][: row_count * column_count].reshape(row_count, column_count)`."""

    def compute_geometry(builder: Any, strides: Any, offset: Any, *shape: Any) -> Any:
        return builder.mul(offset, strides[0]), shape, (builder.mul(shape[1], strides[0]), strides[0])

    return _define_view(flat, (offset, row_count, column_count), compute_geometry)


@define_intrinsic
def allocate_on_stack(_: Any, size: Any) -> Any:
    """An uninitialized float32 vector of constant `size`, aligned to a cache line, until the caller returns."""
    array_type = types.Array(types.float32, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_value_type(types.float32), size.literal_value)
        data.align = 64
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=data,
            shape=[cgutils.intp_t(size.literal_value)],
            strides=[cgutils.intp_t(4)],
            itemsize=4,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(size), generate_code


@define_intrinsic
def view_block(_: Any, matrix: Any, row: Any, row_count: Any, column: Any, column_count: Any) -> Any:
    """`matrix[row : row + row_count, column : column + column_count]`."""

    def compute_geometry(builder: Any, strides: Any, row: Any, row_count: Any, column: Any, column_count: Any) -> Any:
        offset = builder.add(builder.mul(row, strides[0]), builder.mul(column, strides[1]))
        return offset, (row_count, column_count), strides

    return _define_view(matrix, (row, row_count, column, column_count), compute_geometry)


@define_intrinsic
def view_transposed(_: Any, matrix: Any, row: Any, row_count: Any, column: Any, column_count: Any) -> Any:
    """`matrix[row : row + row_count, column : column + column_count].T`."""

    def compute_geometry(builder: Any, strides: Any, row: Any, row_count: Any, column: Any, column_count: Any) -> Any:
        offset = builder.add(builder.mul(row, strides[0]), builder.mul(column, strides[1]))
        return offset, (column_count, row_count), strides[::-1]

    return _define_view(matrix, (row, row_count, column, column_count), compute_geometry)
