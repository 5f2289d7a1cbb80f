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
from camshaft.runtime.program import HostStep, Port, sizes_in
from camshaft.runtime.timing import bind_copies, compute_seconds, seconds_by_step

# What an H100 does in a second at best. Float32 takes three TF32 products.
H100_OPERATIONS = {"fp16": 790e12, "tf32": 790e12 / 2, "fp32": 790e12 / 6}
H100_BYTES = 3e12
H100_LAUNCH = 1e-6  # seconds for the shortest kernel, overlapped with its neighbours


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
    floor_ms: float | None = None  # the larger of its arithmetic and its traffic at the device's peak, if that is known
    gflops: float = 0.0
    gigabytes_per_second: float = 0.0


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
    layers = (_layers if len(engine.body.steps) == 1 else _steps)(engine, arrays)
    copying = max(latency.median - compute.median, 0)
    return Measurement(engine.device.name, shapes, len(calls), latency, compute, copying, 1e3 / latency.mean, layers)


def _steps(engine: Engine, inputs: Mapping[str, Any]) -> list[LayerTime]:
    """An engine with host steps is timed by step."""
    times, found = np.median([seconds_by_step(engine, inputs) for _ in range(7)], axis=0), []
    for step, seconds in zip(engine.program.body.steps, times.tolist(), strict=True):
        if isinstance(step, HostStep):
            found.append(LayerTime(step.name, type(step.work).__name__, "on the host", 1e3 * seconds))
        elif launches := step.plans[0].launches:
            found.append(
                LayerTime(
                    f"{launches[0].name} to {launches[-1].name}", "Segment", f"{len(launches)} layers", 1e3 * seconds
                )
            )
    return found


def _layers(engine: Engine, inputs: Mapping[str, Any]) -> list[LayerTime]:
    call, found = bind_copies(engine, inputs), []
    call.enqueue()
    call.wait()
    assert call.frame
    for launch, seconds in zip(call.frame.launches, engine.device.seconds_by_call(call.frame.schedule, 7), strict=True):
        operations, traffic = (evaluate(count, engine.sizes(inputs)) for count in (launch.operations, launch.traffic))
        floor, seconds = None, max(seconds, 1e-9)
        if "H100" in engine.device.name:
            floor = 1e3 * max(operations / H100_OPERATIONS[engine.report.precision], traffic / H100_BYTES, H100_LAUNCH)
        found.append(
            LayerTime(
                launch.name,
                launch.kind,
                launch.tactic,
                1e3 * seconds,
                floor,
                operations / seconds / 1e9,
                traffic / seconds / 1e9,
            )
        )
    return found
