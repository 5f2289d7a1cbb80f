"""Building and loading engines."""

from __future__ import annotations

import copyreg
import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from camshaft.errors import DeviceError, EngineFileError
from camshaft.runtime import engine_file
from camshaft.runtime.cpu.targets import usable_cores
from camshaft.runtime.device import Device, open_device
from camshaft.runtime.encryption import GivenKey, find_key
from camshaft.runtime.engine import Engine

if TYPE_CHECKING:
    from camshaft.builder.progress import Progress


def build(
    model: Any,
    *,
    device: str = "auto",
    precision: str = "fp32",
    shapes: Mapping[str, Any] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    signature: str | None = None,
    effort: int = 2,
    threads: int | None = None,
    fallback: bool = True,
    verify: bool | Mapping[str, Any] = True,
    custom: Mapping[str, Callable[..., Any]] | None = None,
    workspace: int | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    key: GivenKey = None,
    progress: Progress | None = None,
) -> Engine:
    """Compiles a model into a tuned, verified engine.

    Args:
        model: a path, whose format is found by its content, an `onnx.ModelProto` or a PyTorch program.
        device: `cpu`, `cuda`, `cuda:1`, or `auto` for a GPU if one works.
        precision: `fp32`, `tf32` or `fp16`. Inputs and outputs keep the model's types.
        shapes: for some inputs, one shape or (smallest, usual, largest). The rest stays open.
        inputs: the tensors at which the engine starts, if not the model's inputs.
        outputs: the tensors at which it ends.
        weights: the weights file of a Keras JSON model.
        signature: the one to take from a SavedModel.
        effort: from 0, which times nothing, to 3, the widest search.
        threads: on a CPU; by default the cores that this process may use.
        fallback: whether ONNX Runtime may run the nodes that have no kernel.
        verify: whether to compare with ONNX Runtime, or a dict of real inputs to compare on.
        custom: for each custom operator, a function that builds it from standard ones.
        workspace: the most bytes of scratch memory that a tactic may use.
        timing_cache: a file of timings to read and add to, besides the cache folder.
        key: text, bytes or the Path of a key file; by default $CAMSHAFT_KEY. It opens an encrypted model, keeps
            the build off every cache, and encrypts the engine when that is saved.
        progress: is told of each stage.
    """
    from camshaft.builder.build import build_engine
    from camshaft.builder.options import Options
    from camshaft.builder.progress import Progress
    from camshaft.readers import Reading, read_model

    options = Options(precision, {} if shapes is None else shapes, inputs, outputs, effort, fallback, workspace)
    chosen, key = _device_to_build_on(device, threads), find_key(key)
    reading = Reading(_path(weights), signature, inputs, outputs, options.shapes, custom or {}, key or False)
    read = read_model(model, reading)
    read.source.secret |= key is not None
    engine = build_engine(read, chosen, options, verify, progress or Progress(), _path(timing_cache))
    engine.key = key
    return engine


def load(
    path: str | os.PathLike[str] | bytes, *, device: str = "auto", threads: int | None = None, key: GivenKey = None
) -> Engine:
    """Opens an engine file, or its bytes. It holds machine code: trust it as you would a program.

    `auto` is the kind of device that it was built for, if there is one. Where its code does not
    fit the device or this version, it is rebuilt from the model inside it, with a warning.
    """
    given = path if isinstance(path, bytes) else Path(path)
    stored, name = engine_file.read(given, key), engine_file.name_of(given)
    device = "cpu" if (device, stored.device_kind) == ("auto", "cpu") else device
    chosen = open_device(device, threads)
    if stored.compiled and chosen.runs(stored.target):
        return Engine(*stored.compiled, chosen, stored.target, stored.source, stored.options, stored.key)
    reason = (
        f"was built for {stored.target}, not {chosen.target}" if stored.compiled else "was built by another version"
    )
    if stored.source is None:
        raise EngineFileError(f"{name} {reason}, and was saved without its model; build it again from the model")
    warnings.warn(f"{name} {reason}; rebuilding it. Save the result to skip this next time", stacklevel=2)

    from camshaft.builder.build import build_engine
    from camshaft.builder.options import Options
    from camshaft.builder.progress import Progress
    from camshaft.readers import reread

    engine = build_engine(
        reread(stored.source), _device_to_build_on(device, threads), Options(**stored.options), True, Progress()
    )
    engine.key = stored.key
    return engine


def _pickled(engine: Engine) -> tuple[Any, ...]:
    """It travels as its file, so that a machine of another kind can rebuild it. Its key stays behind."""
    threads = engine.device.units if engine.device.kind == "cpu" else None
    return _unpickled, (engine.to_bytes(key=engine.key or False), threads)


def _unpickled(content: bytes, threads: int | None) -> Engine:
    return load(content, threads=threads and min(threads, usable_cores()))


copyreg.pickle(Engine, _pickled)


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given)


def _device_to_build_on(name: str, threads: int | None) -> Device:
    device = open_device(name, threads)
    if device.kind == "cuda" and not importlib.util.find_spec("triton"):
        if name == "auto":
            return open_device("cpu", threads)
        raise DeviceError("building for a GPU needs Triton; install camshaft with its `cuda` extra")
    return device
