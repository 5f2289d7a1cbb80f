"""The limits of containers, as Python finds them and as a C package does."""

import contextlib
import os
import sys

import pytest
from support.models import small_network

from camshaft.host.dsl import Module
from camshaft.host.library import limits as native_limits
from camshaft.host.library import system
from camshaft.runtime import native
from camshaft.runtime.cpu import limits
from camshaft.runtime.onnx_runtime import open_session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has cgroups")
CORES, UNLIMITED = 64, 2**63 - 4096
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if sys.platform == "linux" else 0
V1 = "5:cpuset:/other\n4:cpuacct,cpu:/docker/abc\n3:memory:/docker/abc\n1:name=systemd:/docker/abc\n0::/docker/abc\n"
PERIODS = {f"cpu/{group}cpu.cfs_period_us": 100000 for group in ("", "docker/", "docker/abc/", "other/")}
CASES = {
    "no cgroups": (None, {}, CORES, MEMORY),
    "v2 without limits": ("0::/a\n", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, CORES, MEMORY),
    "v2 at the root": ("0::/\n", {"cpu.max": "250000 100000", "memory.max": 1 << 20}, 2, 1 << 20),
    "v2 below the root": (
        "0::/a.slice/b:c d.service\n",
        {"a.slice/cpu.max": "max 100000", "a.slice/b:c d.service/cpu.max": "3000 1000", "a.slice/memory.max": 5000},
        3, 5000,
    ),
    "v2 with a tighter parent": ("0::/a/b\n", {"a/cpu.max": "400 100", "a/b/cpu.max": "900 100"}, 4, MEMORY),
    "less than a core": ("0::/\n", {"cpu.max": "10000 100000"}, 1, MEMORY),
    "more than the machine": ("0::/\n", {"cpu.max": "99900000 100000", "memory.max": 1 << 60}, CORES, MEMORY),
    "v1 in a container": (
        V1, PERIODS | {"cpu/cpu.cfs_quota_us": 500000, "memory/memory.limit_in_bytes": 7000}, 5, 7000,
    ),
    "v1 on the host": (
        V1,
        PERIODS | {
            "cpu/cpu.cfs_quota_us": -1, "cpu/other/cpu.cfs_quota_us": 1000, "cpu/docker/abc/cpu.cfs_quota_us": 600000,
            "memory/memory.limit_in_bytes": UNLIMITED, "memory/docker/memory.limit_in_bytes": 8000,
        },
        6, 8000,
    ),
}  # fmt: skip


def found_natively():
    """In a module of its own, since the process keeps the shared routines that it has once compiled."""
    routines, module = [native_limits.usable_cores, native_limits.usable_memory], Module(native._target())
    for routine in routines:
        routine.add_to(module)
    code = native._link(module, [routine.name for routine in routines], optimized=False)
    return tuple(native._callable(routine, code.addresses[routine.name])() for routine in routines)


@pytest.mark.parametrize("name", CASES)
def test_limits_of_cgroups(name, tmp_path, monkeypatch):
    memberships, files, *wanted = CASES[name]
    for path, content in (files | ({"self": memberships.strip()} if memberships else {})).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    for module in limits, native_limits:
        monkeypatch.setattr(module, "MEMBERSHIPS", str(tmp_path / "self"))
        monkeypatch.setattr(module, "CGROUPS", str(tmp_path))
    monkeypatch.setattr(limits, "_container_memory", limits._container_memory.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(CORES))
    monkeypatch.setattr(system, "core_count", lambda: CORES)
    assert [limits.usable_cores(), limits.usable_memory()] == wanted
    assert list(found_natively()) == wanted


@contextlib.contextmanager
def on_one_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(allowed)])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def test_both_agree_on_this_machine_and_obey_the_affinity():
    assert found_natively() == (limits.usable_cores(), limits.usable_memory())
    with on_one_core():
        assert (found_natively()[0], limits.usable_cores()) == (1, 1)


def test_onnx_runtime_gets_a_thread_for_each_usable_core():
    with on_one_core():
        session = open_session(small_network().SerializeToString(), {}, optimized=False)
    assert session.get_session_options().intra_op_num_threads == 1
