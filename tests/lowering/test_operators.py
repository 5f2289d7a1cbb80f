"""Operators beyond the kernel families, on every back end."""

import math

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.models import agrees, assert_close, build, model, noise

from camshaft import InputError, ModelError, UnsupportedError
from camshaft.runtime.cpu.targets import supported_instruction_sets

X, IMAGE = noise(3, 37), noise(2, 3, 5, 6)
INTEGERS = np.array([7, -7, 2**53 + 1, -(2**40), 0, 255], np.int64)
UINT8S = np.arange(0, 252, 7, dtype=np.uint8).reshape(1, 1, 6, 6)
ODD = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-30, 100, -100, 0.5, -1.5])
PICKS = np.array([[2, -1, 0], [1, 1, 36], [5, 4, 3]])
f4 = np.float32
BOXES = f4([[0.5, 1, 4, 3.5], [-2, 0, 9, 7], [2, 2, 2, 3]])

CASES = {
    "unary": ("a = Sin(x) b = Atan(a) c = Softplus(b) d = Sqrt(c) e = Log(d) f = Asinh(e) y = Selu(f)", {"x": X}, {}),
    "not finite": (
        "a = Relu(x) b = Sigmoid(x) c = Tanh(x) d = Erf(x) e = Sign(x) y = Concat<axis=0>(a, b, c, d, e)",
        {"x": ODD},
        {},
    ),
    "rounding": (
        "a = Mul(x, k) b = Round(a) c = Floor(a) d = Div(c, k) e = Ceil(d) y = Sum(b, c, e)",
        {"x": X},
        {"k": f4(3)},
    ),
    "large integers": (
        "a = Add(x, k) b = Div(a, three) c = Mod(x, three) y = Sub(b, c)",
        {"x": INTEGERS},
        {"k": [2**53], "three": [-3]},
    ),
    "logic": ("a = Greater(x, k) b = IsNaN(x) c = Xor(a, b) y = Not(c)", {"x": ODD}, {"k": f4(0)}),
    "uint8": (
        'a = Cast<to=1>(x) b = Mul(a, k) c = Cast<to=2>(b) y = BitShift<direction="RIGHT">(c, one)',
        {"x": UINT8S},
        {"k": f4(0.75), "one": np.uint8(1)},
    ),
    "fp64": ("a = Exp(x) t = Transpose(a) y = MatMul(x, t)", {"x": X.astype("f8")}, {}),
    "fp16": ("a = MatMul(x, w) y = Relu(a)", {"x": X.astype("f2")}, {"w": noise(37, 5).astype("f2")}),
    "gather": ("y = Gather<axis=1>(x, i)", {"x": X, "i": PICKS}, {}),
    "gather elements": ("y = GatherElements<axis=1>(x, i)", {"x": X, "i": PICKS}, {}),
    "gather nd": ("y = GatherND(x, i)", {"x": IMAGE, "i": np.array([[1, -1], [0, 2]])}, {}),
    "scatter nd": ("y = ScatterND(x, i, u)", {"x": X, "i": np.array([[2], [0]]), "u": noise(2, 37)}, {}),
    "scatter nd constant": ("y = ScatterND(x, i, u)", {"x": X, "u": noise(2)}, {"i": [[2, 36], [0, -3]]}),
    "scatter add": (
        'y = ScatterElements<axis=1, reduction="add">(x, i, u)',
        {"x": X, "i": PICKS, "u": noise(3, 3)},
        {},
    ),
    "scatter elements": ("y = ScatterElements<axis=1>(x, i, u)", {"x": X, "i": PICKS[::2], "u": noise(2, 3)}, {}),
    "gather after a reduction": ("a = ArgMax<axis=1, keepdims=0>(x) y = Gather(t, a)", {"x": X}, {"t": noise(37)}),
    "prefix sum": ("y = CumSum<exclusive=1, reverse=1>(x, axis)", {"x": noise(2, 150)}, {"axis": 1}),
    "top k with ties": ("r = Round(x) v, y = TopK(r, k)", {"x": X}, {"k": [20]}),
    "non zero": ("g = Greater(x, k) y = NonZero(g)", {"x": X}, {"k": f4(0.5)}),
    "reflect": ('y = Pad<mode="reflect">(x, pads)', {"x": IMAGE}, {"pads": [0, 0, 2, 1, 0, 0, 1, 4]}),
    "cubic": ('y = Resize<mode="cubic">(x, , , sizes)', {"x": IMAGE}, {"sizes": [2, 3, 8, 5]}),
    "nearest thirds": (
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, , k)',
        {"x": IMAGE},
        {"k": f4([1, 1, 3, 3])},
    ),
    "scales from data": ('y = Resize<mode="linear">(x, , k)', {"x": IMAGE, "k": f4([1, 1, 1.7, 0.5])}, {}),
    "region from data": (
        """r = Concat<axis=0>(zeros, a, ones, b) y = Resize<mode="linear", extrapolation_value=9.0,
        coordinate_transformation_mode="tf_crop_and_resize">(x, r, , sizes)""",
        {"x": IMAGE, "a": f4([0.1, -0.2]), "b": f4([0.8, 0.7])},
        {"zeros": f4([0, 0]), "ones": f4([1, 1]), "sizes": [2, 3, 4, 4]},
    ),
    "grid sample": ('y = GridSample<padding_mode="reflection">(x, g)', {"x": IMAGE, "g": noise(2, 4, 3, 2)}, {}),
    "roi align": (
        "y = RoiAlign<output_height=2, output_width=3, sampling_ratio=2>(x, b, n)",
        {"x": IMAGE, "b": f4([[0.5, 1, 4, 3.5], [-2, 0, 9, 2]]), "n": np.array([1, 0])},
        {},
    ),
    "roi align, as many samples as needed": (
        "y = RoiAlign<output_height=2, output_width=2>(x, b, n)",
        {"x": IMAGE, "b": BOXES, "n": np.array([1, 0, 1])},
        {},
    ),
    "roi align by maxima": (
        'y = RoiAlign<output_height=3, mode="max", spatial_scale=0.75>(x, b, n)',
        {"x": IMAGE, "b": BOXES, "n": np.array([1, 0, 1])},
        {},
    ),
    "antialiased": (
        'y = Resize<mode="linear", antialias=1>(x, , , sizes)',
        {"x": noise(1, 2, 17, 5)},
        {"sizes": [1, 2, 5, 8]},
    ),
    "antialiased cubic": (
        'y = Resize<mode="cubic", antialias=1, exclude_outside=1>(x, , , sizes)',
        {"x": noise(1, 2, 17, 13), "sizes": np.array([1, 2, 7, 3])},
        {},
    ),
    "places of maxima": (
        "r = Round(x) v, y = MaxPool<kernel_shape=[2,3], pads=[1,1,0,1], strides=[2,1], storage_order=1>(r)",
        {"x": IMAGE},
        {},
    ),
    "unpooling": (
        """v, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) s = Shape(x)
        y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(v, i, s)""",
        {"x": IMAGE},
        {},
    ),
    "columns to image": (
        "y = Col2Im<strides=[2,1], pads=[1,0,0,1], dilations=[1,2]>(x, image, block)",
        {"x": noise(2, 12, 9)},
        {"image": [5, 6], "block": [2, 3]},
    ),
    "sequences": (
        """a = SplitToSequence<axis=1>(x, each) b = SequenceErase(a, one) c = SequenceAt(a, last)
        d = SequenceInsert(b, c, one) y = ConcatFromSequence<axis=-1>(d)""",
        {"x": X},
        {"each": 10, "one": 1, "last": -1},
    ),
    "einsum": ('y = Einsum<equation="bchw,bcgw->bhg">(x, z)', {"x": IMAGE, "z": noise(2, 3, 4, 6)}, {}),
    "depth to space": (
        'a = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2, mode="CRD">(a)',
        {"x": noise(1, 3, 4, 6)},
        {},
    ),
    "norms": (
        "a = InstanceNormalization(x, g, g) b = LRN<size=3>(a) y = LpNormalization<axis=1>(b)",
        {"x": IMAGE},
        {"g": noise(3)},
    ),
    "spectrum": ("y = STFT(x, hop, window)", {"x": noise(1, 64, 1)}, {"hop": 8, "window": np.hanning(16).astype("f4")}),
    "signal from half a spectrum": ("y = DFT<axis=1, inverse=1, onesided=1>(x, n)", {"x": noise(2, 5, 2)}, {"n": 8}),
    "mel filters": (
        "w = MelWeightMatrix(bins, length, rate, low, high) y = MatMul(x, w)",
        {"x": X},
        {"bins": 9, "length": 72, "rate": 8000, "low": f4(60), "high": f4(3800)},
    ),
    "quantised": (
        "a = QuantizeLinear(x, s, z) y = DequantizeLinear(a, s, z)",
        {"x": X},
        {"s": f4(0.01), "z": np.int8(3)},
    ),
    "zeros, quantised by their range": ("q, y, z = DynamicQuantizeLinear(x)", {"x": X * 0}, {}),
    "integer conv": (
        "y = ConvInteger<pads=[1,1,1,1]>(x, w, z)",
        {"x": UINT8S},
        {"w": UINT8S[..., :3, :3], "z": np.uint8(100)},
    ),
    "fused conv": (
        'y = com.microsoft.FusedConv<activation="LeakyRelu", activation_params=[0.1]>(x, w)',
        {"x": IMAGE},
        {"w": noise(4, 3, 2, 2)},
    ),
    "function body": ("y = MeanVarianceNormalization(x)", {"x": IMAGE}, {}),
    "shape from data": ("a = Reshape(x, s) y = Softmax(a)", {"x": IMAGE, "s": np.array([0, -1, 5])}, {}),
    "slice from data": (
        "y = Slice(x, a, b, axes)",
        {"x": X, "a": np.array([-9]), "b": np.array([2**63 - 1])},
        {"axes": [1]},
    ),
    "backwards with no end": ("y = Slice(x, last, end, last, last)", {"x": X}, {"last": [-1], "end": [2**63 - 1]}),
    "lengths": (
        'y = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, , n)',
        {"x": noise(5, 3, 4), "n": np.int32([5, 2, 1])},
        {"w": noise(2, 12, 4), "r": noise(2, 12, 3)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator(name, device):
    body, feed, constants = CASES[name]
    agrees(model(body, feed, **constants), feed, device=device)


# Each has a symbolic height and width, and an opset.
SYMBOLIC = {
    "scales from shapes": (
        9,
        """s = Shape(x) f = Cast<to=1>(s) g = Add(f, more) k = Div(g, f) y = Upsample<mode="linear">(x, k)""",
        {"more": f4([0, 0, 3, 8])},
    ),
    "scales near fractions": (18, "y = Resize(x, , k)", {"k": f4([1, 1, 0.3333, 0.53])}),
    "whole multiples": (18, "s = Shape(x) n = Mul(s, k) y = Resize(x, , , n)", {"k": [1, 1, 3, 2]}),
    "the same aspect": (18, 'y = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">(x, , , k)', {"k": [8, 8]}),
    "global norm": (18, "y = GlobalLpPool<p=3>(x)", {}),
    "withdrawn operators": (
        7,
        """a = ImageScaler<scale=0.5, bias=[1.0,2.0]>(x) b = Affine<alpha=0.5, beta=-1.0>(a)
        c = ScaledTanh<alpha=2.0, beta=0.5>(b) y = ParametricSoftplus<alpha=2.0, beta=3.0>(c)""",
        {},
    ),
    "negative powers": (18, "a = Pow(x, p) b = Pow(a, q) y = Pow(b, r)", {"p": -2, "q": f4(-0.5), "r": f4(-1)}),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_operator_at_symbolic_sizes(name, hardware):
    opset, body, constants = SYMBOLIC[name]
    feeds = [{"x": noise(1, 2, *sides)} for sides in [(6, 100), (13, 5)]]
    agrees(model(body, {"x": [1, 2, "H", "W"]}, opset=opset, **constants), *feeds, device=hardware)


def test_a_scale_that_is_a_fraction_is_not_read_back():
    assert len(build(model("y = Resize(x, , k)", {"x": ["H", "W"]}, k=f4([1.5, 1 / 3]))).program.body.steps) == 1


@pytest.mark.parametrize(
    "formula",
    [
        "a = Sub(n, three) b = Div(a, two) m = Add(b, one)",  # as torch.export writes the size of `c`
        "f = Cast<to=1>(n) a = Div(f, third) b = Ceil(a) d = Mul(b, half) e = Add(d, f) m = Cast<to=7>(e)",
        "f = Cast<to=11>(n) a = Cast<to=11>(half) b = Mul(f, a) d = Floor(b) m = Cast<to=7>(d)",
    ],
)
def test_arithmetic_on_sizes_is_not_read_back(formula):
    body = f"c = MaxPool<kernel_shape=[3], strides=[2]>(x) n = Shape<start=2>(x) {formula} y = ConstantOfShape(m)"
    proto = model(body, {"x": [1, 1, "n"]}, "y, c", one=1, two=2, three=3, half=f4(0.5), third=f4(3))
    engine = agrees(proto, *({"x": noise(1, 1, n)} for n in range(3, 12)), verify=True)
    assert len(engine.program.body.steps) == 1


def test_a_division_of_sizes_rounds_towards_zero():
    body = """c = MaxPool<kernel_shape=[1]>(x) n = Shape<start=2>(x) a = Sub(n, nine) b = Div(a, two)
        m = Add(b, nine) y = ConstantOfShape(m)"""
    agrees(model(body, {"x": [1, 1, "n"]}, "y, c", two=2, nine=9), *({"x": noise(1, 1, n)} for n in (2, 8, 12)))


def test_the_ends_of_a_real_spectrum_are_real():
    x = noise(3, 20, 1)
    y = build(model("y = DFT<onesided=1>(x)", {"x": x})).run({"x": x})["y"]
    assert not y[:, [0, -1], 1].any()


def test_weights_of_types_that_have_no_kernels():
    body = """a = DequantizeLinear<axis=0, block_size=16>(w, s, z) b = DequantizeLinear(v, one) c = Cast<to=1>(u)
        d = Sum(a, b, c) y = MatMul(x, d)"""
    narrow = {"w": noise(37, 4, scale=2).astype(ml_dtypes.int4), "z": noise(3, 4).astype(ml_dtypes.int4)}
    narrow |= {"v": noise(37, 4).astype(ml_dtypes.float8_e4m3fn), "u": noise(37, 4).astype(ml_dtypes.bfloat16)}
    agrees(model(body, {"x": X}, opset=21, s=noise(3, 4), one=f4(0.5), **narrow), {"x": X})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Unsqueeze(x, zeros)", "names an axis twice"),
        ('y = Einsum<equation="aiij->aj">(x)', "sizes that share a letter must be equal, but are 3 and 5"),
        ("y = DepthToSpace<blocksize=2>(x)", "number of channels must be a multiple of 4, but is 3"),
        ("y = Reshape(x, rows)", "number of elements in .* must be a multiple of 11, but is"),
        ("y = Reshape(x, free)", "is not a valid shape"),
        ("y = Tile(x, minus)", "repeats is negative"),
        ("y = RNN<hidden_size=1>(w, w, w, short)", "weights or biases"),
        ("y = RNN<hidden_size=1>(w, w, w, , , wide)", "first state"),
    ],
)
def test_a_node_that_makes_no_sense_is_refused(body, message):
    constants = {"zeros": [0, 0], "minus": [1, 1, -1, 1], "w": noise(1, 1, 1), "short": noise(1, 1)}
    constants |= {"rows": [-1, 11], "free": [-1, -1]}
    with pytest.raises(ModelError, match=f"node 'it'.*{message}"):
        build(model(f"[it] {body}", {"x": IMAGE}, wide=noise(1, 1, 2), **constants))


@pytest.mark.parametrize(
    ("call", "unknown"),
    [
        ("MaxPool<kernel_shape=[2,2], novel=1>(x)", "novel"),
        ("Relu<novel=1>(x)", "novel"),
        ("Resize<novel=1>(x, , scales)", "novel"),
        ("RNN<hidden_size=1, novel=1>(w, w, w)", "novel"),
        ("com.microsoft.MultiHeadAttention<num_heads=1, novel=1>(w, w, w)", "novel"),
        ('com.microsoft.FusedGemm<activation="Relu", novel=1>(m, m)', "novel"),
        ('com.microsoft.FusedGemm<activation="Relu", activation_alpha=0.5>(m, m)', "alpha"),
    ],
)
def test_an_attribute_that_is_not_known_leaves_the_node_to_onnx_runtime(call, unknown):
    constants = {"scales": f4([1, 1, 2, 2]), "w": noise(1, 1, 1)}
    with pytest.raises(UnsupportedError, match=rf"this form of it is not known.*{unknown}"):
        build(model(f"y = {call}", {"x": IMAGE, "m": [2, 2]}, **constants))


def test_random_numbers(device):
    body = """u = RandomUniformLike<low=-1.0, high=3.0>(x) v = RandomUniformLike<low=-1.0, high=3.0>(x)
        n = RandomNormal<shape=[50,400], mean=2.0, scale=3.0>()"""
    engine = build(model(body, {"x": ["N", 400]}, "u, v, n"), device)
    first, second = (engine.run({"x": noise(50, 400)}) for _ in range(2))
    np.testing.assert_allclose(np.quantile(first["u"], [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.1)
    np.testing.assert_allclose(np.quantile(first["n"], [0.1587, 0.5, 0.8413]), [-1, 2, 5], atol=0.25)
    streams = [*first.values(), *second.values(), np.roll(first["u"], 1)]
    np.testing.assert_allclose(np.corrcoef([x.ravel() for x in streams]), np.eye(7), atol=0.05)


def test_dropout_in_training_drops(hardware):
    x = noise(100, 200)
    engine = build(
        model("y, kept = Dropout(x, ratio, on)", {"x": x, "on": np.array(True)}, "y, kept", ratio=f4(0.2)), hardware
    )
    y, kept = engine.run({"x": x, "on": np.array(True)}).values()
    assert kept.mean() == pytest.approx(0.8, abs=0.02)
    np.testing.assert_allclose(y, x * kept / 0.8, rtol=1e-6)
    np.testing.assert_array_equal(engine.run({"x": x, "on": np.array(False)})["y"], x)


def test_a_deformed_convolution(device):
    body = "y = DeformConv<group=2, offset_group=2, pads=[1,0,1,0], strides=[1,2]>(x, w, moves, b, mask)"
    feed = {"x": noise(2, 4, 5, 6), "moves": noise(2, 24, 5, 3), "mask": noise(2, 12, 5, 3)}
    proto = model(body, feed, opset=19, w=noise(6, 2, 3, 2), b=noise(6))
    assert_close(build(proto, device).run(feed), {"y": ReferenceEvaluator(proto).run(None, feed)[0]})


@pytest.mark.parametrize("name", ["Exp", "Tanh", "Erf"])
@pytest.mark.parametrize("target", ["", "sse4"])
def test_vector_maths_is_accurate(name, target, monkeypatch):
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", target if target in supported_instruction_sets() else "")
    x = np.concatenate([np.linspace(-86, 88.7, 20001), np.geomspace(1e-20, 10, 5000)]).astype("f4")
    y = build(model(f"y = {name}(x)", {"x": x})).run({"x": x})["y"]
    np.testing.assert_allclose(y, [getattr(math, name.lower())(value) for value in x.tolist()], rtol=5e-7)


def test_sigmoid_over_its_whole_range():
    x = np.float32([*np.linspace(-87, 30, 2000), -np.inf, -200, 200, np.inf, np.nan])
    y = build(model("y = Sigmoid(x)", {"x": x})).run({"x": x})["y"]
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-x.astype("f8"))), rtol=6e-7, atol=1e-45)


@pytest.mark.parametrize(
    "body",
    [
        "y = Pad(x, pads)",
        'y = Pad<mode="edge">(x, pads)',
        "y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1]>(x)",
        "y = AveragePool<kernel_shape=[3], pads=[1,1]>(x)",
    ],
)
def test_the_margins_of_rows_of_any_length(body):
    proto = model(body, {"x": [1, 2, "n"]}, pads=[0, 0, 11, 0, 0, 3])
    agrees(proto, *({"x": noise(1, 2, length)} for length in [*range(1, 100), 20_001]))


@pytest.mark.parametrize("body", ["y = Softmax(x)", "y = ArgMax<axis=1>(x)", "y = ReduceL2(x, first)"])
def test_long_rows_are_unrolled(body, monkeypatch):
    monkeypatch.setenv("CAMSHAFT_CPU_TARGET", "sse4" if "sse4" in supported_instruction_sets() else "")
    engine = agrees(model(body, {"x": [3, 531]}, first=[0]), {"x": noise(3, 531)})
    assert "unroll=4" in engine.report.layers[0].tactic


def test_a_reflection_of_a_symbolic_size():
    proto = model('y = Pad<mode="reflect">(x, pads)', {"x": ["h", "w"]}, pads=[1, 3, -1, 2])
    engine = agrees(proto, {"x": noise(3, 4)}, {"x": noise(4, 45)})
    with pytest.raises(InputError, match="reflects 3 elements of a dimension of 3"):
        engine.run({"x": noise(3, 3)})


def test_a_node_without_a_kernel_is_computed_once_if_it_reads_only_weights():
    agrees(model("d = Det(w) y = Add(x, d)", {"x": [5]}, w=noise(5, 3, 3)), {"x": noise(5)})


def test_integer_division_cannot_kill_the_process(device):
    feed = {"a": np.array([5, -(2**63), 7]), "b": np.array([0, -1, -2])}
    assert build(model("y = Div(a, b)", feed), device).run(feed)["y"].tolist() == [0, -(2**63), -3]


def test_an_index_out_of_range_is_an_error_and_the_engine_goes_on(device):
    table = noise(10, 40)
    engine = build(model("[lookup] y = Gather(table, ids)", {"ids": np.array([0, 0, 0])}, table=table), device)
    for bad in 10, -11, 2**32 + 1:
        with pytest.raises(InputError, match="out of range in lookup"):
            engine.run({"ids": np.array([1, bad, 2])})
    np.testing.assert_array_equal(engine.run({"ids": np.array([0, 9, -10])})["y"], table[[0, 9, 0]])


def test_symbolic_dimensions_broadcast_when_the_engine_runs(device):
    proto = model("y = Add(a, b)", {"a": ["n", "m"], "b": ["p", "q"]})
    shapes = [((3, 20), (3, 20)), ((1, 20), (3, 1)), ((0, 2), (1, 2))]
    engine = agrees(proto, *({"a": noise(*a), "b": noise(*b, seed=1)} for a, b in shapes), device=device)
    with pytest.raises(InputError, match="do not broadcast"):
        engine.run({"a": noise(2, 3), "b": noise(2, 4)})
