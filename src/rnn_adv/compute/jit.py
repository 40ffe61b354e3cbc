"""Numba decorators that hold every compiler option."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numba.core import cgutils, event
from numba.extending import intrinsic

from rnn_adv.compute.compiler import KernelCache, KernelCompiler, Subroutine

_PROGRESS_INTERVAL = 3  # seconds
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}


def compile_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile without fastmath: proofs and repeatable results rely on IEEE arithmetic.

    Callers pass NumPy scalars for Python's, so that one specialization serves all; hence the open signature.
    """
    kernel: Any = numba.njit(nogil=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable, so each process compiles the kernel
        kernel._cache = KernelCache(function)
    return kernel


def compile_unmanaged_kernel[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a kernel that allocates nothing and returns no array, and so needs no reference counts.

    Its subroutines inherit this, also for their other callers, so none of them may return an array either.
    """
    kernel: Any = compile_kernel(function)
    kernel.targetoptions["_nrt"] = False
    return kernel


def compile_subroutine[Result](function: Callable[..., Result], *, is_inline: bool = False) -> Callable[..., Result]:
    """Compile a function that only kernels call. Each of them gets its own copy of the machine code."""
    return Subroutine(function, {}, {"nopython": True, "forceinline": is_inline, "no_cpython_wrapper": True} | _OPTIONS)


def compile_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a small helper into its callers, so that its vectors stay in registers. Python must not call it."""
    return cast(Function, compile_subroutine(function, is_inline=True))


def define_intrinsic(typer: Callable[..., Any]) -> Any:
    """Define an operation for kernels, implemented in LLVM IR."""
    return intrinsic(prefer_literal=True)(typer)


@define_intrinsic
def prevent_inlining(_: Any) -> Any:
    """Keep the calling subroutine a function of its own."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.function.attributes.add("noinline")

    return numba.types.void(), generate_code


@define_intrinsic
def disable_refcounting(_: Any, arrays: Any) -> Any:
    """Return `arrays`, a tuple of the calling kernel's arguments, as arrays that are not reference-counted.

    Each view of an array, and each call that takes one, otherwise costs two atomic instructions. The caller keeps
    arguments alive; nothing would keep alive an array that the kernel allocated itself, or one that it returns.
    """

    def clear_meminfo(context: Any, builder: Any, value_type: Any, value: Any) -> Any:
        if isinstance(value_type, numba.types.BaseTuple):
            parts = zip(cast(Any, value_type), cgutils.unpack_tuple(builder, value), strict=True)
            return context.make_tuple(builder, value_type, [clear_meminfo(context, builder, *part) for part in parts])
        array = context.make_array(value_type)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()

    return arrays(arrays), lambda context, builder, signature, values: clear_meminfo(
        context, builder, arrays, values[0]
    )


class _CompilationListener(event.Listener):
    """Logs the first compilation of a kernel, and then the progress every few seconds."""

    kernel_count, last_message_time = 0, 0.0

    def on_start(self, compilation: Any) -> None:
        dispatcher = compilation.data["dispatcher"]
        if isinstance(dispatcher, Subroutine) or not dispatcher.py_func.__module__.startswith("rnn_adv"):
            return
        if not self.kernel_count:
            self._log_message("Compiling for this processor; later runs reuse the result.")
        elif time.monotonic() - self.last_message_time > _PROGRESS_INTERVAL:
            self._log_message(f"Compiling: {self.kernel_count} kernels so far.")
        self.kernel_count += 1

    def on_end(self, compilation: Any) -> None:
        pass

    def _log_message(self, message: str) -> None:
        logging.getLogger("rnn_adv").info(message)
        self.last_message_time = time.monotonic()


event.register("numba:compile", _CompilationListener())
