"""A call with fixed shapes and pointers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from camshaft.errors import InputError
from camshaft.graph.indexing import concrete
from camshaft.runtime.device import Device, Schedule
from camshaft.runtime.dlpack import DeviceArray, array_at
from camshaft.runtime.segment import Frame, LoadedSegment, Sizes, byte_size

GPU_ALIGNMENT = 16


class BoundCall:
    """Owns its outputs and its working memory, so several can run at once on several streams."""

    def __init__(self, steps: Sequence[LoadedSegment], inputs: dict[str, Any], sizes: Sizes) -> None:
        (self._step,) = steps
        segment, device = self._step.segment, self._step.device
        self._inputs = inputs
        addresses = {name: _address_of(name, array, device) for name, array in inputs.items()}
        arena = device.allocate(self._step.arena_size(sizes))
        results = [device.allocate(byte_size(port, sizes)) for port in segment.outputs]
        ports = [addresses[port.name] for port in segment.inputs] + [memory.address for memory in results]
        self._frame = self._step.frame(sizes, ports, arena)
        self._stream = 0
        self.outputs: dict[str, Any] = {}
        for port, memory in zip(segment.outputs, results, strict=True):
            place = (memory.address, concrete(port.shape, sizes), port.dtype)
            is_host = device.kind == "cpu"
            self.outputs[port.name] = array_at(*place, owner=memory) if is_host else DeviceArray(*place, device.ordinal, memory)

    @property
    def frames(self) -> list[Frame]:
        return [self._frame]

    @property
    def schedule(self) -> Schedule:
        return self._frame.schedule

    def enqueue(self, stream: int = 0) -> None:
        """Starts the call on a CUDA stream and returns at once. On a CPU, it runs to its end."""
        self._stream = stream
        self.schedule.enqueue(stream)
        if self._step.device.kind == "cpu":
            self.schedule.check()

    def wait(self) -> None:
        """Blocks until the last `enqueue` is done. Raises if any since the last wait met a bad index."""
        self.schedule.wait(self._stream)
        self.schedule.check()


def _address_of(name: str, array: np.ndarray | DeviceArray, device: Device) -> int:
    if isinstance(array, DeviceArray):
        is_here = device.kind == "cuda" and array.ordinal == device.ordinal
        address, is_dense, alignment = array.address, array.strides is None, GPU_ALIGNMENT
    else:
        is_here = device.kind == "cpu"
        address, is_dense, alignment = array.ctypes.data, array.flags.c_contiguous, array.itemsize
    if not is_here:
        raise InputError(f"bind needs the input {name!r} in the memory of {device.name}; move it there, or use run")
    if not is_dense:
        raise InputError(f"the input {name!r} is strided; bind needs a contiguous copy of it")
    if address % alignment:
        raise InputError(f"the input {name!r} is not aligned to {alignment} bytes; bind needs a fresh copy of it")
    return address
