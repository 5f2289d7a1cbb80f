"""The kernels of `Linear` layers, against ONNX Runtime at awkward sizes."""

import types

import numpy as np
import pytest
from support.linear_cases import (
    ROUNDED,
    blocked,
    decoder,
    exact,
    integers_for,
    nbits,
    shapes_of,
    step,
    tuned_for,
    width_of,
)
from support.models import agrees, assert_close, build, noise, reference
from support.requirements import needs_triton
from support.tactics import each_tactic

from camshaft.autotune.worker_pool import WORKERS
from camshaft.backends.cpu import block_dot
from camshaft.cli.trtexec.exports import profile
from camshaft.program.target import Feature
from camshaft.runtime.cpu.targets import supported_instruction_sets

MATRICES = {
    "int4": nbits(200, 37),
    "int4 with zero points": nbits(96, 50, block=16, zeros="packed"),
    "int4 with float zero points": nbits(300, 20, block=128, zeros="floats"),
    "int8": nbits(130, 33, bits=8, block=64, zeros="packed"),
    "int2": nbits(64, 18, bits=2),
    "blocks of int4": blocked(100, 21, block=48),
    "blocks of uint8, transposed": blocked(70, 19, np.uint8, transposed=True),
}


@pytest.mark.parametrize("name", MATRICES)
def test_low_bit_weights_stay_packed_and_exact(name, device):
    proto = MATRICES[name]
    feeds = [{"x": noise(rows, width_of(proto))} for rows in (1, 19)]
    for rows in (1, 19) if name.startswith("int4") or device != "cpu" else (19,):
        (layer,) = agrees(proto, *feeds, device=device, shapes=tuned_for(rows, proto)).report.layers
        assert layer.tactic.split()[0] == ("Strips" if device == "cpu" else "Gemv" if rows == 1 else "LinearGemm")


@pytest.mark.parametrize("rows", [1, 19])
def test_each_low_bit_tactic(rows, device, monkeypatch):
    proto = MATRICES["int4 with zero points"]
    for _ in each_tactic(monkeypatch):
        agrees(proto, {"x": noise(rows, 96)}, device=device, shapes=tuned_for(rows, proto))


@pytest.mark.parametrize("name", ROUNDED)
@pytest.mark.parametrize("target", ["avx512vnni", "avx512", "avx2vnni", "avx2", "sse4", "neon-dotprod"])
def test_integer_dot_products_are_exact_and_do_not_saturate(name, target, monkeypatch):
    if target not in supported_instruction_sets():
        pytest.skip(f"this processor has no {target}")
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", target)
    proto = ROUNDED[name]
    feed = integers_for(proto)
    engine = build(proto, shapes=tuned_for(11, proto))
    assert [layer.precision for layer in engine.report.layers] == ["int8"]
    assert_close(engine.run(feed), reference(exact(proto), feed))


@pytest.mark.parametrize("name", ["int4 with zero points", "int8"])
def test_the_kernel_for_vnni_on_an_emulation_of_its_instruction(name, monkeypatch):
    if "sse4" not in supported_instruction_sets():
        pytest.skip("this processor is no x86")
    monkeypatch.setattr(block_dot, "Feature", types.SimpleNamespace(VNNI=Feature.NONE))  # which every target has
    monkeypatch.setattr(WORKERS, "compile", lambda jobs, *_: [job.run() for job in jobs])
    proto = ROUNDED[name]
    feed = integers_for(proto, rows=9)
    assert_close(build(proto, shapes=tuned_for(9, proto)).run(feed), reference(exact(proto), feed))


def test_rounded_activations_keep_zeros_nans_and_tiny_rows():
    proto, x = ROUNDED["int4"], noise(4, 200)
    x[0], x[1, 77], x[2] = 0, np.nan, x[2] * 1e-20
    y, wanted = build(proto).run({"x": x})["y"], reference(exact(proto), {"x": x})["y"]
    assert not y[0].any()
    assert np.isnan(y[1]).all()
    for row in 2, 3:
        assert np.abs(y[row] - wanted[row]).max() < 0.02 * np.abs(wanted[row]).max()


def test_a_model_in_fp16(device):
    agrees(nbits(64, 24, dtype="f2"), {"x": noise(3, 64).astype("f2")}, device=device)


@pytest.mark.parametrize("form", [{}, {"merged": True, "layer_norm": True}])
def test_a_decoder_at_any_number_of_tokens(form, device):
    feeds = [step(1), step(1, before=0, batch=2), step(7, batch=3), step(40, before=0)]
    precision = "fp16" if form and device == "cuda" else "fp32"
    agrees(decoder(**form), *feeds, device=device, shapes=shapes_of(step(1)), precision=precision)


@pytest.mark.parametrize("name", ["decoder", "int4", "int8"])
@pytest.mark.parametrize("rows", [1, 40])
def test_no_tactic_is_rejected_on_a_gpu(name, rows, gpu):
    proto = MATRICES.get(name) or decoder()
    shapes = (
        {x: array.shape for x, array in step(rows).items()} if name == "decoder" else {"x": (rows, width_of(proto))}
    )
    report = build(proto, gpu, shapes=shapes, precision="fp16", effort=3, verify=True).report
    assert report.verification.outcome == "passed"
    assert not [trial for layer in report.layers for trial in layer.trials if trial.is_faulty]


@pytest.mark.parametrize("target", ["avx512vnni", "avx512", "neon-dotprod", "neon", "sm_90", "sm_61"])
def test_low_bit_kernels_compile_for_absent_hardware(target):
    if target.startswith("sm_"):
        needs_triton()
    proto = ROUNDED["int4" if target in ("neon-dotprod", "sm_90") else "int8"]
    (layer,) = build(proto, "auto", target=target, shapes=tuned_for(1 if target == "sm_90" else 9, proto)).report.layers
    assert layer.tactic.split()[0] in ("Strips", "Gemv", "LinearGemm")
    assert not any(trial.problem for trial in layer.trials)


def test_the_plan_for_a_prompt_can_be_profiled(any_gpu, monkeypatch):
    """It has more layers than the token's, which the report describes."""
    monkeypatch.setattr("camshaft.tools.measuring.profile.RUNS", 1)
    engine = build(decoder(), any_gpu, shapes=shapes_of(step(1, 5)))
    assert len(profile(engine, step(60, 0), count=1)[1:]) > len(engine.report.layers)
