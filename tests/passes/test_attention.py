"""Attention as exporters write it becomes one kernel, with no copies around it."""

import copy

import numpy as np
import pytest
from support.kernel_cases import CASES
from support.models import agrees, kinds, model, noise, weights
from support.tactics import each_tactic

from camshaft import InputError
from camshaft.autotune.tuner import Tuner

SAFE_SOFTMAX = "s = Softmax(scores) n = IsNaN(s) p = Where(n, zero, s)"  # PyTorch's, for rows that are all masked


def heads(name, order="0,2,1,3"):
    return f"{name}1 = Reshape({name}0, split) {name} = Transpose<perm=[{order}]>({name}1)"


def rotated(name):
    return f"""{name}a, {name}b = Split<axis=-1, num_outputs=2>({name}) {name}n = Neg({name}b)
        {name}t = Concat<axis=-1>({name}n, {name}a) {name}c = Mul({name}, cos) {name}s = Mul({name}t, sin)
        {name}r = Add({name}c, {name}s)"""


def repeated(name):
    return f"{name}u = Unsqueeze({name}, two) {name}e = Expand({name}u, thrice) {name}x = Reshape({name}e, six)"


def test_a_decoder_block_with_rotary_embeddings_and_shared_heads(device):
    body = f"""qm = MatMul(x, wq) q0 = Add(qm, bias) k0 = MatMul(x, wk) v0 = MatMul(x, wv)
        {heads("q")} {heads("k")} {heads("v")} {rotated("q")} {rotated("k")} {repeated("kr")} {repeated("v")}
        t = Transpose<perm=[0,1,3,2]>(krx) left = Mul(qr, half) right = Mul(t, half) a = MatMul(left, right)
        scores = Add(a, causal) {SAFE_SOFTMAX} m = MatMul(p, vx)
        o = Transpose<perm=[0,2,1,3]>(m) r = Reshape(o, merge) y = MatMul(r, wo)"""
    matrices = {"wq": weights(24, 96), "wk": weights(24, 32), "wv": weights(24, 32, seed=2), "wo": weights(96, 8)}
    tables = {"cos": noise(9, 16), "sin": noise(9, 16, seed=1), "causal": np.triu(np.full((9, 9), -np.inf, "f4"), 1)}
    sizes = {"split": [0, 0, -1, 16], "merge": [0, 0, 96], "two": [2], "thrice": [1, 1, 3, 1, 1], "six": [0, 6, 9, 16]}
    numbers = {"bias": noise(96), "half": np.float32(0.5), "zero": np.float32(0)}
    proto = model(body, {"x": ["N", 9, 24]}, **matrices, **tables, **sizes, **numbers)
    found = kinds(agrees(proto, {"x": noise(2, 9, 24)}, device=device))
    maps = ["Map"] * 3 * (device == "cpu")  # two rotations, and a transpose of the keys
    assert sorted(found) == sorted(["MatMul", *maps, "Attention", "MatMul"])


@pytest.mark.parametrize("softmax", [SAFE_SOFTMAX, "p = Softmax(scores)"], ids=["safe", "plain"])
def test_masked_rows_and_nan_come_out_as_in_the_model(softmax, device):
    feed = {"q": noise(2, 5, 8), "k": noise(2, 8, 19), "v": noise(2, 19, 6), "mask": noise(5, 19)}
    feed["mask"][1], feed["mask"][2], feed["mask"][3, :17] = -np.inf, np.finfo("f4").min, -np.inf
    feed["q"][0, 4, 0] = feed["v"][1, 7, 2] = np.nan
    proto = model(f"a = MatMul(q, k) scores = Add(a, mask) {softmax} y = MatMul(p, v)", feed, zero=np.float32(0))
    assert kinds(agrees(proto, feed, device=device)) == ["Attention"]


def test_the_operator_of_opset_23_with_a_row_that_has_no_key(device):
    shapes = {"q": ["N", 4, "T", 16], "k": ["N", 2, "T", 16], "v": ["N", 2, "T", 16], "m": ["N", 1, "T", "T"]}
    feed = {"q": noise(2, 4, 9, 16), "k": noise(2, 2, 9, 16), "v": noise(2, 2, 9, 16, seed=1), "m": noise(2, 1, 9, 9)}
    feed["m"][1, 0, 3] = -np.inf
    engine = agrees(model("y = Attention<is_causal=1>(q, k, v, m)", shapes, opset=23), feed, device=device)
    assert "Attention" in kinds(engine)
    assert not engine.run(feed)["y"][1, :, 3].any()


def test_a_mask_whose_length_is_a_symbolic_dimension_of_its_own(device):
    shapes = {"q": [2, "T", 16], "k": [2, 16, "S"], "v": [2, "S", 16], "mask": [2, 1, "M"]}
    proto = model("a = MatMul(q, k) b = Add(a, mask) p = Softmax(b) y = MatMul(p, v)", shapes)
    tokens = {"q": noise(2, 3, 16), "k": noise(2, 16, 7), "v": noise(2, 7, 16)}
    engine = agrees(proto, *(tokens | {"mask": noise(2, 1, length)} for length in (7, 1)), device=device)
    assert kinds(engine) == ["Attention"]
    with pytest.raises(InputError, match="sizes 4 and 7 do not broadcast"):
        engine.run(tokens | {"mask": noise(2, 1, 4)})


def test_a_batch_of_one_and_no_keys_at_all(device):
    shapes = {"q": [1, 4, 16], "k": [1, 16, "S"], "v": [1, "S", 16]}
    proto = model("a = MatMul(q, k) p = Softmax(a) y = MatMul(p, v)", shapes)
    feeds = [{"q": noise(1, 4, 16), "k": noise(1, 16, count), "v": noise(1, count, 16)} for count in (5, 0)]
    assert kinds(agrees(proto, *feeds, device=device)) == ["Attention"]


@pytest.mark.parametrize("multiprocessors", [10])
def test_decoding_splits_the_keys_among_blocks(multiprocessors, any_gpu, monkeypatch):
    proto, feeds = copy.deepcopy(CASES["decoding"])
    feeds[0]["mask"][:, :400] = -np.inf  # whole splits have no key
    shapes = {name: [[1, 2, length, 24] for length in (1, 700, 700)] for name in "kv"}
    tactics = [agrees(proto, *feeds, device=any_gpu, shapes=shapes).report.layers[-1] for _ in each_tactic(monkeypatch)]
    assert any("splits=" in layer.tactic for layer in tactics)


MERGED = {  # the softmax between two GEMMs whose one batch dimension has both samples and heads
    "merged softmax": "u = Reshape(a, parted) b = Add(u, mask) c = Reshape(b, scores) p = Softmax(c)",
    "parted softmax": "u = Reshape(a, parted) b = Add(u, mask) c = Softmax(b) p = Reshape(c, scores)",
    "relative positions": """g = MatMul(q, table) r = GatherElements<axis=2>(g, buckets) s = Add(a, r)
        u = Reshape(s, parted) b = Add(u, mask) c = Softmax(b) p = Reshape(c, scores)""",
}


def merged_heads(form, batch, outputs="y"):
    body = " ".join(
        f"{name}0 = MatMul(x, w{name}) {name}1 = Reshape({name}0, split) {name}2 = Transpose<perm=[0,2,1,3]>({name}1)"
        f" {name} = Reshape({name}2, merged)"
        for name in "qkv"
    )
    body += f""" t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) {MERGED[form]} m = MatMul(p, v)
        n = Reshape(m, result) o = Transpose<perm=[0,2,1,3]>(n) l = Reshape(o, line) y = MatMul(l, wo)"""
    matrices = {f"w{name}": noise(24, 48, scale=0.15, seed=ord(name)) for name in "qkv"} | {"wo": weights(48, 8)}
    sizes = {"split": [0, 0, 6, 8], "merged": [-1, 9, 8], "parted": [-1, 6, 9, 9], "scores": [-1, 9, 9]}
    buckets = np.broadcast_to(np.subtract.outer(np.arange(9), np.arange(9)) // 3, (12, 9, 9))  # some count from the end
    constants = {"result": [-1, 6, 9, 8], "line": [0, 0, 48], "table": noise(12, 8, 5), "buckets": buckets}
    feed = {"x": noise(2, 9, 24), "mask": noise(2, 1, 1, 9)}
    inputs = {name: [batch, *x.shape[1:]] for name, x in feed.items()}
    return model(body, inputs, outputs, **matrices, **sizes, **constants), feed


@pytest.mark.parametrize(("form", "batch"), list(zip(MERGED, ["N", "N", 2], strict=True)))
def test_heads_that_are_merged_with_the_samples(form, batch, device):
    found = kinds(agrees(*merged_heads(form, batch), device=device))
    transposing, relative = ["Map"] * (device == "cpu"), ["MatMul"] * (form == "relative positions")
    assert sorted(found) == sorted(["MatMul", *relative, *transposing, "Attention", "MatMul"])


@pytest.mark.parametrize("kept", ["b", "c", "p"])
def test_merged_heads_whose_scores_are_outputs_too(kept):
    assert "Attention" not in kinds(agrees(*merged_heads("parted softmax", 2, f"y, {kept}")))


def test_a_softmax_across_the_heads_is_no_attention():
    body = "a = MatMul(q, k) t = Transpose<perm=[1,0,2,3]>(a) s = Softmax(t) p = Reshape(s, same) y = MatMul(p, v)"
    feed = {"q": noise(2, 2, 5, 8), "k": noise(2, 2, 8, 5), "v": noise(2, 2, 5, 8)}
    assert "Attention" not in kinds(agrees(model(body, feed, same=[2, 2, 5, 5]), feed))


def test_constant_indices_are_stored_along_the_keys(device, monkeypatch):
    seen, tune = [], Tuner.choose
    monkeypatch.setattr(Tuner, "choose", lambda tuner, layers, *more: seen.extend(layers) or tune(tuner, layers, *more))
    body = """a = MatMul(q, k) g = GatherElements<axis=2>(terms, buckets) t = Transpose<perm=[0,2,1]>(g)
        s = Add(a, t) p = Softmax(s) y = MatMul(p, v)"""
    feed = {"q": noise(1, 11, 8), "k": noise(1, 8, 19), "v": noise(1, 19, 8), "terms": noise(1, 19, 5)}
    agrees(model(body, feed, buckets=np.arange(19 * 11).reshape(1, 19, 11) % 5), feed, device=device)
    ((table,),) = ([x for x in placed.layer.operands if x.is_constant] for placed in seen)
    assert (table.dtype, table.shape[1:], table.strides[1:]) == (np.int32, (19, 11), (1, 19))


def channels_first(outputs="y"):
    """As in YOLO11: the pixels are the last dimension, and the probabilities multiply the values from the right."""
    body = """c = Conv(x, w) h = Reshape(c, split) q, k, v = Split<axis=2>(h, widths) t = Transpose<perm=[0,1,3,2]>(q)
        a = MatMul(t, k) p = Softmax(a) r = Transpose<perm=[0,1,3,2]>(p) m = MatMul(v, r) g = Mul(m, gain)
        image = Reshape(g, merge) y = Conv(image, u)"""
    sizes = {"split": [0, 2, 40, 35], "widths": [8, 8, 24], "merge": [0, 48, 5, 7]}
    constants = {"w": weights(80, 16, 1, 1), "u": weights(16, 48, 1, 1), "gain": noise(2, 24, 35)}
    return model(body, {"x": ["N", 16, 5, 7]}, outputs, **sizes, **constants), {"x": noise(3, 16, 5, 7)}


def test_channels_before_pixels(device):
    found = kinds(agrees(*channels_first(), device=device))
    assert [kind for kind in found if kind != "Map"] == ["Conv 1x1", "Attention", "Conv 1x1"]


@pytest.mark.parametrize("kept", ["p", "r"])
def test_transposed_probabilities_that_are_outputs_too(kept):
    assert "Attention" not in kinds(agrees(*channels_first(f"y, {kept}")))
