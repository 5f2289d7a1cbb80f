"""Models that between them use every GPU kernel family, at the sizes that strain a GPU's shared memory."""

import ml_dtypes
import numpy as np

from support import quantized_cases, rotary_cases
from support.linear_cases import nbits
from support.models import model, noise, weights

CASES = {}
FLOATS = ("fp32", "tf32", "fp16", "bf16")


def case(name, precisions, tactics, body, feed, outputs="y", **constants):
    """`tactics` are the ends of the classes' names that an engine of it must have."""
    CASES[name] = model(body, feed, outputs, **constants), feed, precisions, tactics


def attention(width, heads, precisions):
    body = """h = MatMul(x, w) t = Transpose<perm=[0,2,1]>(h) a = MatMul(h, t) b = Add(a, mask) p = Softmax(b)
        n = IsNaN(p) q = Where(n, zero, p) y = MatMul(q, h)"""
    feed = {"x": noise(heads, 900, 8), "mask": noise(heads, 900, 1)}
    feed["mask"][:, ::97] = -np.inf
    w = noise(8, width, scale=(8 * width) ** -0.5)
    case(f"attention of {width}", precisions, ["FlashAttention"], body, feed, w=w, zero=np.float32(0))


def recurrent(op, gates, hidden, precisions):
    case(
        f"{op} of {hidden}", precisions, ["Rnn"], f"y = {op}<hidden_size={hidden}>(x, w, r)", {"x": noise(5, 3, 4)},
        w=noise(1, gates * hidden, 4, scale=0.3), r=noise(1, gates * hidden, hidden, scale=hidden**-0.5),
    )  # fmt: skip


def squeeze_excite(shape):
    body = """p = Conv(x, entry) e = Tanh(p) m = GlobalAveragePool(e) a = Conv(m, reduce, small_bias) h = Relu(a)
        b = Conv(h, expand, bias) s = Sigmoid(b) scaled = Mul(e, s) y = Conv(scaled, project)"""
    filters = {"entry": (88, shape[1]), "reduce": (6, 88), "expand": (88, 6), "project": (20, 88)}
    constants = {name: weights(*sizes, 1, 1) for name, sizes in filters.items()}
    return model(body, {"x": shape}, small_bias=noise(6), bias=noise(88), **constants)


def separable(shape, wide=40, narrow=24, filter_shape=(3, 3), attributes="pads=[1,1,1,1]"):
    """The padding must be 0, which the activation of 0 is not."""
    body = f"""p = Conv(x, entry) e = Sigmoid(p) d = Conv<group={wide}, {attributes}>(e, taps, bias) h = Elu(d)
        y = Conv(h, project)"""
    filters = {"entry": (wide, shape[1], 1, 1), "taps": (wide, 1, *filter_shape), "project": (narrow, wide, 1, 1)}
    return model(body, {"x": shape}, bias=noise(wide), **{name: weights(*sizes) for name, sizes in filters.items()})


def gate(has_norm):
    feed = {"x": noise(301, 72).astype("f2")}
    entry = "n = LayerNormalization(x, gain, gain)" if has_norm else "n = Identity(x)"
    body = f"{entry} m = MatMul(n, w) a, b = Split<axis=-1, num_outputs=2>(m) y = Mul(a, b)"
    return model(body, feed, w=noise(72, 208, scale=0.1).astype("f2"), gain=noise(72).astype("f2")), [feed]


def post_norm(width, norm="layer", rows=(37, 1)):
    """A residual GEMM and its norm, between two more GEMMs. The rows have a mean of several deviations."""
    norms = {
        "layer": "n = LayerNormalization(s, gain, shift)",
        "rms": "q = Mul(s, s) v = ReduceMean(q, last) r = Sqrt(v) d = Div(s, r) n = Mul(d, gain)",
    }
    body = f"""e = MatMul(x, skip) p = MatMul(x, up) h = Tanh(p) m = MatMul(h, down) a = Add(m, bias) s = Add(a, e)
        {norms[norm]} t = MatMul(n, square) y = Add(t, n)"""
    shapes = {"skip": (16, width), "up": (16, 136), "down": (136, width), "square": (width, width)}
    matrices = {name: noise(*shape, scale=shape[0] ** -0.5) for name, shape in shapes.items()}
    vectors = {"bias": 4 + noise(width), "gain": noise(width, seed=1), "shift": noise(width, seed=2)}
    return model(body, {"x": ["N", 16]}, last=[-1], **matrices, **vectors), [{"x": noise(n, 16)} for n in rows]


def _with_rows(proto, rows):
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = rows
    return proto


case(
    "large convolution", FLOATS, ["Gemm"],
    "a = Conv(x, u) b = Erf(a) c = Tanh(b) y = Conv<pads=[1,1,1,1]>(c, w)",
    {"x": noise(8, 2, 48, 48)}, u=weights(128, 2, 1, 1), w=weights(128, 128, 3, 3),
)  # fmt: skip
case("split-K", ["fp16"], ["Gemm"], "y = MatMul(x, w)", {"x": noise(2, 8000)}, w=noise(8000, 24, scale=0.01))
case(
    "joined groups", ["fp16"], ["Gemm"], "y = Conv<group=12>(x, w)", {"x": noise(1, 24, 5, 6)}, w=weights(36, 2, 3, 3)
)  # its test for NaNs reduces integers across a warp, for which Turing has no instruction
attention(64, 12, ["fp16"])
attention(256, 1, ["fp32"])
attention(128, 12, ["bf16"])
recurrent("LSTM", 4, 64, ["fp32"])
recurrent("GRU", 3, 128, ["fp16"])
recurrent("LSTM", 4, 300, ["fp16"])
case(
    "loop nests", ["fp32"], ["Pointwise", "RowReduction"],
    "a = Conv<group=8>(x, w) b = Softmax(a) y = ArgMax<axis=3>(b)", {"x": noise(2, 8, 9, 70)}, w=weights(8, 1, 3, 3),
)  # fmt: skip
case(
    "suppression and scatters", ["fp32"], ["SelectTopK", "ScanCompact", "AtomicScatter", "SerialMulScatter"],
    """y = NonMaxSuppression(boxes, scores, most, iou) a = ScatterElements<reduction="add">(x, i, x)
    m = NonZero(x) p = ScatterElements<reduction="mul">(x, i, x)""",
    {"boxes": noise(1, 200, 4), "scores": noise(1, 2, 200), "x": noise(4), "i": np.array([1, 3, 1, 0])},
    "y, a, m, p", most=[9], iou=np.float32([0.5]),
)  # fmt: skip
case(
    "tensors in BF16", ["fp16"], ["Gemm"], "a = Cast<to=16>(x) b = MatMul(a, w) y = Cast<to=1>(b)",
    {"x": np.round(noise(20, 40))}, w=np.round(noise(40, 24)).astype(ml_dtypes.bfloat16),
)  # fmt: skip
case(
    "large INT8 convolution", ["int8"], ["Gemm"],
    """q = QuantizeLinear(x, step) a = DequantizeLinear(q, step) w = DequantizeLinear(steps, step)
    y = Conv<pads=[1,1,1,1]>(a, w)""",
    {"x": noise(8, 128, 48, 48)}, steps=noise(128, 128, 3, 3, scale=30).astype("i1"), step=np.float32(2**-5),
)  # fmt: skip
case(
    "decoding", ["fp16"], ["FlashDecoding"],
    "k = MatMul(x, w) t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) p = Softmax(a) y = MatMul(p, k)",
    {"q": noise(2, 1, 64, scale=0.2), "x": noise(2, 3000, 8)}, w=noise(8, 64, scale=0.3),
)  # fmt: skip
for rows, tactic in (1, "Gemv"), (256, "LinearGemm"):
    CASES[f"INT4 by {rows}"] = _with_rows(nbits(512, 512), rows), {"x": noise(rows, 512)}, ["fp16"], [tactic]
proto, (feed,) = quantized_cases.CASES["deep"]
CASES["split-K in INT8"] = proto, feed, ["int8"], ["Gemm"]
case(
    "causal attention of 72", FLOATS, ["FlashAttention"],
    """h = MatMul(x, w) t = Transpose<perm=[0,2,1]>(h) a = MatMul(h, t) b = Add(a, mask) p = Softmax(b)
    y = MatMul(p, h)""",
    {"x": noise(2, 1100, 8)}, w=noise(8, 72, scale=0.04), mask=np.triu(np.full((1100, 1100), -np.inf, "f4"), 1),
)  # fmt: skip
case(
    "gate", FLOATS, ["Gemm"], "m = MatMul(x, w) a, b = Split<axis=-1, num_outputs=2>(m) y = Mul(a, b)",
    {"x": noise(300, 72)}, w=weights(72, 208),
)  # fmt: skip


case(
    "attention in FP16", ["fp16"], ["FlashAttention"],
    "t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) p = Softmax(a) y = MatMul(p, k)",
    {name: noise(2, 300, 40, scale=0.3, seed=ord(name)).astype("f2") for name in "qk"},
)  # fmt: skip
case(
    "transpose", ["fp32"], ["TiledTranspose"], "t = Transpose<perm=[0,3,1,2]>(x) y = Sigmoid(t)",
    {"x": noise(3, 61, 47, 40)},
)  # fmt: skip
proto, (feed,) = rotary_cases.attention("rotate half", head=128, lengths=[150], entry="n = Tanh(x)")
CASES["rotary embedding"] = proto, feed, ["fp32", "fp16"], ["Gemm"]
