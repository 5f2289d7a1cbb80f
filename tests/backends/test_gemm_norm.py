"""A GEMM with the norm after it, in one block and across blocks that exchange their sums."""

import dataclasses

import numpy as np
import pytest
from support.family_cases import post_norm
from support.models import agrees, assert_close, build, kinds, model, noise, reference, weights
from support.tactics import each_tactic, forcing

from camshaft.backends.cuda import gemm_norm, ws_gemm_offers
from camshaft.backends.cuda.ws_gemm_offers import Config
from camshaft.compiler import grouping
from camshaft.ir.primitives import GemmNorm

IN_FP16 = {"precision": "fp16", "effort": 1, "tolerance": 1e-2}
PING_PONG, COOPERATIVE, SINGLE = Config(64, 96), Config(64, 64, is_cooperative=True), Config(64, 32, 1)


@pytest.fixture(autouse=True)
def the_group_wins(monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda group, *_: isinstance(group.step.op, GemmNorm))


@pytest.fixture
def multiprocessors():
    return 8


def across_blocks(config, width, rows_at_once, monkeypatch):
    """Makes the fused layer a warp-specialised one, with blocks for so many tiles of rows."""

    def choose(layer, context):
        tactic = gemm_norm.offer(layer, context)[0]
        assert str(tactic).startswith("NormalizingGemm")
        return dataclasses.replace(tactic, blocks=rows_at_once * -(-width // config.block_n), num_stages=3)

    monkeypatch.setattr(ws_gemm_offers, "CONFIGS", [config])
    return forcing("GemmNorm", choose)


@pytest.mark.parametrize(("norm", "width"), [("layer", 40), ("rms", 136), ("layer", 13)])
def test_each_tactic_agrees(norm, width, any_gpu, monkeypatch):
    proto, feeds = post_norm(width, norm)
    for _ in each_tactic(monkeypatch):
        assert kinds(agrees(proto, *feeds, device=any_gpu, **IN_FP16)).count("GemmNorm") == 1


@pytest.mark.parametrize(
    ("config", "width", "rows_at_once"),
    [
        (PING_PONG, 264, 1),
        (PING_PONG, 88, 2),
        (COOPERATIVE, 256, 1),
        (Config(64, 64, 3, is_cooperative=True), 328, 1),
        (SINGLE, 88, 1),
    ],
    ids=str,
)
def test_blocks_exchange_their_sums(config, width, rows_at_once, hopper, monkeypatch):
    """Each block has several turns, and a later call finds the mailboxes as the one before left them."""
    proto, feeds = post_norm(width, rows=[301, 1])
    with across_blocks(config, width, rows_at_once, monkeypatch):
        assert "GemmNorm" in kinds(agrees(proto, *feeds, device=hopper, **IN_FP16))


@pytest.mark.parametrize("rows", ["r = Identity(v)", "r = Transpose<perm=[1,0,2]>(v)", "r = Slice(v, one, four, one)"])
def test_rows_that_are_reshaped_reordered_or_left_out(rows, any_gpu, monkeypatch):
    """PyTorch's MultiheadAttention multiplies its tokens as one matrix, with the batch innermost."""
    body = f"""p = MatMul(x, entry) e = Tanh(p) m = Gemm(e, w, gain) a = Add(m, by_row) v = Reshape(a, tokens) {rows}
        y = LayerNormalization(r, gain, gain)"""
    feed, matrices = {"x": noise(35, 16), "by_row": noise(35, 40)}, {"entry": weights(16, 144), "w": weights(144, 40)}
    proto = model(body, feed, gain=noise(40), tokens=[7, 5, 40], one=[1], four=[4], **matrices)
    for _ in each_tactic(monkeypatch):
        assert kinds(agrees(proto, feed, device=any_gpu, **IN_FP16)) == ["MatMul", "GemmNorm"]


def test_sums_of_zero_and_nan_arrive_too(hopper, monkeypatch):
    body = "p = MatMul(x, entry) e = Tanh(p) m = MatMul(e, w) y = LayerNormalization(m, gain, gain)"
    feed, matrices = {"x": noise(70, 16)}, {"entry": weights(16, 144), "w": weights(144, 128)}
    proto = model(body, feed, gain=noise(128), **matrices)
    with across_blocks(COOPERATIVE, 128, 1, monkeypatch):
        engine = build(proto, hopper, precision="fp16", effort=1, verify=feed)
    feed["x"][3], feed["x"][68, 0] = 0, np.nan
    assert kinds(engine)[-1] == "GemmNorm"
    assert_close(engine.run(feed), reference(proto, feed), 1e-2)


@pytest.mark.parametrize(
    "tail",
    [
        "y = Softmax(m)",
        "n = LayerNormalization(m, gain) z = MatMul(m, square) y = Add(n, z)",
        "y = LpNormalization<p=1>(m)",
        "t = Transpose(m) y = LayerNormalization(t, five)",
    ],
    ids=["softmax", "read again", "not a polynomial", "along columns"],
)
def test_what_stays_apart(tail, simulated):
    feed = {"x": noise(5, 16)}
    arrays = {"entry": weights(16, 144), "w": weights(144, 32), "square": weights(32, 32), "gain": noise(32)}
    proto = model(f"p = MatMul(x, entry) e = Tanh(p) m = MatMul(e, w) {tail}", feed, five=noise(5), **arrays)
    assert "GemmNorm" not in kinds(agrees(proto, feed, device=simulated, **IN_FP16))
