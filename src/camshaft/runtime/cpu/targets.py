"""The instruction sets that kernels are generated for, and which of them this machine has."""

import functools
import os
import platform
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


TARGETS = {  # the best first
    target.name: target
    for target in [
        Target("avx512", "x86_64", "skylake-avx512", ("avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 32),
        Target("avx2", "x86_64", "haswell", ("avx2", "fma", "f16c", "bmi2"), 8, 16),
        Target("sse4", "x86_64", "nehalem", ("sse4.2", "popcnt"), 4, 16),
        Target("neon", "aarch64", "generic", (), 4, 32),
    ]
}


@functools.cache
def supported_targets() -> list[str]:
    machine = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine())
    present = llvm.get_host_cpu_features() if machine == "x86_64" else {}
    return [t.name for t in TARGETS.values() if t.architecture == machine and all(map(present.get, t.features))]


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
