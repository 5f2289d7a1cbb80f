"""A fusion group gives its members' results, and is kept only where it is timed as faster."""

import numpy as np
import pytest
from support.models import agrees, kinds, model, noise, weights
from support.tactics import each_tactic, forcing

from camshaft.autotune.benchmark import Benchmark
from camshaft.backends.cuda import gemm_offers
from camshaft.compiler import grouping
from camshaft.program.report import Trial

NORMS = {
    "layer": "n = LayerNormalization(e, gain, shift)",
    "rms": "s = Mul(e, e) v = ReduceMean(s, last) w = Add(v, tiny) r = Sqrt(w) q = Div(e, r) n = Mul(q, gain)",
}
MLP = "m = MatMul(n, up) a = Add(m, bias) h = Tanh(a) d = MatMul(h, down) y = Add(d, e)"
GATE = "m = MatMul(n, up) a = Add(m, bias) b, c = Split<axis=-1, num_outputs=2>(a) g = Tanh(b) y = Mul(g, c)"


def block(norm, rest):
    """Its rows have a mean of several deviations, and one is constant."""
    body = f"f = MatMul(x, entry) e = Add(f, mean) {NORMS[norm]} {rest}"
    feed = {"x": noise(2, 37, 16)}
    feed["x"][1, 5] = 0
    matrices = {"entry": noise(16, 40, scale=0.25), "up": noise(40, 112, scale=0.15), "down": weights(112, 40)}
    vectors = {"gain": noise(40), "shift": noise(40, seed=1), "bias": noise(112), "mean": np.float32(4)}
    return model(body, feed, last=[-1], tiny=np.float32(1e-5), **matrices, **vectors), feed


@pytest.mark.parametrize(
    ("norm", "rest", "layers"),
    [("layer", MLP, ["MatMul", "Mlp"]), ("layer", GATE, ["MatMul", "MatMul"]), ("rms", GATE, ["MatMul", "MatMul"])],
    ids=["mlp", "layer norm", "rms norm"],
)
def test_groups_agree_with_the_reference(norm, rest, layers, any_gpu, monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda group, *_: len(group.members))
    for _ in each_tactic(monkeypatch):
        engine = agrees(*block(norm, rest), device=any_gpu, precision="fp16", effort=1, tolerance=1e-2)
        assert kinds(engine) == layers


def test_a_norm_that_the_epilogue_reads_too_is_still_stored(any_gpu, monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda group, *_: 1)
    body = f"e = MatMul(x, entry) {NORMS['layer']} m = MatMul(n, square) y = Add(m, n)"
    feed, matrices = {"x": noise(5, 16)}, {"entry": weights(16, 32), "square": weights(32, 32)}
    proto = model(body, feed, gain=noise(32), shift=noise(32, seed=1), **matrices)
    with forcing("MatMul", lambda layer, context: gemm_offers.offer(layer, context)[-1]):
        agrees(proto, feed, device=any_gpu, precision="fp16", effort=1, tolerance=1e-2)


@pytest.mark.parametrize(("slow", "layers"), [(None, ["Mlp"]), ("Mlp", ["MatMul", "MatMul"])])
def test_the_fastest_cover_is_kept(slow, layers, simulated, monkeypatch, empty_cache):
    def times(benchmark, placed, candidates):
        return [Trial(str(each.tactic), 1.0 if placed.layer.kind == slow else 1e-5) for each in candidates]

    monkeypatch.setattr(Benchmark, "check", lambda benchmark, placed, candidates, reference: candidates)
    monkeypatch.setattr(Benchmark, "time", times)
    engine = agrees(*block("layer", MLP), device=simulated, precision="fp16", effort=1, tolerance=1e-2, verify=True)
    assert kinds(engine) == ["MatMul", *layers]
    assert engine.report.verification.outcome == "passed"
