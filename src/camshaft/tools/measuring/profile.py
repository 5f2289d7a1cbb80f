"""Times each layer and each host step of an engine, also inside If and Loop."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from camshaft.ir.extents import evaluate
from camshaft.program.program import HostStep
from camshaft.program.report import LayerReport
from camshaft.runtime.engine import Engine
from camshaft.runtime.watching import ResolvedPlan, Watcher
from camshaft.timing.compute import StepClock
from camshaft.tools.measuring.roofline import Peaks
from camshaft.tools.measuring.steps import all_steps, layers_by_segment, reported_layer

RUNS = 7
LayerKey = tuple[int, int]  # a step's place in `all_steps`, and a launch's number in it


@dataclass(frozen=True)
class LayerTime:
    """The time of one layer or host step."""

    name: str
    kind: str
    tactic: str
    ms: float  # of all its runs in one call of the engine
    floor_ms: float | None = None  # the roofline of those runs, if the device's peaks are known
    gflops: float = 0.0
    gigabytes_per_second: float = 0.0
    bound: str = ""  # the `RooflineBound`, if there is a roofline
    runs: int = 1  # one for each iteration, in a Loop


def time_layers(engine: Engine, inputs: Mapping[str, Any], peaks: Peaks | None) -> dict[LayerKey, LayerTime]:
    """Returns the time of each layer and host step that these inputs reach, in the engine's order."""
    clocks = [StepClock() for _ in range(1 if engine.program.is_one_segment else RUNS)]
    for clock in clocks:
        engine.watch(inputs, clock)
    runs, layers = clocks[0].runs, layers_by_segment(engine.program, engine.report)
    launches: dict[int, dict[int, LayerTime]] = {}

    class LaunchTimer(Watcher):
        def before_launch(self, resolved: ResolvedPlan) -> None:
            if (key := id(resolved.segment)) not in launches:
                own_peaks = peaks if resolved.device is engine.device else None
                launches[key] = dict(_launches(resolved, layers[key], runs[key], own_peaks))

    engine.watch(inputs, LaunchTimer())
    found: dict[LayerKey, LayerTime] = {}
    for place, step in enumerate(all_steps(engine.program.body)):
        found |= {(place, number): timed for number, timed in launches.get(id(step), {}).items()}
        if isinstance(step, HostStep) and runs[id(step)]:
            ms = 1e3 * statistics.median(clock.seconds[id(step)] for clock in clocks)
            found[place, 0] = LayerTime(step.name, type(step.work).__name__, "on the host", ms, runs=runs[id(step)])
    return found


def _launches(
    resolved: ResolvedPlan, layers: Sequence[LayerReport], runs: int, peaks: Peaks | None
) -> Iterator[tuple[int, LayerTime]]:
    """Yields the number and the time of each launch of a segment that runs `runs` times in a call."""
    calls, device = resolved.calls(), resolved.device
    if not calls:
        return
    whole = device.schedule([dataclasses.replace(x, after=range(n)[-1:]) for n, x in enumerate(calls.values())])
    whole.enqueue()
    device.wait()
    times = device.seconds_by_call(whole, RUNS)
    if device.kind == "cpu":  # each time includes a native call, which the engine pays only once
        overhead = sum(times) - statistics.median(device.seconds([whole] * RUNS))
        call = min(max(overhead / len(times), 0), 0.9 * min(times))
        times = [seconds - call for seconds in times]
    for number, seconds in zip(calls, times, strict=True):
        launch = resolved.plan.launches[number]
        operations, traffic = (evaluate(count, resolved.sizes) for count in (launch.operations, launch.traffic))
        precision = reported_layer(layers, number, launch.name).precision
        roofline, bound = peaks.roofline(operations, traffic, precision) if peaks else (None, "")
        seconds = max(seconds, 1e-9)
        speeds = operations / seconds / 1e9, traffic / seconds / 1e9
        ms = 1e3 * runs * seconds
        floor_ms = None if roofline is None else 1e3 * runs * roofline
        yield number, LayerTime(launch.name, launch.kind, launch.tactic, ms, floor_ms, *speeds, bound, runs)
