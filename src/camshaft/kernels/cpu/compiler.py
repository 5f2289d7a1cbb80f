"""LLVM assembly to an object file."""

import dataclasses
import functools
import platform
from importlib import resources
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from camshaft.kernels.tactic import Code
from camshaft.runtime.cpu.targets import TARGETS
from camshaft.runtime.program import Kernel

_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}


def version() -> str:
    return f"llvmlite {llvmlite.__version__} {platform.system()}"


@functools.cache
def _machine(target: str, has_extensions: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{TARGETS[target].architecture}-{llvm.get_process_triple().partition('-')[2]}"
    features = ",".join(f"+{name}" for name in TARGETS[target].features if has_extensions)
    return llvm.Target.from_triple(triple).create_target_machine(
        TARGETS[target].processor, features, opt=2, reloc="pic", codemodel="small"
    )


def compile_kernel(code: Code, target: str) -> Kernel:
    return dataclasses.replace(code.kernel, binary=_compile(code.source, target))


@functools.cache
def compile_pool(target: str) -> bytes:
    source = resources.files(__package__).joinpath("pool.ll").read_text()
    return _compile(source.replace("PAUSE", _PAUSE[TARGETS[target].architecture]), target)


def _compile(source: str, target: str) -> bytes:
    # Only where they are asked for: LLVM 22 makes a VNNI instruction of a sum of byte products, and gets it wrong.
    has_extensions = "vpdpbusd" in source or "ldtilecfg" in source
    machine, module = _machine(target, has_extensions), llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False  # the tactics decide these
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)
