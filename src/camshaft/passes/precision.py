"""Chooses the buffers that hold halves. Arithmetic in registers is always in float32."""

import numpy as np

from camshaft.graph.primitives import Attention, Contraction, Map, Primitive, Recurrent, expressions, whole_sources
from camshaft.graph.scalars import FLOAT16, FLOAT32, walk
from camshaft.passes.layout import Buffer, Layout

HUGE = 6e4  # about where halves end


def store_as_halves(layout: Layout) -> None:
    """Narrows what tensor cores read and write. Sums, statistics and masks in between stay wide."""
    wanted: set[Buffer] = set()
    huge: set[Buffer] = set()
    for step in layout.steps:
        op, reads_huge = step.op, any(layout.places[x].buffer in huge for x in step.inputs if x in layout.places)
        if isinstance(op, Contraction | Attention | Recurrent):
            wanted.update(layout.places[x].buffer for x in [step, *whole_sources(op)] if x in layout.places)
        if isinstance(op, Contraction | Recurrent) and op.weights.dtype == FLOAT32 and op.weights.array is not None:
            reads_huge = reads_huge or _is_huge(op.weights.array)
            layout.weight_types[step] = FLOAT32 if reads_huge else FLOAT16
        spreads = isinstance(op, Map | Contraction)  # a norm or a softmax brings values back into range
        if spreads and (reads_huge or _uses_huge_constant(op)):
            huge.add(layout.places[step].buffer)
    for buffer in wanted - huge - layout.ports:
        if buffer.dtype == FLOAT32:
            buffer.dtype = FLOAT16


def store_as_floats(layout: Layout) -> None:
    """Widens a half-precision model's own tensors, for a device whose fast kernels read float32."""
    for buffer in {place.buffer for place in layout.places.values()} - layout.ports:
        if buffer.dtype == FLOAT16:
            buffer.dtype = FLOAT32


def _is_huge(array: np.ndarray) -> bool:
    return array.dtype.kind == "f" and array.size > 0 and bool(array.max() > HUGE or array.min() < -HUGE)


def _uses_huge_constant(op: Primitive) -> bool:
    """The limits of a Clip do not count: they never make a value larger."""
    used = [arg for node in walk(*expressions(op)) if node.op not in ("min", "max", "lt", "le") for arg in node.args]
    arrays = [
        np.array(node.value) if node.op == "literal" else node.value.array
        for node in used
        if node.op == "literal" or node.is_load
    ]
    return any(array is not None and _is_huge(array) for array in arrays)
