"""The processor's prefetch instruction, for kernels that access large tables at random."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from rnn_adv.compute.jit import define_intrinsic


@define_intrinsic
def prefetch_address(_: Any, address: Any) -> Any:
    """Start loading the cache line at `address`, an unsigned integer. An invalid address has no effect."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, options = builder.inttoptr(values[0], cgutils.voidptr_t), map(cgutils.int32_t, (0, 3, 1))
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, *options])  # to read, into all cache levels, as data
        return context.get_dummy_value()

    return types.void(types.uint64), generate_code
