"""Times an engine's kernels alone, with its inputs already on the device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from camshaft.runtime.bound import BoundCall
from camshaft.runtime.dlpack import DeviceArray
from camshaft.runtime.engine import Engine


def bind_copies(engine: Engine, inputs: Mapping[str, Any]) -> BoundCall:
    """A bound call on copies of the inputs in the engine's own kind of memory."""
    arrays: dict[str, Any] = {name: np.asarray(array, order="C") for name, array in engine.accept(inputs).items()}
    if engine.device.kind == "cuda":
        held = {name: engine.device.hold(array) for name, array in arrays.items()}
        arrays = {name: DeviceArray(held[name].address, x.shape, x.dtype, engine.device.ordinal, held[name]) for name, x in arrays.items()}
    return engine.bind(arrays)


def compute_seconds(engine: Engine, inputs: Mapping[str, Any], duration: float) -> list[float]:
    """The time of each of at least three runs, which take about `duration` together."""
    call = bind_copies(engine, inputs)
    first = engine.device.seconds([call.schedule] * 2)[-1]
    call.wait()
    return engine.device.seconds([call.schedule] * min(max(int(duration / max(first, 1e-6)), 3), 20_000))
