"""AMX, VNNI and AVX512-BF16 for CPUs without them: their kernels call emulations of the intrinsics."""

import dataclasses
import re
from pathlib import Path

from camshaft.autotune.worker_pool import WORKERS
from camshaft.backends.cpu.compiler import compile_kernel
from camshaft.program.known_targets import CPUS
from camshaft.program.target import Feature
from camshaft.runtime import devices
from camshaft.runtime.cpu.device import CpuDevice
from camshaft.runtime.cpu.targets import supported_instruction_sets

EMULATIONS = Path(__file__).with_suffix(".ll").read_text()
EMULATED = r"llvm\.x86\.(?=ldtilecfg|tile|tdp|avx512bf16|avx512\.vpdp|avx512\.mask\.scalef)"


class SimulatedAmx(CpuDevice):
    def __init__(self, runs_on, target="amx"):
        super().__init__(threads=1)  # the emulation has one set of tile registers
        self.target = dataclasses.replace(CPUS[target], units=1, device_name=f"simulated {target}")
        self._runs_on = CPUS[runs_on]

    def runs(self, instruction_set):
        return True

    def compile(self, jobs, after_each=None):
        """Replaces the compile workers."""
        kernels = []
        for job in jobs:
            code = job.tactic.generate(job.layer, job.target)
            source = re.sub(EMULATED, "simulated.", re.sub(f"declare .*@{EMULATED}.*", "", code.source))
            source = source.replace("tileloaddt164", "tileloadd64")
            source = source.replace("bfloat", "i16") + "\n" + EMULATIONS
            kernels.append(
                compile_kernel(dataclasses.replace(code, source=source, features=Feature.NONE), self._runs_on)
            )
        return kernels


def simulate(name, monkeypatch, runs_on=None):
    device = SimulatedAmx(runs_on or supported_instruction_sets()[0], target=name)
    monkeypatch.setattr(devices, "open_device", lambda *_: device)
    monkeypatch.setattr(WORKERS, "compile", device.compile)


def use_target(name, monkeypatch):
    """Makes the device `cpu` one of this target, which is simulated unless the processor has it."""
    if name in supported_instruction_sets():
        monkeypatch.setenv("CAMSHAFT_CPU_TARGET", name)
    else:
        simulate(name, monkeypatch)
