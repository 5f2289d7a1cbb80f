"""On a GPU, neighbouring layers that outgrow L2 take their tiles in opposite orders."""

import itertools

import pytest
from support.models import agrees, kinds, model, noise, weights
from support.tactics import each_tactic

from camshaft.host.library import calls
from camshaft.program.program import Kernel


def test_each_call_runs_against_the_last_that_it_follows():
    after = [(), (0,), (0,), (1, 2), (0, 3), ()]
    sites = [calls.CallSite(Kernel(b"", 1), 0, [], 0, 1, 0, code, each) for code, each in enumerate(after, 1)]
    assert [divmod(mark, 2) for mark in calls._marks(sites)] == [(1, 1), (2, 0), (3, 0), (4, 1), (5, 0), (6, 1)]


@pytest.mark.parametrize("is_backwards", [False, True])
def test_either_order_covers_every_tile(is_backwards, any_gpu, monkeypatch):
    """The batch is open, so any layer may outgrow L2."""
    body = """c = Conv<pads=[1,1,1,1]>(x, stem) r = Relu(c) d = Conv<pads=[1,1,1,1]>(r, filters) f = Reshape(d, flat)
    t = Transpose<perm=[0,2,1]>(f) n = LayerNormalization(t, scale) q = MatMul(n, w) k = Transpose<perm=[0,2,1]>(n)
    s = MatMul(q, k) p = Softmax(s) y = MatMul(p, n)"""
    constants = {"stem": weights(32, 3, 3, 3), "filters": weights(32, 32, 3, 3), "w": noise(32, 32, scale=0.03)}
    proto = model(body, {"x": ["N", 3, 13, 11]}, flat=[0, 32, -1], scale=noise(32), **constants)
    monkeypatch.setattr(calls, "_marks", lambda sites: [2 * site.code + is_backwards for site in sites])
    for _ in itertools.islice(each_tactic(monkeypatch), 6):
        engine = agrees(proto, {"x": noise(3, 3, 13, 11)}, device=any_gpu, precision="fp16", tolerance=1e-2)
        assert {"Conv 3x3", "Normalize", "MatMul", "Attention"} <= set(kinds(engine))
