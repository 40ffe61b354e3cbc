"""Numba pipelines that compile faster, with unchanged semantics.

Numba's own pipeline optimizes every function and generates its machine code, and repeats both in each caller. Here a
subroutine stays unoptimized LLVM IR until it is linked into a kernel.
"""

import hashlib
from typing import Any, NoReturn

from llvmlite import binding
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.runtime.context import NRTContext
from numba.core.runtime.nrt import rtsys

_PYTHON_WRAPPER_PREFIX = "_ZN7cpython"  # of the mangled name


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Skip the function passes, which the module passes repeat."""
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        """Run Numba's two stages without loop unrolling and interleaving. The hot loops are tiled in the source."""
        inliner, builder = self._codegen._module_pass_manager(loop_vectorize=False, opt=0, cost="cheap")
        inliner.run(self._final_module, builder)
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization, options.loop_unrolling, options.loop_interleaving = True, False, False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        optimizer = builder.getModulePassManager()
        optimizer.add_refprune_pass()
        optimizer.run(self._final_module, builder)

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith(_PYTHON_WRAPPER_PREFIX):  # long, and runs once for each call
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)


class _SubroutineLibrary(_KernelLibrary):
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _ReferenceCounter(NRTContext):
    def get_meminfos(self, builder: Any, value_type: Any, value: Any) -> list[Any]:
        """Visit only members that hold references. Numba extracts all of them, which is a fifth of its IR."""
        models = self._context.data_model_manager
        model = models[value_type]
        meminfos = [(value_type, model.get_nrt_meminfo(builder, value))] if model.has_nrt_meminfo() else []
        for member_type, get_member in model.traverse(builder):
            if models[member_type].contains_nrt_meminfo():
                meminfos += self.get_meminfos(builder, member_type, get_member(value))
        return meminfos


class KernelCompiler(Compiler):
    library_class = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx  # a copy for this compilation
        context.nrt = _ReferenceCounter(context, context.enable_nrt)
        self.state.library = self.library_class(context.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _SubroutineCompiler(KernelCompiler):
    library_class = _SubroutineLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        context, result_type = self.state.targetctx, result.signature.return_type
        # A specialization serves every later caller, and those that count references would release the result.
        if not self.state.flags.nrt and context.data_model_manager[result_type].contains_nrt_meminfo():
            raise TypeError(f"{function.__qualname__} returns an array, so no unmanaged kernel may call it")
        # Callers look a specialization up by its entry point, which can be any unique key.
        context.insert_user_function(result.fndesc, result.fndesc, [result.library])
        return result._replace(entry_point=result.fndesc)


class _CacheFile(IndexDataCacheFile):
    def save(self, key: Any, data: Any) -> None:
        """Save so that a concurrent or killed process can cause a miss, but never a hit on other code.

        Numba numbers its data files, so two processes may choose one name, and it writes the index first.
        """
        digest = hashlib.sha256(repr((key, self._source_stamp, self._version)).encode()).digest()
        name = self._data_name(int.from_bytes(digest[:8]))
        self._save_data(name, data)
        self._save_index(self._load_index() | {key: name})


class KernelCache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CacheFile(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load machine code without importing the compiler's registries, which takes a quarter of a short run."""
        rtsys.initialize(context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
        return None


class Subroutine(CPUDispatcher):
    """A function that has no machine code of its own."""

    def __init__(self, function: Any, local_types: dict[str, Any], options: dict[str, Any]) -> None:
        super().__init__(function, local_types, options, _SubroutineCompiler)

    def add_overload(self, result: Any) -> None:
        self.overloads[tuple(result.signature.args)] = result

    def __call__(self, *_: Any) -> NoReturn:
        raise TypeError(f"only kernels can call {self.py_func.__qualname__}")
