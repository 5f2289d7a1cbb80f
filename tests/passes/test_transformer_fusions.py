"""Gates, rotary embeddings and partitions into windows cost no layer of their own."""

import numpy as np
import pytest
from support.models import agrees, kinds, model, noise, weights
from support.tactics import each_tactic, reference_alone

from camshaft.autotune import tuner

GATES = {
    "halves": "m = MatMul(x, both) h = Add(m, bias) a, b = Split<axis=-1, num_outputs=2>(h)",
    "siblings": "a = MatMul(x, first) m = MatMul(x, second) b = Add(m, second_bias)",
}


def gated(form):
    feed = {"x": noise(2, 35, 48).astype("f2")}
    matrices = {"both": weights(48, 80), "first": weights(48, 40), "second": weights(48, 40, seed=2)}
    numbers = {name: x.astype("f2") for name, x in (matrices | {"bias": noise(80), "second_bias": noise(40)}).items()}
    return model(f"{GATES[form]} s = Sigmoid(a) g = Mul(a, s) y = Mul(g, b)", feed, **numbers), feed


@pytest.mark.parametrize("form", GATES)
def test_a_gate_is_the_epilogue_of_one_gemm(form, any_gpu, monkeypatch):
    proto, feed = gated(form)
    for _ in each_tactic(monkeypatch):
        assert kinds(agrees(proto, feed, device=any_gpu, tolerance=4e-3)) == ["MatMul"]


def test_the_reference_kernel_of_a_gate(any_gpu, monkeypatch):
    monkeypatch.setattr(tuner, "shortlist", reference_alone)
    agrees(*gated("halves"), device=any_gpu, tolerance=4e-3)


def test_a_rotary_embedding_joins_the_norm_of_its_head(device):
    body = """n = LayerNormalization(x, gain) t = Transpose<perm=[0,2,1,3]>(n) a, b = Split<axis=-1, num_outputs=2>(t)
        m = Neg(b) r = Concat<axis=-1>(m, a) c = Mul(t, cos) s = Mul(r, sin) y = Add(c, s)"""
    proto = model(body, {"x": ["N", 7, 3, 24]}, gain=noise(24), cos=noise(7, 24), sin=noise(7, 24, seed=1))
    assert kinds(agrees(proto, {"x": noise(2, 7, 3, 24)}, device=device)) == ["Normalize"]


@pytest.mark.parametrize("norm", ["n = Identity(x)", "n = LayerNormalization(x, gain)"])
def test_a_rotary_embedding_of_neighbouring_pairs_is_one_layer(norm, device):
    body = f"""{norm} a = Slice(n, zero, end, last, two) b = Slice(n, one, end, last, two) m = Neg(b)
        u = Unsqueeze(m, last) v = Unsqueeze(a, last) p = Concat<axis=-1>(u, v) r = Reshape(p, line)
        c = Mul(n, cos) s = Mul(r, sin) y = Add(c, s)"""
    numbers = {"zero": [0], "one": [1], "two": [2], "end": [24], "last": [-1], "line": [0, 0, 24]}
    proto = model(body, {"x": ["N", 7, 24]}, gain=noise(24), cos=noise(7, 24), sin=noise(7, 24, seed=1), **numbers)
    assert len(kinds(agrees(proto, {"x": noise(2, 7, 24)}, device=device))) == 1


def test_two_streams_of_tokens_read_one_attention_in_place(device):
    body = """a = MatMul(q, k) p = Softmax(a) m = MatMul(p, v) t = Transpose<perm=[0,2,1,3]>(m) l = Reshape(t, line)
        text, image = Split<axis=1>(l, lengths) y = MatMul(text, w) z = MatMul(image, u)"""
    feed = {"q": noise(2, 3, 11, 8), "k": noise(2, 3, 8, 11), "v": noise(2, 3, 11, 8, seed=1)}
    proto = model(body, feed, "y, z", line=[0, 0, 24], lengths=[4, 7], w=weights(24, 5), u=weights(24, 6))
    assert kinds(agrees(proto, feed, device=device)) == ["Attention", "MatMul", "MatMul"]


@pytest.mark.parametrize(("order", "layers"), [("0,1,3,2,4,5", 2), ("0,1,3,2,5,4", 3)])
def test_a_partition_into_windows_joins_the_norm_unless_it_breaks_up_its_rows(order, layers, device):
    body = f"""n = LayerNormalization(x, gain) s = Reshape(n, split) t = Transpose<perm=[{order}]>(s)
        w = Reshape(t, windows) y = MatMul(w, matrix)"""
    sizes = {"split": [2, 2, 3, 2, 3, 20], "windows": [8, 9, 20]}
    proto = model(body, {"x": [2, 36, 20]}, gain=noise(20), matrix=weights(20, 8), **sizes)
    assert len(kinds(agrees(proto, {"x": noise(2, 36, 20)}, device=device))) <= layers


def test_a_norm_along_a_signal_is_split_into_uneven_pieces(hardware):
    body = "c = Conv(x, w) y = InstanceNormalization(c, gain, bias)"
    proto = model(body, {"x": [2, 1, "T"]}, w=weights(24, 1, 3), gain=noise(24), bias=noise(24))
    feeds = [{"x": noise(2, 1, length) + np.float32(3)} for length in (2311, 514, 7)]
    engine = agrees(proto, *feeds, device=hardware, shapes={"x": [(2, 1, n) for n in (7, 2311, 4000)]})
    assert kinds(engine).count("Reduce") == 4


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_deformable_attention_samples_its_values_where_they_lie(mode, device):
    """The second level of a pyramid of tokens. A point beside the image must not read the next line, or level."""
    body = f"""level = Slice(tokens, first, end, one) t = Transpose<perm=[0,2,1]>(level) image = Reshape(t, heads)
        y = GridSample<mode="{mode}">(image, points)"""
    feed = {"tokens": noise(2, 50, 24), "points": noise(6, 7, 4, 2, scale=0.9)}
    feed["points"][0, 0] = [[-1e9, 0], [1e9, 0], [0, -1.15], [1.15, 0]]
    proto = model(body, feed, first=[9], end=[44], one=[1], heads=[6, 8, 5, 7])
    assert kinds(agrees(proto, feed, device=device)) == ["Map"]


@pytest.mark.parametrize(
    ("rest", "dtype"),
    [
        ("e = Add(m, r)", "float16"),
        ("e = Mul(m, r)", "float32"),
        ("s = Sin(r) a = Add(m, s) e = Add(a, r)", "float32"),
    ],
)
def test_a_residual_is_as_narrow_as_the_gemm_that_adds_it(rest, dtype, any_gpu):
    body = f"r = Erf(x) n = Softmax(r) m = MatMul(n, w) {rest} y = MatMul(e, w)"
    feed = {"x": noise(9, 32)}
    engine = agrees(model(body, feed, w=weights(32, 32)), feed, device=any_gpu, precision="fp16", tolerance=4e-3)
    assert engine.report.layers[0].dtype == dtype
