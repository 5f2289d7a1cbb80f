"""Stores small files in the current formats: `python tests/stored/make.py`. No file is ever made again."""

import dataclasses
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir

sys.path.insert(0, str(Path(__file__).parents[1]))

from support.models import build, model
from support.stored_cases import CPU_CASES, CPU_CASES_SINCE_4, GPU_CASES, STORED, STREAM, TIMING_KEY, TRIALS

from camshaft.autotune import timings
from camshaft.backends import cuda
from camshaft.backends.cuda import gemm_offers
from camshaft.onnx_graph import state
from camshaft.program.known_targets import GPUS
from camshaft.program.program import CONVENTION
from camshaft.program.report import Trial
from camshaft.program.storage import container, encryption


def store(engine, name, **options):
    if not (path := STORED / name).exists():
        path.parent.mkdir(exist_ok=True)
        engine.save(path, **options)


proto = model("a = MatMul(x, w) y = Relu(a)", {"x": ["N", 2]}, w=np.float32([[1, 2], [3, -4]]))
engine = build(proto, target="sse4", shapes={"x": ((1, 2), (2, 2), (8, 2))})
store(engine, f"format{container.VERSION}.bin", key=False)
store(engine, f"encrypted{encryption.VERSION}.bin", key="stored")

if not (path := STORED / f"timings{timings.VERSION}.json").exists():
    file = timings.Timings(file=path)
    file.add(TIMING_KEY, [Trial(*row) for row in TRIALS])
    file.save(dataclasses.replace(GPUS["sm_90"], device_name="a GPU", units=114))

if not (with_state := STORED / f"state{state.VERSION}.onnx").exists():
    recorded = onnx_ir.from_proto(STREAM.proto)
    state.record_state(recorded, [state.StatePair("past", "present", STREAM.state["past"])])
    onnx_ir.save(recorded, with_state)

families = [family for family in cuda.BACKEND.families if family is not gemm_offers.offer]  # so that TMA is chosen
with_tma = dataclasses.replace(cuda.BACKEND, families=families)
for name, case in (CPU_CASES | CPU_CASES_SINCE_4 | GPU_CASES).items():
    with mock.patch.object(cuda, "BACKEND", with_tma if name == "gpu" else cuda.BACKEND):
        target = "sm_90" if name in GPU_CASES else "sse4"
        engine = build(with_state if case is STREAM else case.proto, "auto", target=target, **case.options)
    if name in ("network", "host_steps", "gpu", "stream", "int4_weights"):  # the others would add only bytes
        store(engine, f"convention{CONVENTION}/{name}.bin")
    store(engine, f"convention{CONVENTION}/{name}.bare.bin", source=False)
