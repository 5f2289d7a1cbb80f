"""A rotary embedding is the epilogue of the GEMM that projects its heads, however it is written."""

import numpy as np
import pytest
from support.models import agrees, assert_close, build, kinds, noise, reference
from support.rotary_cases import ROTATIONS, attention
from support.tactics import each_tactic, forcing, reference_alone

from camshaft.autotune import tuner
from camshaft.backends.cuda import gemm_offers
from camshaft.compiler import grouping

FUSED = ["MatMul", "Attention"]
TOLERANCE = 1e-2


@pytest.mark.parametrize("form", ROTATIONS)
def test_each_spelling_is_fused(form, any_gpu):
    proto, feeds = attention(form, lengths=(21, 1))
    assert kinds(agrees(proto, *feeds, device=any_gpu, precision="fp16", tolerance=TOLERANCE))[-2:] == FUSED


@pytest.mark.parametrize(("head", "precision"), [(16, "fp32"), (64, "fp16")])
def test_each_tactic_agrees(head, precision, any_gpu, monkeypatch):
    proto, feeds = attention("rotate half", head)
    for _ in each_tactic(monkeypatch):
        tolerance = TOLERANCE if precision == "fp16" else None
        assert kinds(agrees(proto, *feeds, device=any_gpu, precision=precision, tolerance=tolerance)) == FUSED


def test_the_reference_kernel_agrees(any_gpu, monkeypatch):
    monkeypatch.setattr(tuner, "shortlist", reference_alone)
    proto, feeds = attention("rotate half", lengths=(5,))
    assert kinds(agrees(proto, *feeds, device=any_gpu)) == FUSED


def test_a_norm_folds_into_the_same_gemm(any_gpu, monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda group, *_: 1)
    proto, feeds = attention("rotate half", entry="e = MatMul(x, square) n = LayerNormalization(e, gain, shift)")
    with forcing("MatMul", lambda layer, context: gemm_offers.offer(layer, context)[-1]):
        engine = agrees(proto, *feeds, device=any_gpu, precision="fp16", effort=1, tolerance=TOLERANCE)
    assert kinds(engine) == ["MatMul", *FUSED]


@pytest.mark.parametrize(
    "change",
    [
        {"outputs": "y, q_heads"},
        {"outputs": "y, k_rotated"},
        {"outputs": "y, projected"},
        {"head": 24},
        {"values": "q_heads"},
    ],
    ids=str,
)
def test_it_stays_apart_where_something_needs_the_plain_columns_or_a_copy(change, any_gpu):
    proto, feeds = attention("rotate half", **change)
    assert "Map" in kinds(agrees(proto, *feeds, device=any_gpu))


def test_a_nan_in_the_tables_stays_out_of_the_values(any_gpu):
    proto, (feed,) = attention("given tables", outputs="q_sum, v_sum")
    feed["cos"][3, 5] = np.nan
    agrees(proto, feed, device=any_gpu)


def test_verification_compares_the_rotated_heads(any_gpu):
    proto, _ = attention("rotate half")
    feed = {"x": noise(2, 21, 40)}
    assert agrees(proto, feed, device=any_gpu, verify=feed).report.verification.outcome == "passed"


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_a_gemm_in_8_bits_takes_it_too(precision, any_gpu, monkeypatch):
    proto, (feed,) = attention("rotate half", 32, entry="n = Tanh(x)")
    for _ in each_tactic(monkeypatch):
        engine = build(proto, any_gpu, precision=precision, calibration=[feed])
        assert [(layer.kind, layer.precision) for layer in engine.report.layers[1:-1]] == [("MatMul", precision)]
        assert_close(engine.run(feed), reference(proto, feed), 0.1)
