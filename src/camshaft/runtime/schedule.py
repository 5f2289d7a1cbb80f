"""Kernel calls that are ready to run by themselves, outside any program. The tuner and the profiler time these."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from camshaft.errors import InputError
from camshaft.host.library.calls import CallBlock, CallSite, counter_offsets
from camshaft.ir.extents import evaluate
from camshaft.program.program import DIRECTIONS, Kernel


class Enqueueable(Protocol):
    def enqueue(self, stream: int = 0) -> None: ...


@dataclass
class KernelCall:
    """A launch with all its numbers filled in."""

    name: str
    kernel: Kernel
    pointers: list[int]
    sizes: dict[int, int]  # the same for all calls of a schedule
    workspace: int = 0  # an address, on a GPU
    work: int = 0
    after: Sequence[int] = ()


class Schedule(ABC):
    """Kernel calls that are prepared for a device. They run any number of times, one run at a time."""

    calls: Sequence[KernelCall]
    context: Any  # native; schedules that never run at the same time may share one

    @abstractmethod
    def enqueue(self, stream: int = 0) -> None: ...

    def check(self) -> None:
        status = ctypes.c_int64.from_address(self.context.bad_index)
        mark, status.value = status.value, 0
        if mark:
            layer = self.calls[mark // DIRECTIONS - 1].name
            raise InputError(f"an index is out of range in {layer}; check the inputs that it comes from")


def counter_bytes(calls: Sequence[KernelCall]) -> int:
    return evaluate(counter_offsets([call.kernel for call in calls])[-1], calls[0].sizes) if calls else 0


def native_calls(
    calls: Sequence[KernelCall], functions: Sequence[int], status: int, counters: int | None = None
) -> ctypes.Array[ctypes.c_int64]:
    """The calls as the host library reads them. Those for a GPU have `counters`."""
    sites = [
        CallSite(call.kernel, function, call.pointers, call.workspace, 1, call.work, code, call.after)
        for code, (call, function) in enumerate(zip(calls, functions, strict=True), 1)
    ]

    def words(start: int) -> list[Any]:
        block = CallBlock(start, status, counters or 0, lambda x: evaluate(x, calls[0].sizes), counters is not None)
        return block.words(sites)

    block = (ctypes.c_int64 * len(words(0)))()
    block[:] = words(ctypes.addressof(block))
    return block
