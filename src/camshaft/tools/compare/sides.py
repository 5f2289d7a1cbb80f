"""The two things that can be compared: an engine, which runs its own kernels, and a model, which ONNX Runtime runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from camshaft.errors import InputError, ModelError
from camshaft.io.samples import TensorInfo
from camshaft.lowering.inputs import declare_inputs
from camshaft.lowering.naming import name_of
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.plugins.definitions import without_plugins
from camshaft.program.program import HostStep, Segment, shown_shape
from camshaft.quantize.qdq import quantized_name
from camshaft.runtime.engine import Engine
from camshaft.runtime.inner_tensors import inner_tensors
from camshaft.runtime.watching import ResolvedPlan, Watcher
from camshaft.tools.convert.checks import made_up_feeds
from camshaft.tools.measuring.bench import sample_inputs
from camshaft.tools.measuring.steps import layers_by_segment, reported_layer

Arrays = Mapping[str, np.ndarray]
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Producer:
    """The layer or node that produces a tensor."""

    name: str
    kind: str
    nodes: tuple[str, ...] = ()  # the model's nodes that were fused into it
    tactic: str = ""


Receiver = Callable[[str, np.ndarray, Producer], None]


class ComparisonSide(ABC):
    """One side of a comparison: something that runs on inputs and can show its inner tensors."""

    name: str
    runner: str  # what runs it, as the report words it
    precision: str
    outputs: list[str]

    @property
    @abstractmethod
    def input_names(self) -> list[str]: ...

    @abstractmethod
    def inputs(self, shapes: Shapes) -> list[TensorInfo]: ...

    @abstractmethod
    def random_inputs(self, shapes: Shapes) -> Arrays: ...

    @abstractmethod
    def inner_tensors(self) -> set[str]:
        """Returns the names of the inner tensors that it can show."""

    @abstractmethod
    def run(self, feed: Arrays, wanted: Collection[str], receive: Receiver) -> Arrays:
        """Returns the outputs, and hands the `wanted` inner tensors to `receive` in topological order."""


class EngineSide(ComparisonSide):
    """An engine, whose inner tensors are read from its arena between kernel launches."""

    def __init__(self, engine: Engine, name: str, options: Mapping[str, Any] | None = None) -> None:
        """`options` are those of the engine's build. Their scales dequantise the tensors that are stored as INT8."""
        self.engine = engine
        self.name = name
        self.precision = engine.report.precision
        self.runner = f"{engine.device.name}, {self.precision}"
        self.outputs = [x.name for x in engine.outputs]
        scales = (options or {}).get("scales", {})
        smoothed = (options or {}).get("gains", {})
        segments = [step for step in engine.program.body.steps if isinstance(step, Segment)]
        self._stored = {location.name for segment in segments for location in segment.plans[0].locations}
        self._quantized = {
            quantized_name(name): (name, scale)
            for name, scale in scales.items()
            if quantized_name(name) in self._stored and name not in self._stored and name not in smoothed
        }
        self._stored -= set(smoothed)  # their channels are scaled, so they are not the model's tensors

    @property
    def input_names(self) -> list[str]:
        return [x.name for x in self.engine.inputs]

    def inputs(self, shapes: Shapes) -> list[TensorInfo]:
        return self.engine.inputs

    def random_inputs(self, shapes: Shapes) -> Arrays:
        return sample_inputs(self.engine, shapes)

    def inner_tensors(self) -> set[str]:
        return (self._stored - self._quantized.keys()) | {name for name, _ in self._quantized.values()}

    def _dequantized(self, name: str, array: np.ndarray) -> tuple[str, np.ndarray]:
        if name not in self._quantized:
            return name, array
        name, scale = self._quantized[name]
        return name, array * np.float32(scale * 127 / np.iinfo(array.dtype).max)  # UINT8 has a finer scale

    def run(self, feed: Arrays, wanted: Collection[str], receive: Receiver) -> Arrays:
        program, pending = self.engine.program, set(wanted)
        layers = layers_by_segment(program, self.engine.report)
        hosts = {port.name: step for step in program.body.steps if isinstance(step, HostStep) for port in step.outputs}

        def read_inner_tensors(resolved: ResolvedPlan) -> None:
            for location, stored in inner_tensors(resolved):
                name, array = self._dequantized(location.name, stored)
                if name not in pending:
                    continue
                pending.remove(name)
                if location.after >= 0:
                    launch = resolved.plan.launches[location.after]
                    nodes = reported_layer(layers[id(resolved.segment)], location.after, launch.name).nodes
                    receive(name, array, Producer(launch.name, launch.kind, nodes, launch.tactic))
                elif host := hosts.get(resolved.segment.inputs[location.region].name):
                    receive(name, array, Producer(host.name, type(host.work).__name__))

        class Reader(Watcher):
            def before_launch(self, resolved: ResolvedPlan) -> None:
                read_inner_tensors(resolved)

        try:
            outputs = self.engine.run(feed)  # as users run it
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        if pending:
            self.engine.watch(feed, Reader())
        return outputs


class ModelSide(ComparisonSide):
    """A model, which ONNX Runtime runs with its inner tensors added as outputs."""

    runner = "ONNX Runtime, optimisations off"

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name = model, name
        types = {x.dtype for x in [*model.inputs, *model.ir.graph.outputs]}
        self.precision = "bf16" if ir.DataType.BFLOAT16 in types else "fp16" if ir.DataType.FLOAT16 in types else "fp32"
        self.outputs = list(dict.fromkeys(str(value.name) for value in model.ir.graph.outputs))
        self._producers = {value.name: node for node in model.ir.graph for value in node.outputs if value.name}
        self._session: Any = None

    @property
    def input_names(self) -> list[str]:
        return [str(value.name) for value in self.model.inputs]

    def inputs(self, shapes: Shapes) -> list[TensorInfo]:
        declared = declare_inputs(self.model.inputs, shapes)
        return [
            TensorInfo(name, x.dtype, shown_shape(x.shape, declared.labels)) for name, x in declared.tensors.items()
        ]

    def random_inputs(self, shapes: Shapes) -> Arrays:
        return made_up_feeds(self.model, shapes)[0]

    def inner_tensors(self) -> set[str]:
        return set(self._producers)

    def run(self, feed: Arrays, wanted: Collection[str], receive: Receiver) -> Arrays:
        self._session = self._session or self._open([name for name in self._producers if name in wanted])
        names = [x.name for x in self._session.get_outputs() if x.type in _NUMPY_TYPES]
        if not names:  # ONNX Runtime would take that for all
            return {}
        try:
            found = dict(zip(names, self._session.run(names, dict(feed)), strict=True))
        except Exception as error:  # its errors share no base class
            reason = str(error).strip()[-300:]
            raise InputError(f"ONNX Runtime failed on {self.name} ({reason}); give real inputs with --input") from error
        for name, node in self._producers.items():
            if name in wanted and name in found:
                receive(name, found[name], Producer(name_of(node), node.op_type))
        return {name: found[name] for name in self.outputs if name in found}

    def _open(self, inner: list[str]) -> Any:
        opened = self.model.copy()
        made = {value.name: value for node in opened.ir.graph for value in node.outputs}
        opened.ir.graph.outputs.extend(made[name] for name in inner if name not in self.outputs)
        try:
            return without_plugins(opened).session()
        except Exception as error:  # its errors share no base class
            reason = str(error).strip()[-300:]
            raise ModelError(
                f"ONNX Runtime cannot load {self.name} ({reason}); build an engine from it and compare that"
            ) from error


_NUMPY_TYPES = {
    f"tensor({name})"
    for name in ["bool", "float16", "float", "double", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64))]
}
