"""Where a graph is fed and where it is read: as the user says, as its signature says, or as it looks."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from camshaft.errors import OptionError
from camshaft.readers.emitter import Emitter, Value
from camshaft.readers.reading import Reading
from camshaft.readers.tensorflow.graph import Graph, Node, Program, Tensor
from camshaft.readers.tensorflow.outcomes import Missing, Problem

Sizes = Sequence[int | None] | None
PLACEHOLDERS = ("Placeholder", "PlaceholderV2")
PIPELINES = re.compile(r"IteratorGetNext(Sync)?|QueueDequeue(Many|UpTo)?(V2)?")  # fed in the place of a data set
SCALARS_SINCE = 22  # before this version of GraphDef, a placeholder's empty shape also stood for an unknown one
# The first result of front ends, which do not state it.
DECODED: dict[str, tuple[Any, Sizes]] = {
    "AudioSpectrogram": (np.float32, [None] * 3),
    "DecodeBmp": (np.uint8, [None] * 3),
    "DecodeGif": (np.uint8, [None] * 4),
    "DecodeJpeg": (np.uint8, [None] * 3),
    "DecodePng": (np.uint8, [None] * 3),
    "DecodeWav": (np.float32, [None] * 2),
    "Mfcc": (np.float32, [None] * 3),
}
NO_OUTPUT = re.compile(
    r"NoOp|Assert|Const|Placeholder.*|Var(iable|Handle|IsInit).*|IsVariableInit.*|Assign.*|(Resource)?(Sparse)?Apply.*"
    r"|Save.*|Restore.*|MergeV2.*|.*Summary.*|.*Grad(V\d)?|.*BackpropFilter.*|Switch|Enter|NextIteration|.*Queue.*"
    r"|.*Iterator.*|.*Table.*|TensorArray(Close|Size)?V3"
)
LEFT_OVER = re.compile(r"(^|/)(while|cond)(_\d+)?/(Exit|Merge|Identity)(_\d+)?$")  # results that the author did not use
TRAINING_SCOPE = re.compile(r"(^|/)(gradients|save|report_uninitialized_\w+)(_\d+)?/")


@dataclass(frozen=True)
class Port:
    tensor: Tensor
    sizes: Sizes = None
    element: np.dtype | None = None


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port] = field(default_factory=dict)
    outputs: dict[str, Port] = field(default_factory=dict)

    def port(self, name: str) -> Port:
        return self.inputs.get(name) or self.outputs.get(name) or Port(Tensor.named(name))


class Feeds:
    """The tensors that become inputs if the outputs turn out to need them."""

    def __init__(self, op: Emitter, program: Program, signature: Signature, reading: Reading) -> None:
        self._op, self._program, self._shapes = op, program, reading.shapes
        self._by_node: dict[str, dict[int, tuple[str, Port]]] = {}
        self.made: dict[str, Any] = {}
        for tensor in _sources(program.main):
            self._add(f"{tensor.node}:{tensor.at}", Port(tensor))
        for name in reading.shapes if reading.inputs is None and not signature.inputs else ():
            node = program.main.nodes.get(Tensor.named(name).node)
            if node and (node.name in self._by_node or node.type.startswith("Placeholder")):
                self._add(name, signature.port(name))  # under the user's spelling, with or without ":0"
        for name in [*signature.inputs, *(reading.inputs or ())]:
            self._add(name, signature.port(name))
        offered = list(reading.inputs or signature.inputs or self.names)
        if unknown := [name for name in reading.shapes if name not in self.names]:
            raise OptionError(f"the model has no input {unknown[0]!r}; its inputs are {', '.join(map(repr, offered))}")

    @property
    def names(self) -> list[str]:
        return [name for ports in self._by_node.values() for name, _ in ports.values()]

    def _add(self, name: str, port: Port) -> None:
        self._by_node.setdefault(port.tensor.node, {})[port.tensor.at] = name, port

    def replacing(self, path: str, node: Node, found: Mapping[int, Any]) -> dict[int, Any]:
        """Inputs for those of a node's results that are fed. `found` is what the node itself came to."""
        fed = {}
        for at, (name, port) in self._by_node.get(path, {}).items():
            if name in self.made:
                raise OptionError(f"several functions of the model have a tensor {name!r}; cut at another")
            fed[at] = self.made[name] = self._input(name, port, node, found.get(at))
        return fed

    def _input(self, name: str, port: Port, node: Node, found: Any) -> Value | Missing:
        element, declared = self._stated(node, port.tensor.at)
        if isinstance(found, Value) and found.dtype is not None:
            is_default = node.type == "PlaceholderWithDefault"
            element, declared = found.element, declared if found.shape is None or is_default else found.sizes
        element = np.dtype(port.element or element)
        if element.kind in "Oc":
            reason = "inputs must be real numbers; name a later tensor with inputs="
            return Missing([], Problem(node.name, node.type, reason, is_unsupported=True))
        declared = (
            port.sizes
            if port.sizes is not None and (declared is None or len(declared) == len(port.sizes))
            else declared
        )
        sizes = declared
        if name in self._shapes:
            sizes = _fixed_sizes(name, self._shapes[name])
            is_binding = node.type in PLACEHOLDERS and (declared or self._program.version >= SCALARS_SINCE)
            if is_binding and declared is not None and not _fits(sizes, declared):
                shown = ["?" if size is None else size for size in declared]
                raise OptionError(
                    f"the input {name!r} has the shape {shown} in the model, which {self._shapes[name]} does not fit"
                )
        stem = re.sub(r"\W", "_", name.removesuffix(":0"))
        stem += f"_{len(self.made)}" * any(re.sub(r"\W", "_", other.removesuffix(":0")) == stem for other in self.made)
        named = None if sizes is None else [f"{stem}_dim{at}" if n is None else n for at, n in enumerate(sizes)]
        return self._op.input(name, element, named)

    def _stated(self, node: Node, at: int) -> tuple[Any, Sizes]:
        """The type and shape of a result, as far as the file tells."""
        attributes = node.attributes
        element, sizes = (np.int32, []) if (node.type, at) == ("DecodeWav", 1) else DECODED.get(node.type, (None, None))
        types = [x for key in ("output_types", "component_types", "Tout") for x in _listed(attributes.get(key))[at:]]
        types += [attributes[key] for key in ("dtype", "DstT", "out_type", "output_type") if key in attributes]
        readers = [x for x in self._program.main.readers.get(node.name, []) if x.inputs[:1] == [Tensor(node.name, at)]]
        guesses = [x.attributes.get(key) for x in readers for key in ("T", "SrcT")] + [attributes.get("T"), np.float32]
        shapes = _listed(attributes.get("shape")) if node.type.startswith("Placeholder") else []
        shapes += [x for key in ("output_shapes", "_output_shapes") for x in _listed(attributes.get(key))[at : at + 1]]
        known = [shape.sizes for shape in shapes if shape.sizes is not None]
        return next(x for x in [*types, element, *guesses] if x is not None), next(
            filter(None, known), known[0] if known else sizes
        )


def _listed(attribute: Any) -> list[Any]:
    return [] if attribute is None else list(attribute) if isinstance(attribute, list) else [attribute]


def _fits(sizes: Sequence[int | None], declared: Sequence[int | None]) -> bool:
    return len(sizes) == len(declared) and all(d in (None, n) for n, d in zip(sizes, declared, strict=True))


def _fixed_sizes(name: str, given: Any) -> list[int | None]:
    """From one shape, or from (smallest, usual, largest)."""
    try:
        shapes = given if len(given) == 3 and hasattr(given[0], "__len__") else [given]
        columns = [{-1 if n is None else operator.index(n) for n in column} for column in zip(*shapes, strict=True)]
    except (TypeError, ValueError):
        raise OptionError(
            f"the shape of {name!r} must be one shape or (smallest, usual, largest), not {given!r}"
        ) from None
    return [min(column) if len(column) == 1 and min(column) >= 0 else None for column in columns]


def is_learning_phase(node: Node) -> bool:
    return node.name.rpartition("/")[2].startswith("keras_learning_phase")


def _sources(graph: Graph) -> list[Tensor]:
    read = sorted({tensor for node in graph.nodes.values() for tensor in node.inputs})
    placeholders = [node for node in graph.nodes.values() if node.type in PLACEHOLDERS and not is_learning_phase(node)]
    piped = [x for x in read if x.node in graph.nodes and PIPELINES.fullmatch(graph[x.node].type)]
    return [Tensor(node.name) for node in placeholders] + piped


def last_nodes(graph: Graph) -> list[Node]:
    """Those that nothing reads, and that do not serve training or saving."""
    last = [node for node in graph.nodes.values() if not graph.readers[node.name]]
    last = [node for node in last if not NO_OUTPUT.fullmatch(node.type) and not TRAINING_SCOPE.search(node.name)]
    return [node for node in last if not LEFT_OVER.search(node.name)] or last
