"""LLVM assembly to an object file."""

import dataclasses
import functools
import platform
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from camshaft.kernels.tactic import Code
from camshaft.runtime.cpu.targets import TARGETS
from camshaft.runtime.program import Kernel


def version() -> str:
    return f"llvmlite {llvmlite.__version__} {platform.system()}"


@functools.cache
def _machine(target: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = f"{TARGETS[target].architecture}-{llvm.get_process_triple().partition('-')[2]}"
    return llvm.Target.from_triple(triple).create_target_machine(
        TARGETS[target].processor, opt=2, reloc="pic", codemodel="small"
    )


def compile_kernel(code: Code, target: str) -> Kernel:
    machine, module = _machine(target), llvm.parse_assembly(code.source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.loop_interleaving = False  # the tactics decide these
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return dataclasses.replace(code.kernel, binary=machine.emit_object(module))
