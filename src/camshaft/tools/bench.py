"""Measures an engine: whole calls, its kernels alone, and each layer beside its floor."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from camshaft.builder.samples import made_up_inputs
from camshaft.errors import OptionError
from camshaft.graph.extents import evaluate
from camshaft.graph.indexing import concrete
from camshaft.runtime.engine import Engine
from camshaft.runtime.program import Port, sizes_in
from camshaft.runtime.timing import bind_copies, compute_seconds

# A multiprocessor's share of what an H100 was measured to do, by precision; then its memory and a launch.
H100 = {"fp16": 790e12 / 132, "tf32": 395e12 / 132, "fp32": 395e12 / 3 / 132}, 3e12, 2e-6


@dataclass(frozen=True)
class Spread:
    """In milliseconds."""

    min: float
    median: float
    mean: float
    p90: float
    p95: float
    p99: float

    @staticmethod
    def of(seconds: Sequence[float]) -> "Spread":
        ms = 1e3 * np.array(seconds)
        return Spread(*map(float, [ms.min(), np.median(ms), ms.mean(), *np.percentile(ms, [90, 95, 99])]))


@dataclass(frozen=True)
class LayerTime:
    name: str
    kind: str
    tactic: str
    ms: float
    floor_ms: float | None  # the larger of its arithmetic and its traffic at the device's peak, if that is known
    gflops: float
    gigabytes_per_second: float


@dataclass(frozen=True)
class Measurement:
    device: str
    shapes: dict[str, tuple[int, ...]]
    runs: int
    latency: Spread  # of `run`, from NumPy arrays to NumPy arrays
    compute: Spread  # of the kernels alone
    copy_ms: float  # the rest of a median call: copies to and from the device, and checks
    calls_per_second: float
    layers: list[LayerTime]


def sample_inputs(engine: Engine, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Made-up inputs of the given shapes, or else of the sizes that the engine was tuned for."""
    ports = {port.name: port for port in engine.program.inputs}
    if unknown := [name for name in shapes if name not in ports]:
        raise OptionError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, ports))}")
    sizes = dict(enumerate(engine.program.usual)) | sizes_in({name: port.shape for name, port in ports.items()}, shapes)
    wanted = [Port(name, port.dtype, shapes.get(name) or concrete(port.shape, sizes)) for name, port in ports.items()]
    return made_up_inputs(wanted, sizes)


def measure(engine: Engine, inputs: Mapping[str, Any], duration: float = 2.0) -> Measurement:
    arrays, calls = engine.accept(inputs), list[float]()
    engine.run(arrays)
    until = time.perf_counter() + duration / 2
    while (began := time.perf_counter()) < until or len(calls) < 5:
        engine.run(arrays)
        calls.append(time.perf_counter() - began)
    latency, compute = Spread.of(calls), Spread.of(compute_seconds(engine, arrays, duration / 2))
    shapes = {name: tuple(array.shape) for name, array in arrays.items()}
    copying = max(latency.median - compute.median, 0)
    return Measurement(engine.device.name, shapes, len(calls), latency, compute, copying, 1e3 / latency.mean, _layers(engine, arrays))


def _layers(engine: Engine, inputs: Mapping[str, Any]) -> list[LayerTime]:
    call, found = bind_copies(engine, inputs), []
    call.enqueue()
    call.wait()
    for frame in call.frames:
        for launch, each, seconds in zip(frame.launches, frame.schedule.calls, engine.device.seconds_by_call(frame.schedule, 7), strict=True):
            operations, traffic = (evaluate(count, each.sizes) for count in (launch.operations, launch.traffic))
            floor = None
            if "H100" in engine.device.name:
                rates, bandwidth, start = H100
                floor = 1e3 * max(operations / rates[engine.report.precision] / engine.device.units, traffic / bandwidth, start)
            seconds = max(seconds, 1e-9)
            found.append(LayerTime(launch.name, launch.kind, launch.tactic, 1e3 * seconds, floor, operations / seconds / 1e9, traffic / seconds / 1e9))
    return found
