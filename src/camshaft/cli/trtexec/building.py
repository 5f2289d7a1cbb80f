"""The first half of a run: the engine is built or loaded, and perhaps saved."""

import dataclasses
import time
from typing import Any

from camshaft import api
from camshaft.builder.int8.products import is_quantized
from camshaft.builder.options import PRECISIONS
from camshaft.cli.trtexec.dla import place
from camshaft.cli.trtexec.log import Log
from camshaft.cli.trtexec.request import Request
from camshaft.cli.trtexec.shapes import Declared, as_glob, matched, ranges_to_build
from camshaft.cli.trtexec.values import WrongCall
from camshaft.errors import CamshaftError, OptionError
from camshaft.graph.indexing import concrete, is_static
from camshaft.operators.inputs import declare_inputs
from camshaft.operators.naming import name_of
from camshaft.readers import Model, Reading, read_model, reread
from camshaft.runtime.device import open_device
from camshaft.runtime.engine import Engine
from camshaft.runtime.program import TensorInfo
from camshaft.tools.trtexec.bindings import Arrays, read_input
from camshaft.tools.trtexec.io_types import apply_formats

EFFORTS = (0, 1, 1, 2, 3, 3)  # by optimisation level
NO_DLA = "Nothing ran on a DLA: only TensorRT can compile for one. Every layer runs on {}"


def obtain_engine(request: Request, log: Log) -> Engine:
    has_gpu = request.device is not None and open_device("auto").kind == "cuda"
    device = "cpu" if not has_gpu else f"cuda:{request.device}" if request.device else "auto"
    began = time.perf_counter()
    if request.load_engine:
        engine = api.load(request.load_engine, device=device)
        log.info(f"Engine loaded in {time.perf_counter() - began:g} sec.")
    else:
        engine = _build(request, device, log)
        log.info(f"Engine built in {time.perf_counter() - began:g} sec.")
    log.section("Device Information", {"Selected Device": engine.device.name})
    if engine.device.kind == "cpu":
        cause = "The engine runs" if has_gpu or request.device is None else "No GPU was found, so the engine runs"
        log.warning(f"{cause} on the CPU. Where the output says GPU, the times are the CPU's")
    _show_report(engine, log)
    if request.dla_core >= 0:
        log.warning(NO_DLA.format(engine.device.name))
    if request.save_engine:
        engine.save(request.save_engine)
        log.info(f"Saved the engine to {request.save_engine}: {request.save_engine.stat().st_size / 2**20:g} MiB")
    return engine


def _build(request: Request, device: str, log: Log) -> Engine:
    log.section("Model Options", {"Model": request.onnx})
    model = _read(request)
    declared = {str(x.name): tuple(_size(size) for size in x.shape or ()) for x in model.inputs}
    ranges = ranges_to_build(request, declared)
    shapes = {name: three if len(set(three)) > 1 else three[0] for name, three in ranges.items()}
    real_inputs = _real_inputs(request, model, declared, shapes)
    precision = _precision(request, model, device != "cpu", log)
    precisions = _layer_precisions(request, log)
    names = {name_of(node) for node in model.ir.graph.all_nodes()}
    precision_of = matched(precisions, names, "--layerPrecisions", "layer")
    place_of = matched(request.layer_devices, names, "--layerDeviceTypes", "layer")
    if request.dla_core >= 0:
        origins = place(model, request, shapes, precision == "int8", place_of, log)
        precisions = {name: precision_of[old] for name, old in origins.items() if old in precision_of}
        place_of = {name: place_of[old] for name, old in origins.items() if old in place_of}
    elif request.report_dla:
        place(reread(dataclasses.replace(model.source)), request, shapes, precision == "int8", place_of, log)
    elif "DLA" in place_of.values():
        log.warning("--layerDeviceTypes places no layer on a DLA without --useDLACore")
    if ignored := [pool for pool in request.pools if pool != "workspace"]:
        log.warning(f"--memPoolSize: camshaft has no pool {', '.join(ignored)}; only workspace is obeyed")
    workspace, effort = request.pools.get("workspace", request.workspace), EFFORTS[request.level]
    limit = "no limit" if workspace is None else f"{workspace / 2**20:g} MiB"
    log.section("Build Options", {"Precision": precision.upper(), "Effort": effort, "Workspace": limit})
    engine = api.build(
        model,
        device=device,
        precision=precision,
        shapes=shapes,
        calibration=request.calibration if precision == "int8" else None,
        layer_precisions={as_glob(x): precisions[x] for x in sorted(precisions, key=lambda name: "*" not in name)},
        cpu_layers=[as_glob(name) for name, where in place_of.items() if where == "CPU"],
        effort=effort,
        verify=real_inputs or True,
        workspace=workspace,
        timing_cache=request.timing_cache,
        progress=log,
    )
    if request.needs_timings and engine.report.tactics_timed:
        raise CamshaftError(f"--errorOnTimingCacheMiss: {engine.report.tactics_timed} tactics were in no timing cache")
    return engine


def _read(request: Request) -> Model:
    model = read_model(request.onnx, Reading(outputs=request.outputs or None))
    if request.outputs:
        model.cut(None, request.outputs)
    if apply_formats(model, request.input_formats, request.output_formats) or request.outputs:
        model.store()
    return model


def _real_inputs(request: Request, model: Model, declared: Declared, shapes: dict[str, Any]) -> Arrays | None:
    """To verify on, if files give them all. A file that does not fit also fails now, before the build."""
    if request.skip_inference or not request.inputs:
        return None
    files = matched(request.inputs[min(request.inputs)], declared, "--loadInputs")
    asked, arrays = matched(request.shapes, declared, "--shapes"), {}
    for name, tensor in declare_inputs(model.inputs, shapes).tensors.items():
        shape = asked.get(name, concrete(tensor.shape) if is_static(tensor.shape) else None)
        array = read_input(files[name], TensorInfo(name, tensor.dtype, ()), shape) if name in files else None
        if array is None:
            return None
        arrays[name] = array
    return arrays


def _size(declared: object) -> int | None:
    return declared if isinstance(declared, int) and declared >= 0 else None


def _precision(request: Request, model: Model, has_gpu: bool, log: Log) -> str:
    if request.strongly_typed and (request.fp16 or request.bf16 or request.int8 or request.best):
        raise WrongCall("--stronglyTyped takes every type from the model; leave out --fp16, --bf16, --int8 and --best")
    has_ranges = request.calibration or is_quantized(model)
    if request.int8 and not has_ranges and not request.best:
        raise OptionError("--int8 needs ranges, and none are made up; give --calib=FILE or a model with Q/DQ nodes")
    if has_ranges and (request.int8 or request.best):
        return "int8"
    if request.calibration:
        log.warning("--calib is ignored without --int8 or --best")
    if request.best:
        log.info("--best: with neither --calib nor Q/DQ nodes there are no ranges for INT8, which leaves FP16")
    if request.fp16 or request.best or (request.dla_core >= 0 and not request.strongly_typed):
        return "fp16"
    return "bf16" if request.bf16 else "tf32" if has_gpu and not request.no_tf32 else "fp32"


def _layer_precisions(request: Request, log: Log) -> dict[str, str]:
    chosen = request.layer_precisions
    if chosen and request.precision_constraints == "none":
        log.warning("--layerPrecisions is ignored without --precisionConstraints=prefer or obey")
        return {}
    if others := sorted(set(chosen.values()) - set(PRECISIONS)):
        log.warning(f"--layerPrecisions: {', '.join(others)} is ignored, as such a layer keeps the model's own type")
    return {name: precision for name, precision in chosen.items() if precision in PRECISIONS}


def _show_report(engine: Engine, log: Log) -> None:
    report, check = engine.report, engine.report.verification
    log.info(f"{report.nodes} nodes run as {len(report.layers)} layers in {report.precision.upper()}")
    log.log(f"Timing cache: {report.timings_reused} hits, and {report.tactics_timed} tactics timed")
    (log.info if check.outcome == "passed" else log.warning)(f"Verification {check.outcome}: {check.detail}")
    for node in report.fallbacks:
        log.warning(f"ONNX Runtime runs the {node.type} node {node.name!r}: {node.reason}")
    for note in report.notes:
        log.warning(note[:1].upper() + note[1:])
