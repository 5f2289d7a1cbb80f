"""The contents of trtexec's four JSON files, under its own keys."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from camshaft.cli.trtexec.bindings import dimensions_text
from camshaft.io.files import atomic_output
from camshaft.ir.dtypes import in_numpy_type
from camshaft.ir.indexing import concrete
from camshaft.program.program import HostStep, Segment
from camshaft.program.report import LayerReport
from camshaft.runtime.engine import Engine
from camshaft.timing.query import Query
from camshaft.tools.inspect.layer_kinds import LayerKind
from camshaft.tools.measuring.profile import time_layers
from camshaft.tools.measuring.steps import all_steps, layers_by_segment, reported_layer

Entry = dict[str, Any]
LAYER_TYPES = {"Conv": "Convolution", "Depthwise": "Convolution", "ConvTranspose": "Deconvolution"}
LAYER_TYPES |= {"MatMul": "MatrixMultiply", "Map": "PointWise"}


def write_json(path: Path, content: Any) -> None:
    """Writes a JSON file, a list with one element on each line."""
    if isinstance(content, list):
        text = "[\n" + ",\n".join(map(json.dumps, content)) + "\n]"
    else:
        text = json.dumps(content, indent=1)
    with atomic_output(path) as file:
        file.write(f"{text}\n".encode())


def times(queries: Sequence[Query]) -> list[Entry]:
    """Returns the entries of `--exportTimes`."""

    def entry(query: Query) -> Entry:
        spans = {"Enq": query.enqueue, "H2d": query.copy_in, "Compute": query.compute, "D2h": query.copy_out}
        seconds: dict[str, float] = {}
        for stage, span in spans.items():
            seconds |= {f"start{stage}": span.start, f"end{stage}": span.end}
        seconds |= {stage.lower(): span.length for stage, span in spans.items() if stage != "Enq"}
        return {f"{key}Ms": 1e3 * value for key, value in (seconds | {"latency": query.latency}).items()}

    return list(map(entry, queries))


def outputs(arrays: Mapping[str, np.ndarray]) -> list[Entry]:
    """Returns the entries of `--exportOutput`. NaN and infinity become null, and booleans 0 and 1."""

    def values(array: np.ndarray) -> list[Any]:
        flat = array.astype(np.uint8).ravel() if array.dtype == bool else in_numpy_type(array).ravel()
        return np.where(np.isfinite(flat), flat.astype(object), np.array(None)).tolist()

    return [{"name": name, "dimensions": dimensions_text(x.shape), "values": values(x)} for name, x in arrays.items()]


def profile(engine: Engine, inputs: Mapping[str, Any], count: int) -> list[Entry]:
    """Returns the entries of `--exportProfile`, from `count` rounds of timing each layer."""
    rounds = [time_layers(engine, inputs, None) for _ in range(count)]
    layers = layers_by_segment(engine.program, engine.report)
    steps = list(all_steps(engine.program.body))
    samples = {where: [each[where].ms for each in rounds if where in each] for where in rounds[0]}
    total = sum(map(sum, samples.values())) or 1
    entries: list[Entry] = [{"count": count}]
    for (place, number), ms in samples.items():
        step, name = steps[place], rounds[0][place, number].name
        entries.append({
            "name": name if isinstance(step, HostStep) else _name(reported_layer(layers[id(step)], number, name)),
            "timeMs": sum(ms),
            "averageMs": statistics.fmean(ms),
            "medianMs": statistics.median(ms),
            "percentage": 100 * sum(ms) / total,
        })  # fmt: skip
    return entries


def layer_info(engine: Engine, is_detailed: bool) -> Entry:
    """Returns the content of `--exportLayerInfo`."""
    layers = layers_by_segment(engine.program, engine.report)
    found: list[Entry] = []
    for step in all_steps(engine.program.body):
        if isinstance(step, HostStep):
            found.append(_layer(step.name, type(step.work).__name__, "on the host", [], []))
        else:
            found += _launches(engine, step, layers[id(step)])
    bindings = [info.name for info in engine.inputs + engine.outputs]
    return {"Layers": found if is_detailed else [layer["Name"] for layer in found], "Bindings": bindings}


def _launches(engine: Engine, segment: Segment, layers: Sequence[LayerReport]) -> Iterator[Entry]:
    """Yields an entry for each layer of a segment. A tensor between two layers is named after its producer."""
    program = engine.program
    ports = segment.inputs + segment.outputs
    sizes = dict(segment.plans[0].tuned_for)
    names = {port.name: port.name for port in program.inputs}
    names |= {result: port.name for result, port in zip(program.body.results, program.outputs, strict=True)}
    made: list[Entry] = []
    for layer, launch in zip(layers, segment.plans[0].launches, strict=True):
        written, *read = (region for region, _ in launch.arguments)
        name = names.get(ports[written].name) if written < len(ports) else None
        made.append(_tensor(name or layer.name, layer.shape, layer.dtype, layer.device))
        fed = [port for region, port in enumerate(segment.inputs) if region in read and port.name in names]
        sources = [_tensor(names[x.name], concrete(x.shape, sizes), x.dtype.name, layer.device) for x in fed]
        sources += [made[earlier] for earlier in layer.reads]
        kind = LayerKind.parse(layer.kind)
        entry = _layer(_name(layer), kind.primitive, layer.tactic, sources, made[-1:])
        if kind.kernel_shape is not None:
            entry |= {"Kernel": list(kind.kernel_shape), "OutMaps": layer.shape[1]}
        yield entry


def _name(layer: LayerReport) -> str:
    return " + ".join(layer.nodes) or layer.name


def _layer(name: str, kind: str, tactic: str, inputs: list[Entry], results: list[Entry]) -> Entry:
    return {
        "Name": name,
        "LayerType": LAYER_TYPES.get(kind, kind),
        "Inputs": inputs,
        "Outputs": results,
        "ParameterType": LAYER_TYPES.get(kind, kind),
        "TacticName": tactic,
        "TacticValue": f"0x{xxhash.xxh3_64_hexdigest(tactic.encode())}",
    }


def _tensor(name: str, shape: Sequence[int], dtype: str, device: str) -> Entry:
    return {
        "Name": name,
        "Location": "Device" if device == "cuda" else "Host",
        "Dimensions": list(shape),
        "Format/Datatype": dtype.replace("bfloat", "bf").replace("float", "fp").upper(),
    }
