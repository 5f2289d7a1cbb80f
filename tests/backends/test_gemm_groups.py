"""The GPU's groups around narrow GEMMs: a prologue, and two GEMMs back to back."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.family_cases import separable, squeeze_excite
from support.models import agrees, assert_close, build, kinds, model, noise, reference, weights
from support.tactics import each_tactic, first_offered, forcing

from camshaft.backends.cuda import back_to_back
from camshaft.compiler import grouping

IN_FP16 = {"precision": "fp16", "effort": 1, "tolerance": 1e-2}
ENTRY = "p = Conv(x, entry) e = Tanh(p)"  # so that what follows reads FP16 with its channels last


@pytest.fixture(autouse=True)
def every_group_wins(monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda group, *_: 1)


def last_tactics(engine):
    return [layer.tactic.split()[0] for layer in engine.report.layers[-2:]]


def test_squeeze_excite_takes_three_kernels(any_gpu, monkeypatch):
    feeds = [{"x": noise(*shape)} for shape in [(1, 8, 5, 7), (3, 8, 5, 7)]]
    for _ in each_tactic(monkeypatch):
        engine = agrees(squeeze_excite(["N", 8, 5, 7]), *feeds, device=any_gpu, **IN_FP16)
        assert kinds(engine)[-4:] == ["Conv 1x1", "Reduce", "BackToBack", "MatMul"]


@settings(max_examples=4)
@given(data=st.data())
def test_a_depthwise_prologue_at_any_size(any_gpu, data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    filter_shape, strides, dilations = ([number(low, high) for _ in "hw"] for low, high in [(2, 3), (1, 2), (1, 2)])
    attributes = f"strides={strides}, dilations={dilations}, pads={[number(0, 2) for _ in range(4)]}"
    shape = [2, 8, number(9, 13), number(9, 13)]
    proto = separable(shape, number(9, 80), number(2, 70), filter_shape, attributes)
    with forcing(("MatMul", "Conv"), first_offered):
        assert last_tactics(agrees(proto, {"x": noise(*shape)}, device=any_gpu, **IN_FP16)) == ["Gemm", "LinearGemm"]


def test_a_depthwise_prologue_keeps_a_nan_in_its_windows(any_gpu):
    proto, feed = separable([1, 8, 9, 7]), {"x": noise(1, 8, 9, 7)}
    feed["x"][0, 3, 8, 6] = np.nan
    with forcing(("MatMul", "Conv"), first_offered):
        engine = build(proto, any_gpu, precision="fp16", effort=1, verify={"x": noise(1, 8, 9, 7)})
    assert (last_tactics(engine), engine.report.verification.outcome) == (["Gemm", "LinearGemm"], "passed")
    assert_close(engine.run(feed), reference(proto, feed), 1e-2)


def test_a_depthwise_convolution_of_tokens_is_a_prologue_too(any_gpu, monkeypatch):
    body = """m = MatMul(x, up) t = Transpose<perm=[0,2,1]>(m) i = Reshape(t, image)
        d = Conv<group=48, pads=[1,1,1,1]>(i, f) r = Tanh(d) l = Reshape(r, line) u = Transpose<perm=[0,2,1]>(l)
        n = MatMul(u, down) y = Add(n, x)"""
    matrices = {"up": noise(12, 48, scale=0.3), "f": weights(48, 1, 3, 3), "down": noise(48, 12, scale=0.2)}
    proto = model(body, {"x": ["N", 35, 12]}, image=[0, 48, 5, 7], line=[0, 48, 35], **matrices)
    for _ in each_tactic(monkeypatch):
        assert kinds(agrees(proto, {"x": noise(2, 35, 12)}, device=any_gpu, **IN_FP16)) == ["MatMul", "MatMul"]


@pytest.mark.parametrize(
    ("hidden", "columns", "changes"),
    [
        (24, 70, {"second_block_n": 16, "copies": 2}),
        (64, 33, {"second_block_n": 32, "copies": 2, "block_k": 32, "split_k": 3}),
        (3, 16, {"second_block_n": 16, "copies": 1}),
    ],
)
def test_a_bottleneck_back_to_back(hidden, columns, changes, any_gpu):
    """The activation of 0 is infinite, so a hidden unit that is only padding would show."""
    body = f"""{ENTRY} c = Conv<pads=[1,1,1,1], strides=[2,1]>(e, first, bias) s = Mul(c, c) h = Log(s)
        d = Conv(h, second) y = Add(d, r)"""
    feed = {"x": noise(2, 8, 7, 5), "r": noise(2, columns, 4, 5)}
    filters = {"first": weights(hidden, 32, 3, 3), "second": weights(columns, hidden, 1, 1)}
    proto = model(body, feed, entry=weights(32, 8, 1, 1), bias=6 + noise(hidden), **filters)

    def choose(layer, context):
        offered = back_to_back.offer(layer, context)
        return dataclasses.replace(offered[0], **{"split_k": 1} | changes) if offered else first_offered(layer, context)

    with forcing(("BackToBack", "Conv"), choose):
        assert kinds(agrees(proto, feed, device=any_gpu, **IN_FP16))[-2:] == ["Conv 1x1", "BackToBack"]


@pytest.mark.parametrize(("tail", "layers"), [("y = Identity(d)", 2), ("y = Add(d, h)", 3)])
def test_dense_layers_back_to_back_unless_the_hidden_ones_are_read_again(tail, layers, any_gpu, monkeypatch):
    body = f"p = MatMul(x, entry) e = Tanh(p) c = MatMul(e, first) h = Relu(c) d = MatMul(h, second) {tail}"
    feed = {"x": noise(3, 11, 8)}
    matrices = {"entry": weights(8, 136), "first": weights(136, 20), "second": weights(20, 20)}
    for _ in each_tactic(monkeypatch):
        assert len(kinds(agrees(model(body, feed, **matrices), feed, device=any_gpu, **IN_FP16))) == layers
