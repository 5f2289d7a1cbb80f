"""What the runtime and the tuner need from a processor."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from camshaft.errors import DeviceError, InputError, OptionError
from camshaft.runtime.program import Kernel

if TYPE_CHECKING:
    from camshaft.runtime.segment import Caller, LoadedSegment


@dataclass(frozen=True)
class Memory:
    address: int
    size: int
    owner: Any  # frees the memory when it is dropped


@dataclass
class Call:
    """A launch with all its numbers filled in."""

    name: str
    kernel: Kernel
    pointers: list[int]
    sizes: dict[int, int]
    workspace: int = 0  # an address, on a GPU
    work: int = 0
    after: Sequence[int] = ()


class Schedule(ABC):
    """Calls that are ready to run any number of times, one run at a time."""

    calls: Sequence[Call]

    @abstractmethod
    def enqueue(self, stream: int = 0) -> None: ...

    def repeat(self, times: int) -> None:
        for _ in range(times):
            self.enqueue()

    @abstractmethod
    def take_status(self) -> int:
        """Clears the status word. If it was not 0, it is the number of a failed call plus 1."""

    def check(self) -> None:
        if status := self.take_status():
            raise InputError(
                f"an index is out of range in {self.calls[status - 1].name}; check the inputs that it comes from"
            )


class Device(ABC):
    kind: str  # "cpu" or "cuda"
    name: str  # for people, and for the timing cache
    target: str  # what code is compiled for
    units: int  # threads or multiprocessors
    ordinal: int = 0
    shared_bytes: int = 0  # the most that a GPU's block can have

    def runs(self, target: str) -> bool:
        return target == self.target

    def install(self, support: bytes) -> None:
        """Takes the native code that kernels need besides their own, if there is any."""
        return None

    def objection(self, kernel: Kernel) -> str | None:
        """Why the kernel cannot run here, if it cannot."""
        return None

    def wait(self, stream: int = 0) -> None:
        """Blocks until all that was enqueued on the stream is done. A CPU has done it already."""
        return None

    @abstractmethod
    def check_fits(self, elements: int, element_size: int) -> None:
        """Refuses a tensor that is too large for this device, before anything is allocated."""

    @abstractmethod
    def allocate(self, size: int) -> Memory: ...

    @abstractmethod
    def hold(self, array: np.ndarray) -> Memory:
        """Makes a dense constant readable to kernels."""

    @abstractmethod
    def read(self, address: int, size: int) -> np.ndarray: ...

    @abstractmethod
    def copy(self, to: int, source: int, size: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, size: int, byte: int) -> None: ...

    @abstractmethod
    def schedule(self, calls: Sequence[Call], beside: Schedule | None = None) -> Schedule:
        """It may share memory with `beside`, which must then never run at the same time."""

    @abstractmethod
    def seconds(self, schedules: Sequence[Schedule]) -> list[float]:
        """Runs them one after another and times each, by the device's own clock."""

    @abstractmethod
    def seconds_by_call(self, schedule: Schedule, runs: int) -> list[float]: ...

    @abstractmethod
    def caller(self, segment: LoadedSegment) -> Caller: ...


def open_device(name: str, threads: int | None = None) -> Device:
    """`auto` is the first GPU if it works, otherwise the CPU."""
    if not isinstance(name, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise OptionError(f"the device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise OptionError(f"threads must be a number from 1 to 1024, not {threads!r}")
    if name != "cpu":
        try:
            from camshaft.runtime.cuda.device import CudaDevice

            return CudaDevice.open(int(name.partition(":")[2] or 0))
        except DeviceError:
            if name != "auto":
                raise
    from camshaft.runtime.cpu.device import CpuDevice

    return CpuDevice(threads)
