"""A GPU as a device. It works in the primary context, so its memory is that of other libraries too."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import getpass
import itertools
import statistics
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.errors import DeviceError
from camshaft.host.cuda import driver
from camshaft.host.cuda.launch import build_graph
from camshaft.host.generate.segments import INDICES_TOO_LARGE
from camshaft.host.library.context import Context
from camshaft.host.library.memory import release
from camshaft.ir.extents import evaluate
from camshaft.program.known_targets import gpu_target
from camshaft.program.program import LARGEST_INDEX, Kernel
from camshaft.program.target import Feature
from camshaft.runtime import native
from camshaft.runtime.cpu.device import host_context
from camshaft.runtime.cpu.targets import host_target
from camshaft.runtime.cuda.driver import Entered, Owned, cuda
from camshaft.runtime.cuda.modules import GpuSymbols
from camshaft.runtime.device import Device, Memory
from camshaft.runtime.schedule import Enqueueable, KernelCall, Schedule, counter_bytes, native_calls

DISABLE_TIMING = 2  # an event's flag
CHAIN = 8  # calls in a row, to time one without the cost of launching a graph


class CudaDevice(Device):
    @staticmethod
    @functools.cache
    def open(ordinal: int) -> CudaDevice:
        if ordinal >= (count := cuda.cuDeviceGetCount()):
            raise DeviceError(f"there is no device cuda:{ordinal}; this machine has {count} GPU{'s' * (count != 1)}")
        return CudaDevice(ordinal)

    def __init__(self, ordinal: int) -> None:
        handle = cuda.cuDeviceGet(ordinal)

        def attribute(number: int) -> int:
            return cuda.cuDeviceGetAttribute(number, handle)

        capability = 10 * attribute(driver.CAPABILITY_MAJOR) + attribute(driver.CAPABILITY_MINOR)
        units, shared_bytes = attribute(driver.MULTIPROCESSOR_COUNT), attribute(driver.MAX_SHARED_MEMORY_OPTIN)
        target = gpu_target(capability, units, shared_bytes, host_target())
        cuda.require(target.oldest_driver)
        text, uuid = ctypes.create_string_buffer(128), ctypes.create_string_buffer(16)
        cuda.cuDeviceGetName(ctypes.addressof(text), len(text), handle)
        cuda.cuDeviceGetUuid(ctypes.addressof(uuid), handle)
        name = text.value.decode().strip()
        self.ordinal, self.target = ordinal, dataclasses.replace(target, device_name=f"{name}, sm_{capability}")
        self._identity = uuid.raw.hex()
        self._capacity = cuda.cuDeviceTotalMem(handle)
        self._context = cuda.cuDevicePrimaryCtxRetain(handle)
        self.entered = Entered(self._context)
        self._modules: weakref.WeakValueDictionary[tuple[bytes, int], GpuSymbols] = weakref.WeakValueDictionary()

    def own(self, handle: Any, release: Callable[[Any], Any]) -> Owned:
        return Owned(handle, release, self.entered)

    def new_context(self, words: int) -> Any:
        assert self.target.host
        context = host_context(words, self.target.host.units)
        context.driver, context.cuda_context = ctypes.addressof(cuda.table), self._context
        context.has_pdl = self.target.has(Feature.PDL)
        return context

    def module(self, kernel: Kernel) -> GpuSymbols:
        module = self._modules.get(key := (kernel.binary, kernel.shared_bytes))
        if module is None:
            module = self._modules[key] = GpuSymbols([kernel], self.new_context(Context.WORDS))
        return module

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        from filelock import FileLock

        path = Path(tempfile.gettempdir(), f"camshaft-{getpass.getuser()}-{self._identity}.lock")
        return FileLock(path).acquire(poll_interval=0.002)  # about as long as a round of timing holds it

    def check_fits(self, elements: int, element_size: int) -> None:
        if elements * element_size > self._capacity:
            raise DeviceError(
                f"a tensor of {elements:,} elements is too large for the GPU's memory; use smaller shapes"
            )

    def allocate(self, size: int) -> Memory:
        if not size:
            return Memory(0, 0, None)
        with self.entered:
            owner = self.own(cuda.cuMemAlloc(size), cuda.cuMemFree)
        return Memory(owner.handle, size, owner)

    def allocate_pinned(self, size: int) -> Memory:
        """Host memory that the GPU reaches at the same address."""
        with self.entered:
            owner = self.own(cuda.cuMemAllocHost(max(size, 1)), cuda.cuMemFreeHost)
        return Memory(owner.handle, size, owner)

    def zeros(self, size: int) -> Memory:
        memory = self.allocate(size)
        self.fill(memory.address, size, 0)
        return memory

    def hold(self, array: np.ndarray) -> Memory:
        memory = self.allocate(array.nbytes)
        self.copy(memory.address, array.ctypes.data, array.nbytes)
        return memory

    def read(self, address: int, size: int) -> np.ndarray:
        array = np.empty(size, np.uint8)
        self.copy(array.ctypes.data, address, size)
        return array

    def copy(self, to: int, source: int, size: int) -> None:
        self._finished(cuda.cuMemcpy, to, source, size)

    def fill(self, address: int, size: int, byte: int) -> None:
        self._finished(lambda *given: cuda.cuMemsetD8Async(*given, 0), address, byte, size)

    def _finished(self, transfer: Callable[..., Any], to: int, source: int, size: int) -> None:
        """Waits for the transfer's end: our streams do not wait for the default one."""
        if size:
            with self.entered:
                transfer(to, source, size)
                cuda.cuStreamSynchronize(0)

    def wait(self, stream: int = 0) -> None:
        with self.entered:
            cuda.cuStreamSynchronize(stream)

    def wait_for_all_streams(self) -> None:
        with self.entered:
            cuda.cuCtxSynchronize()

    def order(self, stream: int, after: int) -> None:
        """Makes what is enqueued on the stream from now on wait for what the other one has now."""
        with self.entered:
            event = self.own(cuda.cuEventCreate(DISABLE_TIMING), cuda.cuEventDestroy)
            cuda.cuEventRecord(event.handle, after)
            cuda.cuStreamWaitEvent(stream, event.handle, 0)

    def schedule(self, calls: Sequence[KernelCall], beside: Schedule | None = None) -> CudaSchedule:
        return CudaSchedule(calls, self, beside if isinstance(beside, CudaSchedule) else None)

    def seconds(self, runs: Sequence[Enqueueable]) -> list[float]:
        with self.entered:
            events = [self.own(cuda.cuEventCreate(0), cuda.cuEventDestroy) for _ in range(len(runs) + 1)]
            cuda.cuEventRecord(events[0].handle, 0)
            for run, event in zip(runs, events[1:], strict=True):
                run.enqueue()
                cuda.cuEventRecord(event.handle, 0)
            cuda.cuStreamSynchronize(0)
            return [cuda.cuEventElapsedTime(a.handle, b.handle) / 1e3 for a, b in itertools.pairwise(events)]

    def seconds_by_call(self, schedule: Schedule, runs: int) -> list[float]:
        """Times each call alone, repeated, on what the whole schedule left in memory."""
        times = []
        for call in schedule.calls:
            chain = self.schedule([dataclasses.replace(call, after=range(n)[-1:]) for n in range(CHAIN)], schedule)
            times.append(statistics.median(self.seconds([chain] * (runs + 1))[1:]) / CHAIN)
        return times


class CudaSchedule(Schedule):
    """The calls as one CUDA graph."""

    def __init__(self, calls: Sequence[KernelCall], device: CudaDevice, beside: CudaSchedule | None) -> None:
        if any(evaluate(index, x.sizes) > LARGEST_INDEX for x in calls for index in x.kernel.largest_indices or ()):
            raise DeviceError(INDICES_TOO_LARGE)
        self.calls, self._device, self.context = calls, device, device.new_context(Context.WORDS)
        self._status: Memory = beside._status if beside else device.allocate_pinned(8)
        self.context.bad_index = ctypes.memset(self._status.address, 0, 8)
        needed = counter_bytes(calls)
        self._counters: Memory = (
            beside._counters if beside and beside._counters.size >= needed else device.zeros(needed)
        )
        self._modules = [device.module(call.kernel) for call in calls]
        functions, graph = [module.values[0] for module in self._modules], ctypes.c_int64()
        block = native_calls(calls, functions, self._status.address, self._counters.address)
        with device.entered:
            try:
                native.call(build_graph, self.context, ctypes.addressof(block), len(calls), ctypes.addressof(graph))
            finally:
                for buffer in self.context.parameters, self.context.nodes:
                    native.shared(release)(0, ctypes.addressof(buffer))
            self._graph = device.own(graph.value, cuda.cuGraphExecDestroy)
            cuda.cuGraphUpload(graph.value, 0)  # which the first launch would otherwise do

    def enqueue(self, stream: int = 0) -> None:
        with self._device.entered:
            cuda.cuGraphLaunch(self._graph.handle, stream)
