"""Turns a layout into layers: primitives over numbered operands, and what each operand stands for."""

import math
from dataclasses import dataclass

import numpy as np

from camshaft.graph.extents import divisor
from camshaft.graph.indexing import dense_strides
from camshaft.graph.layer import Layer, Operand
from camshaft.graph.primitives import map_sources, whole_sources
from camshaft.graph.tensor import Tensor
from camshaft.passes.layout import Layout, Place


@dataclass
class PlacedLayer:
    layer: Layer
    arguments: list[Place | np.ndarray]  # by slot; an array is in the operand's logical order
    after: list[int]  # the layers whose results it reads
    origins: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.origins[0] if self.origins else "copy"


def placed_layers(layout: Layout) -> list[PlacedLayer]:
    numbers = {step: number for number, step in enumerate(layout.steps)}
    placed = []
    for step in layout.steps:
        operands = {source: _operand(slot, source, step, layout) for slot, source in enumerate([step, *step.inputs])}
        layer = Layer(map_sources(step.op, operands.__getitem__), operands[step])
        arguments = [layout.places[tensor] if tensor.array is None else tensor.array for tensor in operands]
        after = {numbers[writer] for source in step.inputs for writer in layout.writers.get(source, [])}
        placed.append(PlacedLayer(layer, arguments, sorted(after), step.origins))
    return placed


def _operand(slot: int, tensor: Tensor, step: Tensor, layout: Layout) -> Operand:
    if tensor.array is not None:
        order = None
        if tensor.rank == step.rank and tensor not in whole_sources(step.op):  # read along with the result
            order = sorted(range(step.rank), key=lambda dimension: layout.places[step].strides[dimension] == 1)
        dtype = (
            layout.weight_types.get(step, tensor.dtype) if tensor is getattr(step.op, "weights", None) else tensor.dtype
        )
        return Operand(slot, dtype, tensor.shape, dense_strides(tensor.shape, order), is_constant=True)
    place = layout.places[tensor]
    dtype = place.buffer.dtype
    strides = tuple(0 if extent == 1 else stride for extent, stride in zip(tensor.shape, place.strides, strict=True))
    return Operand(slot, dtype, tensor.shape, strides, math.gcd(16, divisor(place.offset) * dtype.itemsize))
