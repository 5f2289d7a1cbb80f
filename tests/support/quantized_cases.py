"""INT8 layers whose scales are powers of two, so that every correct kernel gives exactly the same outputs."""

import numpy as np

from support.models import model

CASES = {}
random = np.random.default_rng(0)
UNSIGNED_ZERO, SIGNED_ZERO = np.uint8(0), np.int8(0)


def case(name, op, shape, filters, axis, x_zero=UNSIGNED_ZERO, w_zero=SIGNED_ZERO, y_zero=UNSIGNED_ZERO, also=()):
    """`op` reads `a`, `w` and `bias`. Symbolic dimensions are named by their first value, as in "s13"."""
    channels = filters[axis]
    body = f"""q = QuantizeLinear(x, step, x_zero) a = DequantizeLinear(q, step, x_zero)
        w = DequantizeLinear<axis={axis}>(steps, scales, zeros) {op}
        r = QuantizeLinear(b, coarse, y_zero) c = DequantizeLinear(r, coarse, y_zero) {_last_node(shape)}"""
    limits, length = np.iinfo(w_zero.dtype), np.prod(filters) / channels
    constants = {
        "step": np.float32(2**-5), "x_zero": x_zero, "y_zero": y_zero,
        "coarse": np.float32(2.0 ** np.ceil(np.log2(length) / 2 - 5)),
        "steps": random.integers(limits.min, limits.max + 1, filters).astype(w_zero.dtype),
        "scales": np.float32(2.0) ** random.integers(-8, -6, channels).astype("f4"),
        "zeros": (w_zero + random.integers(-3, 4, channels) * (w_zero != 0)).astype(w_zero.dtype),
        "bias": random.integers(-64, 64, channels).astype("f4") / 64,
    }  # fmt: skip
    symbolic = [size for size in shape if isinstance(size, str)]
    bindings = [{size: int(size[1:]) for size in symbolic}, *(dict(zip(symbolic, each, strict=True)) for each in also)]
    feeds = [{"x": random.normal(0, 3, [sizes.get(n, n) for n in shape]).astype("f4")} for sizes in bindings]
    CASES[name] = model(body, {"x": shape}, **constants), feeds


def _last_node(shape):
    """The last node, which lets the layer's output stay channels-last, as inside a network."""
    return f"y = Transpose<perm={[0, *range(2, len(shape)), 1]}>(c)" if len(shape) > 3 else "y = Identity(c)"


def convolution(name, shape, filters, attributes="group=1", op="Conv", **more):
    case(name, f"b = {op}<{attributes}>(a, w, bias)", shape, filters, int(op != "Conv"), **more)


PADDED, SIGNED = "pads=[1,1,1,1]", {"x_zero": SIGNED_ZERO, "y_zero": SIGNED_ZERO}
convolution("3x3", [2, 64, 7, 9], [48, 64, 3, 3], PADDED)
convolution("3x3 signed", [1, 32, 9, 10], [32, 32, 3, 3], PADDED, **SIGNED)
convolution("odd", [1, 35, 5, 6], [67, 35, 3, 3], "pads=[0,1,2,0]", x_zero=np.uint8(77), y_zero=np.int8(-5))
convolution("open", ["n2", 16, "s6", "t7"], [20, 16, 3, 3], PADDED, x_zero=np.int8(9), also=[(1, 1, 2), (3, 9, 4)])
convolution("1x1", [3, 128, 5, 7], [80, 128, 1, 1], x_zero=np.int8(-128), y_zero=np.int8(-128))
convolution("64 filters", [2, 256, 16, 16], [64, 256, 1, 1])
convolution("deep", [1, 1024, 3, 3], [40, 1024, 3, 3], PADDED)
convolution("strided", [2, 12, 14, 11], [20, 12, 3, 2], "strides=[2,3], dilations=[2,1], pads=[3,0,1,1]", **SIGNED)
convolution(
    "weights with zero points",
    [1, 24, 6, 7],
    [30, 8, 3, 3],
    f"group=3, {PADDED}",
    x_zero=np.uint8(100),
    w_zero=np.uint8(120),
)
convolution(
    "dilated, with zero points",
    ["n2", 128, "s70"],
    [40, 64, 5],
    "group=2, dilations=[3], pads=[6,6]",
    x_zero=np.uint8(100),
    w_zero=np.uint8(120),
    also=[(3, 1)],
)
convolution("uneven padding", [2, 64, 3, "s5", 11], [9, 64, 2, 3, 3], "pads=[2,0,1,0,0,3]", also=[(3,)])
convolution("depthwise", [2, 40, 7, 9], [40, 1, 3, 3], f"group=40, {PADDED}", x_zero=np.uint8(31))
convolution("stem", [2, 3, 19, "s22"], [24, 3, 7, 7], "strides=[2,2], pads=[3,3,3,3]", **SIGNED, also=[(1,)])
convolution("grey stem", [1, 1, 23], [16, 1, 3], x_zero=np.uint8(9))
convolution("1-d", [2, 16, 37], [24, 16, 5], "pads=[4,0]", x_zero=np.int8(3))
convolution(
    "transposed", [1, 32, 5, 4], [32, 24, 4, 3], "strides=[2,2], pads=[1,0,1,1]", "ConvTranspose", x_zero=np.uint8(60)
)
case("matmul", "p = MatMul(a, w) b = Add(p, bias)", [3, "s17", 100], [100, 37], 1, **SIGNED, also=[(1,)])
case("gemm", "b = Gemm<transB=1>(a, w, bias)", [1, 70], [50, 70], 0, x_zero=np.uint8(128), w_zero=np.uint8(128))
case(
    "residual and pooling",
    f"p = Conv<{PADDED}>(a, w, bias) s = Add(p, a) t = Relu(s) "
    f"b = MaxPool<kernel_shape=[3,3], strides=[2,2], {PADDED}>(t)",
    [2, 32, 9, 8], [32, 32, 3, 3], 0, x_zero=np.uint8(40),
)  # fmt: skip
