"""Restrict rnn-adv and its peers to AVX2 on a processor that has AVX-512."""

import ctypes
import signal
import struct
import sys

from llvmlite import binding

_ARCH_PRCTL, _ARCH_SET_CPUID, _SA_SIGINFO = 158, 0x1012, 4
_WIDE_FEATURES = ("avx512", "avx10", "amx", "evex")
# With CPUID faulting on, each CPUID instruction raises SIGSEGV. This handler runs the instruction itself, clears the
# AVX512F bit and resumes. The indices into ucontext_t are those of RBX, RDX, RAX, RCX and RIP on x86-64 Linux.
_HANDLER_IR = f"""
define void @set_cpuid(i64 %is_allowed) {{
  call i64 asm sideeffect "syscall", "={{ax}},0,{{di}},{{si}},~{{rcx}},~{{r11}}"(
    i64 {_ARCH_PRCTL}, i64 {_ARCH_SET_CPUID}, i64 %is_allowed)
  ret void
}}
define void @emulate_cpuid(i32 %signal, ptr %info, ptr %context) {{
  %rbx = getelementptr i64, ptr %context, i64 16
  %rdx = getelementptr i64, ptr %context, i64 17
  %rax = getelementptr i64, ptr %context, i64 18
  %rcx = getelementptr i64, ptr %context, i64 19
  %rip = getelementptr i64, ptr %context, i64 21
  %instruction = load ptr, ptr %rip
  %opcode = load i16, ptr %instruction, align 1
  %is_cpuid = icmp eq i16 %opcode, u0xA20F
  br i1 %is_cpuid, label %emulate, label %abort
abort:
  call void @llvm.trap()
  unreachable
emulate:
  %leaf = load i32, ptr %rax
  %subleaf = load i32, ptr %rcx
  call void @set_cpuid(i64 1)
  %result = call {{i64, i64, i64, i64}} asm sideeffect "cpuid", "={{ax}},={{bx}},={{cx}},={{dx}},{{ax}},{{cx}}"(
    i32 %leaf, i32 %subleaf)
  call void @set_cpuid(i64 0)
  %a = extractvalue {{i64, i64, i64, i64}} %result, 0
  %b = extractvalue {{i64, i64, i64, i64}} %result, 1
  %c = extractvalue {{i64, i64, i64, i64}} %result, 2
  %d = extractvalue {{i64, i64, i64, i64}} %result, 3
  %is_feature_leaf = icmp eq i32 %leaf, 7
  %without_avx512 = and i64 %b, {0xFFFFFFFF ^ 1 << 16}
  %masked_b = select i1 %is_feature_leaf, i64 %without_avx512, i64 %b
  store i64 %a, ptr %rax
  store i64 %masked_b, ptr %rbx
  store i64 %c, ptr %rcx
  store i64 %d, ptr %rdx
  %next = getelementptr i8, ptr %instruction, i64 2
  store ptr %next, ptr %rip
  ret void
}}
declare void @llvm.trap()
"""


def has_avx512():
    return bool(binding.get_host_cpu_features().get("avx512f"))


def build_avx2_environment():
    """Return the variables that restrict Numba, NumPy, OpenBLAS and PyTorch to AVX2."""
    features = binding.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(_WIDE_FEATURES)})
    return {
        "NUMBA_CPU_NAME": "x86-64-v3",
        "NUMBA_CPU_FEATURES": features.flatten(),
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "OPENBLAS_CORETYPE": "Haswell",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
    }


def restrict_onnx_runtime():
    """Load ONNX Runtime with AVX-512 hidden from it. Return False if the system has no CPUID faulting.

    ONNX Runtime has no setting for this. It reads CPUID once, when it prepares its first matrix product.
    """
    libc = ctypes.CDLL(None)
    if sys.platform != "linux" or libc.syscall(_ARCH_PRCTL, _ARCH_SET_CPUID, 1):
        return False
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(_HANDLER_IR), machine)
    action = struct.pack("Q128xi12x", engine.get_function_address("emulate_cpuid"), _SA_SIGINFO)
    previous_action = ctypes.create_string_buffer(len(action))
    libc.sigaction(signal.SIGSEGV, action, previous_action)
    libc.syscall(_ARCH_PRCTL, _ARCH_SET_CPUID, 0)
    try:
        _run_matrix_product()
    finally:
        libc.syscall(_ARCH_PRCTL, _ARCH_SET_CPUID, 1)
        libc.sigaction(signal.SIGSEGV, previous_action, None)
    return True


def _run_matrix_product():
    import numpy as np
    import onnxruntime

    from rnn_adv.detector.onnx_export import GraphBuilder

    graph, matrix, matrix_type = GraphBuilder(), np.ones((8, 8), np.float32), ("FLOAT", [8, 8])
    product = graph("MatMul", "x", "x")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # a new thread would inherit CPUID faulting, and outlive the handler
    model = graph.build_model({"x": matrix_type}, {product: matrix_type})
    onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": matrix})
