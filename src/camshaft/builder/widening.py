"""Finds a few layers that must run in FP32, when an engine of a lower precision fails its verification."""

import bisect
import contextlib
from collections.abc import Callable, Collection, Sequence

import ml_dtypes
import numpy as np

from camshaft.errors import CamshaftError
from camshaft.ir.scalars import FLOAT32, DType
from camshaft.lowering.naming import name_of
from camshaft.numerics import relative_error
from camshaft.onnx_graph.model import Model
from camshaft.onnx_graph.observing import Arrays, from_data, outputs_of
from camshaft.passes.precision import FP16_LIMIT
from camshaft.program.report import LayerReport

TINY = 1e-4  # below it, FP16 values approach the subnormals and lose bits
BISECTIONS = 6  # each finds one layer; if more are at fault, all layers before the last one found are widened
AMPLIFICATION = 10  # of the inputs' rounding errors, from which a model counts as ill-conditioned
FIRST_LAYERS, FIRST_SHARE = 8, 1 / 4  # that are searched in such a model, whichever is more


def out_of_range(model: Model, feeds: Sequence[Arrays]) -> set[str]:
    """Returns the nodes that write or read a tensor which FP16 cannot hold."""
    values = {str(value.name): value for value in from_data(model)}
    found = set()
    with contextlib.suppress(CamshaftError):
        for results in outputs_of(model, feeds, values.keys()):
            for name, array in results.items():
                if name in values and _exceeds_fp16(array):
                    nodes = [values[name].producer(), *values[name].consumers()]
                    found |= {name_of(node) for node in nodes if node}
    return found


def _exceeds_fp16(array: object) -> bool:
    if not isinstance(array, np.ndarray) or array.dtype != np.float32:
        return False
    largest = np.abs(array[np.isfinite(array)]).max(initial=0)
    return bool(largest > FP16_LIMIT or 0 < largest < TINY)


def amplifies_rounding(model: Model, feed: Arrays, dtype: DType) -> bool:
    """Whether merely rounding the inputs to this type moves an output many times as far."""
    rounded = {name: x.astype(dtype).astype(x.dtype) if x.dtype == FLOAT32 else x for name, x in feed.items()}
    roundoff = float(ml_dtypes.finfo(dtype).eps) / 2
    with contextlib.suppress(CamshaftError):
        exact, moved = outputs_of(model, [feed, rounded])
        floats = (name for name, x in exact.items() if isinstance(x, np.ndarray) and x.dtype == FLOAT32)
        return any(relative_error(moved[name], exact[name]) > AMPLIFICATION * roundoff for name in floats)
    return False


def first_layers(layers: Sequence[LayerReport]) -> Sequence[LayerReport]:
    """The layers that are worth widening for made-up inputs whose rounding the model amplifies.

    A Fourier encoding does that in its first layers, whatever the inputs. A network that does it all along its depth,
    as some do with noise alone, would end up in FP32 for inputs that it never meets.
    """
    return layers[: max(FIRST_LAYERS, int(FIRST_SHARE * len(layers)))]


def layers_at_fault(
    layers: Sequence[LayerReport], suspects: Collection[str], passes: Callable[[Collection[str]], bool]
) -> list[str] | None:
    """Returns the nodes of the layers that need FP32, or None if even all of these in FP32 do not pass.

    `passes` says whether the engine verifies with the given nodes in FP32. The `suspects` are tried first.
    """
    groups = [layer.nodes for layer in layers if layer.nodes]
    found = [node for nodes in groups if not set(nodes).isdisjoint(suspects) for node in nodes]

    def prefix(count: int) -> list[str]:
        return [node for nodes in groups[:count] for node in nodes]

    if found and passes(found):
        return found
    if not passes(prefix(len(groups))):
        return None
    count = len(groups)
    for _ in range(BISECTIONS):
        # The shortest prefix of the network that passes in FP32 ends in a layer that is at fault.
        count = bisect.bisect_left(range(count), True, lo=1, key=lambda n: passes([*found, *prefix(n)]))
        found, count = [*found, *groups[count - 1]], count - 1
        if not count or passes(found):
            return found
    return [*found, *prefix(count)]
