"""Attention in BF16, on AMX and on the vector unit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import agrees, model, noise
from support.simulated_amx import use_target

TACTICS = {"amx": "AmxAttention", "avx512bf16": "Bf16Attention"}


@pytest.fixture(autouse=True, scope="module", params=TACTICS)
def tactic(request):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_target(request.param, monkeypatch)
        yield TACTICS[request.param]


def test_attention_at_any_length_with_shared_heads_and_a_row_that_is_all_masked():
    shapes = {"q": [2, 4, "queries", 40], "k": [2, 2, "keys", 40], "v": [2, 2, "keys", 24]}
    shapes["mask"] = [1, 1, "queries", "keys"]
    feeds = []
    for sizes in {"queries": 37, "keys": 70}, {"queries": 1, "keys": 3}, {"queries": 16, "keys": 32}:
        feed = {x: noise(*(sizes.get(n, n) for n in shape), seed=ord(x[0])) for x, shape in shapes.items()}
        feed["mask"][..., 1::3] = feed["mask"][..., 5:6, :] = -np.inf
        feeds.append(feed)
    proto = model("y = Attention(q, k, v, mask)", shapes, opset=23)
    layers = agrees(proto, *feeds, precision="bf16", tolerance=1e-2).report.layers
    assert [layer.precision for layer in layers if layer.kind == "Attention"] == ["bf16"]


def test_attention_skips_the_keys_outside_a_window():
    feed = {name: noise(1, 1, 101, 32, seed=ord(name)) for name in "qkv"}
    distances = np.subtract.outer(np.arange(101), np.arange(101))
    mask = np.where((distances >= 0) & (distances < 20), 0, -1e5).astype("f4")
    mask[70] = -1e5  # which leaves this query all keys
    agrees(model("y = Attention(q, k, v, mask)", feed, opset=23, mask=mask), feed, precision="bf16", tolerance=1e-2)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(queries=st.integers(16, 75), keys=st.integers(2, 75), head_dim=st.integers(8, 72), value_dim=st.integers(8, 72))
def test_awkward_sizes(tactic, queries, keys, head_dim, value_dim):
    shapes = {"q": (queries, head_dim), "k": (keys, head_dim), "v": (keys, value_dim)}
    feed = {name: noise(1, 3, *shape, seed=ord(name)) for name, shape in shapes.items()}
    engine = agrees(model("y = Attention(q, k, v)", feed, opset=23), feed, precision="bf16", tolerance=1e-2)
    assert [layer.tactic.split()[0] for layer in engine.report.layers if layer.kind == "Attention"] == [tactic]
