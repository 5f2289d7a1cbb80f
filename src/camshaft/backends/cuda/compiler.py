"""Compiles Triton source to a cubin, ahead of time. It needs no GPU.

It runs Triton's stages one by one, since the code is patched between them and Triton's own cache is not wanted.
"""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import linecache
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

from camshaft.backends.backend import KernelTooLargeError
from camshaft.backends.cuda import patches
from camshaft.backends.cuda.assembler import Assembler, assembler_for
from camshaft.backends.cuda.gluon import GluonCode, shared_layout
from camshaft.backends.cuda.tile import signature_type
from camshaft.backends.tactic import Code
from camshaft.program.program import Kernel, TensorMap
from camshaft.program.target import Feature, Target

WORKSPACE_ALIGNMENT = 16  # bytes
AMPERE = 80  # the oldest compute capability whose tensor cores Triton uses


def version() -> str:
    return f"triton {importlib.metadata.version('triton')}"


def define(source: str, **replaced: Any) -> dict[str, Any]:
    """The Python functions that the source defines. Triton reads the source back, so it gets a file name."""
    import triton.language as tl
    from triton.language.extra import cuda, libdevice

    names = {"__name__": "generated", "tl": tl, "libdevice": libdevice}
    names |= {"gdc_wait": cuda.gdc_wait, "gdc_launch_dependents": cuda.gdc_launch_dependents} | replaced
    file = f"<kernel {xxhash.xxh3_64_hexdigest(source.encode())}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), names, functions := dict[str, Any]())
    return functions


def compile_kernel(code: Code, target: Target) -> Kernel:
    assembler, metadata = assembler_for(target, code.features), dict[str, Any]()
    is_lowered_for_ampere = Feature.TENSOR_CORES in code.features and not target.has(Feature.AMPERE_MMA)
    with _scratch_in_memory(), _triton_settings(assembler):
        own = _Stages(code, target, target.capability, assembler)
        lowering = _Stages(code, target, AMPERE, assembler) if is_lowered_for_ampere else own
        llvm_ir = lowering.llvm_ir(metadata)
        kernel = _with_resources(code.kernel, metadata, target)
        ptx = own.run("ptx", patches.patch_llvm_ir(llvm_ir, code, target), metadata)
        ptx = patches.patch_ptx(ptx, code, target)
        if not assembler.knows_target:
            return dataclasses.replace(kernel, binary=ptx.encode())  # for the driver to assemble
        with assembler.explaining_errors():
            cubin = own.run("cubin", ptx, metadata)
    return dataclasses.replace(kernel, binary=cubin, ptx=ptx.encode() if assembler.needs_newer_driver else b"")


class _Stages:
    """Triton's stages for one kernel and one compute capability."""

    def __init__(self, code: Code, target: Target, capability: int, assembler: Assembler) -> None:
        from triton.backends.compiler import GPUTarget, Language
        from triton.backends.nvidia.compiler import CUDABackend

        self._code, self._backend = code, CUDABackend(GPUTarget("cuda", capability, 32))
        options = {
            "num_warps": code.kernel.warps,
            "num_stages": code.num_stages if target.has(Feature.ASYNC_COPY) else 1,
            "ptx_version": assembler.ptx_version,
            "enable_fp_fusion": True,
            "maxnreg": code.registers if isinstance(code, GluonCode) else None,
        }
        self._options, self._stages = self._backend.parse_options(options), dict[str, Callable[..., Any]]()
        language = Language.GLUON if isinstance(code, GluonCode) else Language.TRITON
        self._backend.add_stages(self._stages, self._options, language)

    def run(self, stage: str, source: Any, metadata: dict[str, Any]) -> Any:
        return self._stages[stage](source, metadata)

    def llvm_ir(self, metadata: dict[str, Any]) -> str:
        """Lowers the source, and notes in `metadata` what the kernel needs."""
        from triton._C.libtriton import ir

        backend, options, context = self._backend, self._options, ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        hooks = backend.get_codegen_implementation(options), backend.get_module_map()
        module = _typed_source(self._code).make_ir(backend.target, options, *hooks, context)
        for stage in itertools.takewhile(lambda stage: stage != "ptx", self._stages):
            module = self.run(stage, module, metadata)
        return module


def _typed_source(code: Code) -> Any:
    import triton
    from triton.experimental.gluon._runtime import GluonASTSource

    is_gluon = isinstance(code, GluonCode)
    function = _gluon_kernel(code.source) if is_gluon else triton.JITFunction(define(code.source)["kernel"])
    operands = [f"*{signature_type(dtype)}" for dtype, _ in code.pointers]
    common = ["*fp32", "*i32", "*i32", "i32"]  # the workspace, the counters, the status word and its mark
    sizes = ["i32"] * len(code.kernel.sizes)
    maps = [_descriptor_type(each, is_gluon) for each in code.kernel.maps]
    signature = dict(zip(function.arg_names, [*operands, *common, *sizes, *maps], strict=True))
    alignments = [*(alignment for _, alignment in code.pointers), WORKSPACE_ALIGNMENT]
    attributes = {(slot,): [["tt.divisibility", alignment]] for slot, alignment in enumerate(alignments)}
    return (GluonASTSource if is_gluon else triton.compiler.ASTSource)(function, signature, {}, attributes)


def _gluon_kernel(source: str) -> Any:
    """The kernel, with the partitions that it calls."""
    from camshaft.backends.cuda.gluon_names import NAMES, jit

    functions = define(source, **NAMES)
    scope = functions["kernel"].__globals__
    scope |= {name: jit(function) for name, function in functions.items()}
    return scope["kernel"]


def _descriptor_type(tensor_map: TensorMap, has_layout: bool) -> str:
    layout = f",{shared_layout(tensor_map.dtype, tensor_map.block)}" if has_layout else ""
    return f"tensordesc<{signature_type(tensor_map.dtype)}{list(tensor_map.block)}{layout}>"


def _with_resources(kernel: Kernel, metadata: dict[str, Any], target: Target) -> Kernel:
    """The kernel with the shared memory, the warps and the TMA boxes that Triton chose."""
    assert not metadata["global_scratch_size"], "the runtime passes no scratch memory to Triton"
    if (columns := metadata["tmem_size"] or 0) > target.tensor_memory_columns:  # Triton would compile it to a trap
        raise KernelTooLargeError(f"it needs {columns} columns of tensor memory")
    maps = tuple(
        dataclasses.replace(each, swizzle=chosen["swizzle"], box=tuple(chosen["block_size"]))
        for each, chosen in zip(kernel.maps, metadata["tensordesc_meta"] or [], strict=True)
    )
    warps = metadata.get("num_warps", kernel.warps)
    return dataclasses.replace(kernel, shared_bytes=metadata["shared"], warps=warps, maps=maps)


@contextlib.contextmanager
def _scratch_in_memory() -> Iterator[None]:
    """Keeps the temporary files of Triton and ptxas in memory: an encrypted model's code must not reach a disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        before, tempfile.tempdir = tempfile.tempdir, folder
        try:
            yield
        finally:
            tempfile.tempdir = before


@contextlib.contextmanager
def _triton_settings(assembler: Assembler) -> Iterator[None]:
    """Sets Triton's global knobs for one compilation, and then restores them and their environment variables."""
    from triton import knobs

    with knobs.compilation.scope(), knobs.nvidia.scope():
        knobs.compilation.disable_line_info = True
        knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell = assembler.path
        yield
