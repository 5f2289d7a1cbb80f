"""Chooses the buffers that hold halves. Arithmetic in registers is always in float32."""

import numpy as np

from camshaft.graph.primitives import Attention, Compute, Contraction, Map, Recurrent, expressions, whole_sources
from camshaft.graph.scalars import FLOAT16, FLOAT32, walk
from camshaft.graph.tensor import Tensor
from camshaft.passes.layout import Buffer, Layout

HUGE = 6e4  # about where halves end


def store_as_halves(layout: Layout) -> None:
    """Narrows what tensor cores read and write. Sums, statistics and masks in between stay wide."""
    wanted: set[Buffer] = set()
    huge: set[Buffer] = set()
    for step in layout.steps:
        written = layout.places[step].buffer
        if isinstance(step.op, Contraction | Attention | Recurrent):
            wanted.update(layout.places[x].buffer for x in [step, *whole_sources(step.op)] if x in layout.places)
        spreads = isinstance(step.op, Map | Contraction)  # a norm or a softmax brings values back into range
        reads_huge = any(layout.places[x].buffer in huge for x in step.inputs if x in layout.places)
        if spreads and (reads_huge or _adds_huge_constant(step)):
            huge.add(written)
    for buffer in wanted - huge - {*layout.inputs.values(), *layout.outputs.values()}:
        if buffer.dtype == FLOAT32:
            buffer.dtype = FLOAT16


def _adds_huge_constant(step: Tensor) -> bool:
    """The limits of a Clip do not count: they never make a value larger."""
    assert isinstance(step.op, Compute)
    used = [arg for node in walk(*expressions(step.op)) if node.op not in ("min", "max", "lt", "le") for arg in node.args]
    arrays = [node.value if node.op == "literal" else node.value.array for node in used if node.op == "literal" or node.is_load]
    return any(array is not None and np.any(np.abs(np.asarray(array, "f8")) > HUGE) for array in arrays)
