"""The instruction sets that kernels are generated for, and which of them this machine has."""

import ctypes
import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from camshaft.errors import DeviceError, OptionError


@dataclass(frozen=True)
class Target:
    name: str
    architecture: str
    processor: str  # LLVM's name for the oldest one
    features: tuple[str, ...]  # that the machine must have
    lanes: int  # floats in a vector
    registers: int

    @property
    def has_vnni(self) -> bool:
        return any(feature.endswith("vnni") for feature in self.features)

    @property
    def has_amx(self) -> bool:
        return "amx-tile" in self.features


_AVX2, _AVX512 = ("avx2", "fma", "f16c", "bmi2"), ("avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = ("avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16")
TARGETS = {  # the best first
    target.name: target
    for target in [
        Target("amx", "x86_64", "skylake-avx512", (*_AVX512, *_AMX), 16, 32),
        Target("avx512vnni", "x86_64", "skylake-avx512", (*_AVX512, "avx512vnni"), 16, 32),
        Target("avx512", "x86_64", "skylake-avx512", _AVX512, 16, 32),
        Target("avx2vnni", "x86_64", "haswell", (*_AVX2, "avxvnni"), 8, 16),
        Target("avx2", "x86_64", "haswell", _AVX2, 8, 16),
        Target("sse4", "x86_64", "nehalem", ("sse4.2", "popcnt"), 4, 16),
        Target("neon", "aarch64", "generic", (), 4, 32),
    ]
}


@functools.cache
def supported_targets() -> list[str]:
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    present = llvm.get_host_cpu_features() if machine == "x86_64" else {}
    fitting = [t for t in TARGETS.values() if t.architecture == machine and all(map(present.get, t.features))]
    return [target.name for target in fitting if not target.has_amx or _may_use_amx()]


def _may_use_amx() -> bool:
    """Linux kills a process that touches the matrix unit without having asked."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def host_target() -> str:
    supported, asked = supported_targets(), os.environ.get("CAMSHAFT_CPU_TARGET")
    if not supported:
        raise DeviceError(f"this processor ({platform.machine()}) has none of {', '.join(TARGETS)}")
    if asked and asked not in supported:
        raise OptionError(f"CAMSHAFT_CPU_TARGET is {asked!r}, but this processor runs only {', '.join(supported)}")
    return asked or supported[0]


@functools.cache
def processor_name() -> str:
    names = [line.partition(":")[2].strip() for line in _lines("/proc/cpuinfo") if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()} ({llvm.get_host_cpu_name()})"


def usable_cores() -> int:
    """The cores that this process may use, a container's quota included."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in map(str.split, _lines("/sys/fs/cgroup/cpu.max")):
        if quota != "max":
            cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def _lines(path: str) -> list[str]:
    return Path(path).read_text().splitlines() if os.access(path, os.R_OK) else []
