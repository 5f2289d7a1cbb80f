"""Each schedule of Hopper's warp-specialised kernels, with several tiles for a block and sizes that none divides."""

import dataclasses

import numpy as np
import pytest
from support import rotary_cases
from support.family_cases import gate
from support.models import agrees, kinds, model, noise, weights
from support.tactics import forcing

from camshaft.backends.cuda import attention_offers, ws_gemm_offers
from camshaft.backends.cuda.ws_gemm_offers import CONFIGS, Config
from camshaft.compiler import grouping

PING_PONG, COOPERATIVE = Config(64, 96), Config(64, 64, 3, is_cooperative=True)
SWAPPED, SINGLE = Config(128, 64, swap_ab=True), Config(64, 32, 1, k_factor=2)
HALOS = [Config(128, 32, has_halo=True), Config(128, 64, swap_ab=True, has_halo=True)]


def halves(**arrays):
    return {name: x.astype("f2") for name, x in arrays.items()}


def run_gemm(config, proto, feeds, device, monkeypatch, tolerance=4e-3, **options):
    def choose(layer, context):
        (tactic,) = ws_gemm_offers.offer(layer, context)
        return dataclasses.replace(tactic, blocks=2, num_stages=3, prefetch=True)

    monkeypatch.setattr(ws_gemm_offers, "CONFIGS", [dataclasses.replace(config, fewest_waves=1)])
    with forcing(("MatMul", "Conv"), choose):
        engine = agrees(proto, *feeds, device=device, tolerance=tolerance, **options)
    assert any(layer.tactic.startswith(("WarpSpecializedGemm", "HaloGemm")) for layer in engine.report.layers)
    return engine


def with_residual(rows, depth, columns, first=0, entry="n = Identity(x)"):
    """The residual is the columns of a wider tensor from the `first` on."""
    feed = halves(x=noise(rows, depth) + 2, r=noise(rows, first + columns))
    constants = halves(w=noise(depth, columns, scale=depth**-0.5), b=noise(columns), gain=noise(depth))
    body = f"{entry} m = MatMul(n, w) a = Add(m, b) t = Tanh(a) s = Slice(r, first, end, last) y = Add(t, s)"
    return model(body, feed, first=[first], end=[first + columns], last=[1], **constants), [feed]


def convolution(shape, filters, attributes, operator="Conv", tail="Relu(c)", kernel=3):
    """With channels last at both ends, so that TMA can take it."""
    rank, feed = len(shape) - 2, halves(x=noise(*shape))
    body = f"""t = Transpose<perm={[0, rank + 1, *range(1, rank + 1)]}>(x) c = {operator}<{attributes}>(t, w)
        r = {tail} y = Transpose<perm={[0, *range(2, rank + 2), 1]}>(r)"""
    channels = (filters, shape[-1]) if operator == "Conv" else (shape[-1], filters)
    return model(body, feed, **halves(w=weights(*channels, *[kernel] * rank))), [feed]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.parametrize("any_gpu", ["gpu"], indirect=True)
def test_each_configuration(config, hopper, monkeypatch):
    run_gemm(config, *convolution((3, 21, 19, 128), 128, "pads=[1,1,1,1]", tail="Add(c, t)"), hopper, monkeypatch)


@pytest.mark.parametrize(
    ("config", "depth"), [(PING_PONG, 24), (PING_PONG, 264), (COOPERATIVE, 264), (SWAPPED, 72), (SINGLE, 512)], ids=str
)
def test_a_residual_comes_through_tma(config, depth, hopper, monkeypatch):
    run_gemm(config, *with_residual(301, depth, 136), hopper, monkeypatch)


@pytest.mark.parametrize(("first", "is_by_tma"), [(8, True), (136, True), (4, False)])
def test_a_residual_that_is_part_of_a_row(first, is_by_tma, hopper, monkeypatch):
    engine = run_gemm(PING_PONG, *with_residual(301, 24, 136, first), hopper, monkeypatch)
    (launch,) = engine.program.body.steps[0].plans[0].launches
    assert len({each.slot for each in launch.kernel.maps}) == 3 + is_by_tma


@pytest.mark.parametrize(
    ("config", "depth"), [(PING_PONG, 24), (Config(128, 64), 264), (COOPERATIVE, 264), (SINGLE, 512)], ids=str
)
def test_a_norm_is_folded_in(config, depth, hopper, monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda *_: 1)
    case = with_residual(301, depth, 136, entry="n = LayerNormalization(x, gain, gain)")
    assert kinds(run_gemm(config, *case, hopper, monkeypatch, tolerance=1e-2, effort=1)) == ["MatMul"]


@pytest.mark.parametrize(
    ("config", "stride"), [(PING_PONG, 2), (COOPERATIVE, 1), (SWAPPED, 2), *((each, 1) for each in HALOS)], ids=str
)
def test_convolutions_of_open_sizes(config, stride, hopper, monkeypatch):
    proto, feeds = convolution((2, 13, 11, 120), 72, f"pads=[1,1,1,1], strides={[stride] * 2}")
    for axis in range(3):
        proto.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"size{axis}"
    run_gemm(config, proto, [*feeds, halves(x=noise(1, 3, 5, 120))], hopper, monkeypatch)


@pytest.mark.parametrize("config", HALOS, ids=str)
def test_a_halo_in_three_dimensions(config, hopper, monkeypatch):
    case = convolution((2, 3, 9, 10, 32), 32, "pads=[1,2,0,1,0,2]", tail="Add(c, t)")
    run_gemm(config, *case, hopper, monkeypatch)


@pytest.mark.parametrize("config", [PING_PONG, SWAPPED], ids=str)
@pytest.mark.parametrize("result", ["34 channels", "transposed", "FP32"])
def test_results_that_tma_cannot_store(config, result, hopper, monkeypatch):
    case = {
        "34 channels": convolution((2, 13, 11, 64), 34, "pads=[1,1,1,1]"),
        "transposed": convolution((2, 7, 9, 64), 40, "strides=[2,2], pads=[1,0,0,1]", "ConvTranspose"),
        "FP32": convolution((2, 13, 11, 64), 40, "pads=[0,0,0,0]", tail="Cast<to=1>(c)", kernel=1),
    }[result]
    run_gemm(config, *case, hopper, monkeypatch)


@pytest.mark.parametrize(("config", "has_norm"), [(PING_PONG, False), (SWAPPED, False), (PING_PONG, True)], ids=str)
def test_a_gate(config, has_norm, hopper, monkeypatch):
    monkeypatch.setattr(grouping, "saving", lambda *_: 1)
    assert kinds(run_gemm(config, *gate(has_norm), hopper, monkeypatch, effort=1)) == ["MatMul"]


@pytest.mark.parametrize(("config", "head"), [(PING_PONG, 16), (COOPERATIVE, 64), (Config(64, 192), 32)], ids=str)
def test_a_rotary_embedding(config, head, hopper, monkeypatch):
    proto, feeds = rotary_cases.attention("rotate half", head, lengths=[101], entry="n = Tanh(x)")
    run_gemm(config, proto, feeds, hopper, monkeypatch, tolerance=1e-2, precision="fp16")


@pytest.mark.parametrize("config", [PING_PONG, COOPERATIVE, SWAPPED], ids=str)
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_int8_is_exact(config, dtype, hopper, monkeypatch):
    body = """a = DequantizeLinear(x, step) w = DequantizeLinear(steps, step) m = MatMul(a, w)
        y = QuantizeLinear(m, large, zero)"""
    feed, steps = {"x": noise(301, 272, scale=50).astype("i4").astype(dtype)}, noise(272, 80, scale=30).astype("i1")
    proto = model(body, feed, steps=steps, step=np.float32(2**-5), large=np.float32(2), zero=np.int8(0))
    run_gemm(config, proto, [feed], hopper, monkeypatch, tolerance=1e-9)


@pytest.mark.parametrize(
    ("head", "keys", "options"),
    [
        (40, 301, {"consumers": 3, "ping_pong": True}),
        (64, 256, {"consumers": 2, "ping_pong": False}),
        (72, 129, {"consumers": 2, "ping_pong": True, "split_head": False}),
    ],
)
@pytest.mark.parametrize("is_masked", [False, True])
def test_attention(head, keys, options, is_masked, hopper):
    def choose(layer, context):
        tactic = attention_offers.offer_warp_specialized(layer, context)[0]
        return dataclasses.replace(tactic, **options, blocks=2, num_stages=2)

    feed = halves(q=noise(1, 3, 200, head), k=noise(1, 3, keys, head, seed=1), v=noise(1, 3, keys, head, seed=2))
    tail = "p = Softmax(b)"
    if is_masked:  # some rows see no key
        feed["mask"] = np.where(np.arange(600).reshape(3, 200, 1) % 7 > np.arange(keys) % 5, 0, -np.inf).astype("f2")
        tail = "c = Add(b, mask) s = Softmax(c) n = IsNaN(s) p = Where(n, zero, s)"
    body = f"t = Transpose<perm=[0,1,3,2]>(k) a = MatMul(q, t) b = Mul(a, scale) {tail} y = MatMul(p, v)"
    with forcing("Attention", choose):
        engine = agrees(model(body, feed, scale=np.float16(0.125), zero=np.float16(0)), feed, device=hopper)
    assert engine.report.layers[-1].tactic.startswith("WarpSpecializedAttention")


@pytest.mark.parametrize(("head", "reach", "blocks"), [(128, 1000, 3), (40, 150, 2), (64, 0, 20)])
def test_attention_skips_masked_keys(head, reach, blocks, hopper):
    """The first queries see no key, and with a reach of 0 none does. Those get the mean of all values."""

    def choose(layer, context):
        return dataclasses.replace(attention_offers.offer_warp_specialized(layer, context)[0], blocks=blocks)

    feed = halves(q=noise(2, 430, head), k=noise(2, 401, head, seed=1), v=noise(2, 401, head, seed=2))
    feed |= {"positions": np.arange(-29, 401)[:, None]}
    body = """age = Sub(positions, keys) past = GreaterOrEqual(age, zero) near = Less(age, reach) seen = And(past, near)
        t = Transpose<perm=[0,2,1]>(k) a = MatMul(q, t) b = Mul(a, scale) c = Where(seen, b, lowest)
        p = Softmax(c) y = MatMul(p, v)"""
    numbers = {"keys": np.arange(401), "zero": 0, "reach": reach, "scale": np.float16(0.125)}
    with forcing("Attention", choose):
        engine = agrees(model(body, feed, **numbers, lowest=np.finfo("f2").min), feed, device=hopper)
    assert engine.report.layers[-1].tactic.startswith("SkippingAttention")
