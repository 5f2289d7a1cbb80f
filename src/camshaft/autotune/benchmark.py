"""Runs a layer's tactics on random data, to check each against the reference kernel and to time it."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from camshaft.backends.tactic import Tactic
from camshaft.ir.dtypes import is_float
from camshaft.ir.extents import evaluate
from camshaft.ir.layer import Layer
from camshaft.ir.primitives import expressions
from camshaft.ir.scalars import FLOAT32, INT8, UINT8, DType, walk
from camshaft.numerics import tactic_error, tactic_tolerance
from camshaft.passes.layers import PlacedLayer
from camshaft.program.program import Kernel, aligned, work_of
from camshaft.program.report import Rejection, Trial
from camshaft.runtime.device import Device, Memory
from camshaft.runtime.schedule import KernelCall

NOISE_PERIOD = 250_007  # a prime, so that no two rows of an operand are the same
COMPARED_CHUNKS = 8
CHUNK_BYTES = 1 << 17
LARGEST_RING = 192 << 20  # bytes
SHORTEST_RUN = 2e-4  # seconds; a faster kernel is launched several times in one measurement
MOST_REPEATS = 16
ROUNDS = 7
_NOISE_STD = {INT8: 20, UINT8: 20}


@dataclass
class Candidate:
    """A tactic with its compiled kernel, and what checking it has shown."""

    tactic: Tactic
    kernel: Kernel
    problem: str = ""
    packed: np.ndarray | None = None  # stands for its packed weights: it has their type and size, but no memory


class Benchmark:
    """Checks and times the candidates of one layer after another.

    Timed runs take their weights from a ring buffer as large as the whole network's, `weight_bytes`, so that the
    weights miss the caches about as often as they will in the finished engine.
    """

    def __init__(self, device: Device, sizes: Mapping[int, int], weight_bytes: int) -> None:
        self.device, self.sizes = device, dict(sizes)
        self._ring_size, self._ring_offset = min(weight_bytes, LARGEST_RING), 0
        self._blocks: dict[object, Memory] = {}

    def check(self, placed: PlacedLayer, candidates: Sequence[Candidate], reference: Candidate) -> list[Candidate]:
        """Returns the candidates with what one run of each has shown. This needs no quiet machine."""
        (expected, *calls), _constants = self._calls(placed, [reference, *candidates])
        wanted, _ = self._output(placed, reference, expected)
        is_fp8 = reference.tactic.precision(placed.layer) == "fp8"  # whose tensor cores add with few digits
        checked, precision = [], "fp8" if is_fp8 else placed.precision
        for candidate, call in zip(candidates, calls, strict=True):
            got, packed = self._output(placed, candidate, call)
            error = tactic_error(got, wanted)
            is_wrong = error > tactic_tolerance(precision, _rounded_to(placed.layer)) + candidate.tactic.added_error
            problem = f"its result is off by {error:.0e}" if is_wrong else ""
            checked.append(dataclasses.replace(candidate, problem=problem, packed=packed))
        return checked

    def time(self, placed: PlacedLayer, checked: Sequence[Candidate]) -> list[Trial]:
        """Returns a trial for each checked candidate: its time, or how far its result is from the reference's."""
        calls, _constants = self._calls(placed, checked)
        correct = {n: (calls[n], each.packed) for n, each in enumerate(checked) if not each.problem}
        times = self._time(placed.layer, correct)
        return [
            Trial(str(candidate.tactic), None, candidate.problem, Rejection.WRONG_RESULT)
            if candidate.problem
            else Trial(str(candidate.tactic), times[n])
            for n, candidate in enumerate(checked)
        ]

    def _calls(self, placed: PlacedLayer, candidates: Sequence[Candidate]) -> tuple[list[KernelCall], list[Memory]]:
        """Returns a call of each candidate, still without its weights, and the constants that must outlive them."""
        layer = placed.layer
        constants = {
            operand.slot: self.device.hold(operand.arranged(argument))
            for operand, argument in zip(layer.operands, placed.arguments, strict=True)
            if isinstance(argument, np.ndarray) and operand is not layer.weights
        }
        pointers = list(self._operand_addresses(layer))
        if on_device := layer.device_sizes:
            table = [self.sizes.get(number, 0) for number in range(evaluate(on_device.table.span, self.sizes))]
            constants[on_device.table.slot] = self.device.hold(np.array(table, on_device.table.dtype))
        for slot, memory in constants.items():
            pointers[slot] = memory.address
        workspace = self._block("workspace", max(evaluate(each.kernel.workspace, self.sizes) for each in candidates))
        work = evaluate(work_of(layer.operations, layer.traffic), self.sizes)
        passed = [pointer - self._added_by_kernel(layer, slot) for slot, pointer in enumerate(pointers)]
        calls = [KernelCall("", each.kernel, list(passed), self.sizes, workspace, work) for each in candidates]
        return calls, list(constants.values())

    def _added_by_kernel(self, layer: Layer, slot: int) -> int:
        """Returns the bytes by which the kernel itself moves a pointer."""
        offsets = layer.device_sizes.offsets if layer.device_sizes else ()
        return evaluate(offsets[slot], self.sizes) * layer.operands[slot].dtype.itemsize if slot < len(offsets) else 0

    def _block(self, name: object, size: int, noise: DType | None = None) -> int:
        """Returns the address of a named buffer that is reused from layer to layer.

        With `noise`, it holds random values of that type. Integers wider than INT8 may be indices, so they are 0.
        """
        if name not in self._blocks or self._blocks[name].size < size:
            self._blocks.pop(name, None)
            memory = self._blocks[name] = self.device.allocate(size)
            if noise is not None:
                values = np.random.default_rng(0).standard_normal(NOISE_PERIOD) * _NOISE_STD.get(noise, is_float(noise))
                period = self.device.hold((np.abs(values) if noise == UINT8 else values).astype(noise))
                for start in range(0, size, period.size):
                    self.device.copy(memory.address + start, period.address, min(period.size, size - start))
        return self._blocks[name].address

    def _operand_addresses(self, layer: Layer) -> Iterator[int]:
        """Yields an address for each operand. The sources of one type share one buffer of noise."""
        result, *sources = (range(0) if x.is_constant else x.reach(self.sizes) for x in layer.operands)
        yield self._block("result", len(result)) - result.start
        spans = [aligned(-reach.start) + aligned(reach.stop) for reach in sources]
        starts = itertools.accumulate(spans, initial=0)
        for operand, reach, start in zip(layer.operands[1:], sources, starts, strict=False):
            yield self._block(operand.dtype, sum(spans), operand.dtype) + start + aligned(-reach.start)

    def _output(
        self, placed: PlacedLayer, candidate: Candidate, call: KernelCall
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Runs a candidate once. Returns chunks of its result's memory, padding included, and its packed weights."""
        layer, packed, held = placed.layer, None, None
        if layer.weights is not None:
            weights = placed.arguments[layer.weights.slot]
            assert isinstance(weights, np.ndarray)
            packed = np.ascontiguousarray(candidate.tactic.pack(layer, self.device.target, weights))
            held = self.device.hold(packed)
            call.pointers[layer.weights.slot] = held.address
            packed = np.broadcast_to(np.zeros((), packed.dtype), packed.shape)  # only its size is still needed
        reach = layer.result.reach(self.sizes)
        start = call.pointers[0] + self._added_by_kernel(layer, 0) + reach.start
        self.device.fill(start, len(reach), 0xFF)  # NaN, so that an element that is never written shows
        schedule = self.device.schedule([call])
        with self.device.exclusive():
            schedule.enqueue()
            self.device.wait()
        chunks = [self.device.read(start + at, count) for at, count in _compared_chunks(len(reach))]
        return np.concatenate(chunks).view(layer.result.dtype), packed

    def _time(self, layer: Layer, calls: dict[int, tuple[KernelCall, np.ndarray | None]]) -> dict[int, float]:
        """Returns each call's best time. Rounds interleave the calls, so noise hits all alike; slow ones drop out."""
        largest = max([aligned(packed.nbytes) for _, packed in calls.values() if packed is not None], default=0)
        best = dict.fromkeys(calls, float("inf"))
        contenders, repeats, schedule = list(calls), 1, None
        loaded = {}  # a kernel stays loaded only while one of its schedules is held
        for round_number in range(ROUNDS if calls else 0):
            schedules = []
            for number in contenders[-1:] + contenders:  # the first only wakes the device up
                call, packed = calls[number]
                chain = [self._repeated_call(layer, call, packed, largest, n) for n in range(repeats)]
                schedule = loaded[number] = self.device.schedule(chain, schedule)
                schedules.append(schedule)
            with self.device.exclusive():
                measured = self.device.seconds(schedules)[1:]
            for number, seconds in zip(contenders, measured, strict=True):
                best[number] = min(best[number], seconds / repeats)
            fastest = min(best.values())
            if round_number:
                cutoff = fastest * (1 + 1 / round_number**1.5)
                contenders = [number for number in contenders if best[number] < cutoff]
            repeats = min(max(round(SHORTEST_RUN / fastest), 1), MOST_REPEATS)
            if len(contenders) == 1 and round_number:
                break
        return best

    def _repeated_call(
        self, layer: Layer, call: KernelCall, packed: np.ndarray | None, largest: int, number: int
    ) -> KernelCall:
        """Returns the call as launch `number` of a chain, with its weights at the next place in the ring buffer."""
        pointers = list(call.pointers)
        if layer.weights is not None and packed is not None:
            self._ring_offset = self._ring_offset if self._ring_offset < self._ring_size else 0
            ring = self._block(("ring", packed.dtype), self._ring_size + 2 * largest, packed.dtype)
            pointers[layer.weights.slot] = ring + self._ring_offset
            self._ring_offset += aligned(packed.nbytes)
        return KernelCall("", call.kernel, pointers, call.sizes, call.workspace, call.work, range(number)[-1:])


def _rounded_to(layer: Layer) -> DType:
    """The type whose rounding a layer's result has. A float has a byte's, if it was quantised and dequantised."""
    is_requantized = any(node.op == "round_to_byte" for node in walk(*expressions(layer.op)))
    return INT8 if is_requantized and layer.result.dtype == FLOAT32 else layer.result.dtype


def _compared_chunks(size: int) -> list[tuple[int, int]]:
    """Returns the offset and the length of each chunk of a result that is compared."""
    if size <= COMPARED_CHUNKS * CHUNK_BYTES:
        return [(0, size)]
    starts = ((size - CHUNK_BYTES) * n // (COMPARED_CHUNKS - 1) for n in range(COMPARED_CHUNKS))
    return [(start // 8 * 8, CHUNK_BYTES) for start in starts]
