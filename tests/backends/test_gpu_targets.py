"""Every kernel family compiles for every GPU target, within its limits. None of this needs a GPU.

A sample runs by default. CAMSHAFT_TEST_TARGETS=all runs each case for each target in each of its precisions.
"""

import dataclasses
import os
import re
import sys

import numpy as np
import pytest
from support.family_cases import CASES, gate, post_norm, separable, squeeze_excite
from support.models import build, kinds, model
from support.requirements import needs_triton

from camshaft import UnsupportedError
from camshaft.autotune import tuner
from camshaft.autotune.shortlist import Breadth, Shortlist, shortlist
from camshaft.backends import cuda
from camshaft.backends.cuda import attention_offers, gemm_offers, ws_gemm_offers
from camshaft.backends.cuda.attention import FlashAttention
from camshaft.backends.cuda.tensor_cores import Math
from camshaft.compiler import grouping
from camshaft.ir.primitives import GemmNorm
from camshaft.program.known_targets import GPUS
from camshaft.program.report import Rejection
from camshaft.program.target import Feature

EVERYTHING = bool(os.environ.get("CAMSHAFT_TEST_TARGETS"))
SAMPLE = [
    ("sm_61", "split-K in INT8", "int8"),
    ("sm_75", "split-K in INT8", "int8"),
    ("sm_75", "joined groups", "fp16"),
    ("sm_89", "LSTM of 64", "fp32"),
    ("sm_110", "split-K", "fp16"),
]
ALL = [
    (name, case, precision)
    for name, target in GPUS.items()
    for case, (_, _, precisions, _) in CASES.items()
    for precision in precisions
    if precision in (*cuda.BACKEND.precisions(target), "int8")
]
WITH_GROUPS = [name for name, target in GPUS.items() if cuda.BACKEND.groups(target)]
CUDA_12_ABI = 7  # of a cubin before Blackwell; CUDA 13 writes version 8, which older drivers refuse


@pytest.fixture(autouse=True)
def triton():
    needs_triton()


def launches(engine):
    return [
        launch for step in engine.program.body.steps for plan in getattr(step, "plans", ()) for launch in plan.launches
    ]


def forced(monkeypatch, choose):
    """Makes builds take `choose(layer)` alone, where it gives a tactic."""

    def shortlisted(placed, *given):
        tactic = choose(placed.layer)
        return Shortlist([tactic], tactic) if tactic else shortlist(placed, *given)

    monkeypatch.setattr(tuner, "shortlist", shortlisted)


def test_the_cases_cover_every_family():
    named = (
        "WarpSpecializedGemm",
        "FusedMlp",
        "BackToBackGemm",
        "WholeRowGemm",
        *(tactic for *_, tactics in CASES.values() for tactic in tactics),
    )
    for family in cuda.BACKEND.families:
        classes = [name for name in vars(sys.modules[family.__module__]) if name.endswith(named)]
        assert classes, f"no case in family_cases.py has a tactic of {family.__module__}"


@pytest.mark.parametrize(("name", "case", "precision"), ALL if EVERYTHING else SAMPLE)
def test_each_family_builds(name, case, precision):
    (proto, _, _, tactics), target = CASES[case], GPUS[name]
    engine = build(proto, "auto", target=name, precision=precision)
    layers = engine.report.layers
    if tactics == ["FlashDecoding"] and not target.has(Feature.TENSOR_CORES):
        tactics = ["FlashAttention"]
    assert all(any(layer.tactic.split()[0].endswith(tactic) for layer in layers) for tactic in tactics)
    assert precision in {layer.precision for layer in layers} or case.startswith(("tensors in BF16", "INT4"))
    assert not [trial for layer in layers for trial in layer.trials if trial.rejection == Rejection.COMPILE_ERROR]
    for launch in launches(engine):
        assert "Gem" in launch.tactic or not launch.kind.startswith(("Conv", "MatMul", "Linear"))
        assert launch.kernel.binary and not target.shortfall(launch.kernel)
        if target.capability < 100:
            assert launch.kernel.binary[8] == CUDA_12_ABI
        if target.capability <= 87:
            assert re.search(rb"^\.version 7\.4\n\.target %s$" % name.encode(), launch.kernel.ptx, re.MULTILINE)
        if "Gemm" in launch.tactic and launch.kernel.ptx:
            math = re.search(r"math=(\w+)", launch.tactic)
            assert instruction_of(target, math[1] if math else "fp16") in launch.kernel.ptx.decode()


def instruction_of(target, math):
    """What a GEMM multiplies with."""
    if target.has(Feature.AMPERE_MMA):
        return "mma.sync"
    if target.has(Feature.TENSOR_CORES) and math != "fp32":
        return "mma.sync.aligned.m16n8k8" if math == "fp16" else "mma.sync.aligned.m8n8k16"
    return "dp4a" if math == "int8" else "fma.rn"


@pytest.mark.skipif(not EVERYTHING, reason="set CAMSHAFT_TEST_TARGETS=all")
@pytest.mark.parametrize(
    ("case", "precision", "tactic"),
    [
        ("large convolution", "fp16", "HaloGemm"),
        ("large INT8 convolution", "int8", "WarpSpecializedGemm"),
        ("rotary embedding", "fp16", "WarpSpecializedGemm"),
        ("attention in FP16", "fp16", "WarpSpecializedAttention"),
        ("causal attention of 72", "fp16", "SkippingAttention"),
    ],
)
def test_gluon_builds_for_hopper(case, precision, tactic, monkeypatch):
    """These are never the first choice without timings."""

    def family(layer, context):
        offered = [*ws_gemm_offers.offer(layer, context), *attention_offers.offer_warp_specialized(layer, context)]
        return [each for each in offered if str(each).startswith(tactic)][:1]

    monkeypatch.setattr(ws_gemm_offers, "MOST_TIMED", None)
    monkeypatch.setattr(cuda, "BACKEND", dataclasses.replace(cuda.BACKEND, families=[family, *cuda.BACKEND.families]))
    built = launches(build(CASES[case][0], "auto", target="sm_90", precision=precision))
    (launch,) = (each for each in built if each.tactic.startswith(tactic))
    assert all(each.box for each in launch.kernel.maps)


@pytest.mark.skipif(not EVERYTHING, reason="set CAMSHAFT_TEST_TARGETS=all")
def test_a_folded_norm_builds_in_gluon_with_a_gate_and_three_strips(monkeypatch):
    """Each half of each strip has its own register layout."""
    monkeypatch.setitem(GPUS, "sm_90", dataclasses.replace(GPUS["sm_90"], device_name="some GPU"))
    monkeypatch.setattr(grouping, "saving", lambda *_: 1)
    monkeypatch.setattr(ws_gemm_offers, "CONFIGS", [ws_gemm_offers.Config(64, 192)])
    families = [ws_gemm_offers.offer, *cuda.BACKEND.families]
    monkeypatch.setattr(cuda, "BACKEND", dataclasses.replace(cuda.BACKEND, families=families))
    (launch,) = launches(build(gate(has_norm=True)[0], "auto", target="sm_90", effort=1))
    assert launch.tactic.startswith("WarpSpecializedGemm")


@pytest.mark.parametrize("name", WITH_GROUPS if EVERYTHING else ["sm_86"])
def test_fusion_groups_build(name, monkeypatch):
    """Only a named device has them, since they are chosen by its timings."""
    monkeypatch.setitem(GPUS, name, dataclasses.replace(GPUS[name], device_name="some GPU"))
    monkeypatch.setattr(grouping, "saving", lambda group, *_: 1)
    models = [squeeze_excite([4, 8, 28, 28]), separable([4, 8, 28, 28], wide=144)][: 2 if EVERYTHING else 1]
    engines = [build(proto, "auto", target=name, precision="fp16", effort=1) for proto in models]
    assert [kinds(each)[-2:] for each in engines] == [["BackToBack", "MatMul"], ["Conv 1x1", "MatMul"]][: len(models)]
    assert not [trial for each in engines for layer in each.report.layers for trial in layer.trials if trial.problem]


@pytest.mark.parametrize(("name", "width"), [("sm_90", 760), *([("sm_90", 88), ("sm_86", 1000)] if EVERYTHING else [])])
def test_a_gemm_with_its_norm_builds(name, width, monkeypatch):
    """On Hopper its strips are three, so the merging of their wgmmas meets this release of Triton too."""
    monkeypatch.setitem(GPUS, name, dataclasses.replace(GPUS[name], device_name="some GPU"))
    monkeypatch.setattr(grouping, "saving", lambda group, *_: isinstance(group.step.op, GemmNorm))
    monkeypatch.setattr(ws_gemm_offers, "CONFIGS", [ws_gemm_offers.Config(64, 192 if width > 192 else 96)])
    engine = build(post_norm(width)[0], "auto", target=name, precision="fp16", effort=1)
    (layer,) = (each for each in engine.report.layers if each.kind == "GemmNorm")
    assert layer.tactic.startswith("NormalizingGemm" if name == "sm_90" else "WholeRowGemm")
    assert not [trial for trial in layer.trials if trial.problem]


def test_a_family_falls_back_on_its_smallest_tactic_and_not_on_loops(monkeypatch):
    monkeypatch.setitem(GPUS, "sm_86", dataclasses.replace(GPUS["sm_86"], shared_bytes=8 << 10))
    monkeypatch.setattr(tuner, "breadth_for", lambda *_: Breadth(1, 1, 1, 1))
    monkeypatch.setattr(gemm_offers, "_estimated_cycles", lambda tactic, *_: -tactic.block_k)
    (layer,) = build(CASES["split-K"][0], "auto", target="sm_86", precision="fp16").report.layers
    assert [trial.rejection for trial in layer.trials] == [Rejection.TOO_LARGE, None]
    assert layer.tactic.startswith("Gemm block_m=32 block_n=32")


def test_a_kernel_that_overflows_tensor_memory_is_refused(monkeypatch):
    """Triton compiles it to a trap."""
    forced(monkeypatch, lambda layer: FlashAttention(256, 16, 8, 1, Math.FP16))
    body = "t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) p = Softmax(a) y = MatMul(p, v)"
    proto = model(body, {"q": [1, 256, 16], "k": [1, 64, 16], "v": [1, 64, 256]})
    with pytest.raises(UnsupportedError, match=r"it needs \d+ columns of tensor memory"):
        build(proto, "auto", target="sm_100")


def test_the_assembler_gives_its_reason(monkeypatch):
    monkeypatch.setitem(GPUS, "sm_61", dataclasses.replace(GPUS["sm_61"], features=Feature.FAST_TANH))
    proto = model("y = Tanh(x)", {"x": np.zeros(4, "f2")})
    with pytest.raises(UnsupportedError, match=r"ptxas: Feature 'tanh' requires \.target sm_75"):
        build(proto, "auto", target="sm_61")
