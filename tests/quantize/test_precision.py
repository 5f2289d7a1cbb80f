"""FP16 that would overflow, pinned layers, calibration, and models that were quantised elsewhere."""

import dataclasses
import random
import warnings

import numpy as np
import onnx
import pytest
from PIL import Image
from support.models import agrees, assert_close, build, kinds, model, noise, reference, weights

import camshaft
from camshaft.builder import against_floats
from camshaft.builder.widening import layers_at_fault
from camshaft.cli import main
from camshaft.program.report import LayerReport
from camshaft.quantize.histogram import METHODS, Histogram, clipping_threshold
from camshaft.quantize.qdq import rounded_weights

PADDED = "pads=[1,1,1,1]"
FORCED = {"precision": "int8", "layer_precisions": {"*": "int8"}}


def residual_network(opset=18, batch="N"):
    body = f"""stem = Conv<{PADDED}>(image, w0) a = Relu(stem) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
        first = Conv<{PADDED}>(p, w1) n = BatchNormalization(first, gain, shift, shift, gain) b = Relu(n)
        second = Conv<{PADDED}>(b, w2) shortcut = Conv(p, w3) s = Add(second, shortcut) c = Relu(s)
        f = Flatten(c) scores = Gemm<transB=1>(f, w4)"""
    filters = {"w0": (16, 3, 3, 3), "w1": (16, 16, 3, 3), "w2": (32, 16, 3, 3), "w3": (32, 16, 1, 1), "w4": (10, 512)}
    constants = {name: weights(*shape) for name, shape in filters.items()}
    constants |= {"gain": 1 + noise(16, scale=0.2), "shift": noise(16, scale=0.2, seed=1)}
    return model(body, {"image": [batch, 3, 8, 8]}, "scores", opset, **constants)


def samples(count=8, batch=2):
    return [{"image": noise(batch, 3, 8, 8, seed=seed)} for seed in range(count)]


def precisions(engine):
    return {layer.name: layer.precision for layer in engine.report.layers}


def relative_error(engine, proto, feed):
    (got,), (wanted,) = engine.run(feed).values(), reference(proto, feed).values()
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def overflowing():
    body = "a = MatMul(x, w) big = MatMul(a, up) small = MatMul(big, down) y = MatMul(small, w)"
    return model(body, {"x": [4, 16]}, w=weights(16, 16), up=weights(16, 16) * 5e4, down=weights(16, 16) * 1e-3)


@pytest.mark.parametrize("where", ["simulated", "gpu"])
def test_a_layer_that_overflows_is_found_and_kept_in_fp32(where, request):
    device = request.getfixturevalue(where)
    assert not np.isfinite(build(overflowing(), device, precision="fp16").run({"x": noise(4, 16)})["y"]).all()
    engine = agrees(overflowing(), {"x": noise(4, 16)}, device=device, precision="fp16", verify=True)
    assert (engine.report.widened, engine.report.verification.outcome) == (("big", "small"), "passed")
    assert precisions(engine)["big"] == "fp32"
    assert precisions(engine)["y"] == "fp16"
    assert "kept in fp32" in engine.report.notes[0]


def chaotic(depth):
    """Each layer more than doubles an error."""
    body = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Sin(m{n})" for n in range(depth))
    return model(body, {"x0": [4, 16]}, f"x{depth}", w=noise(16, 16, scale=0.9))


def test_noise_alone_does_not_widen_a_network_that_amplifies_errors_all_along(any_gpu):
    report = build(chaotic(13), any_gpu, precision="fp16", verify=True).report
    assert (report.widened, report.verification.outcome) == ((), "inconclusive")
    assert "ill-conditioned; every tensor before it agrees" in report.verification.detail


def test_noise_does_widen_a_fourier_encoding(any_gpu):
    body = "m = MatMul(x, frequencies) s = Sin(m) y = MatMul(s, w)"
    proto = model(body, {"x": [4, 16]}, frequencies=noise(16, 16, scale=200), w=weights(16, 16))
    report = build(proto, any_gpu, precision="fp16", verify=True).report
    assert (report.widened, report.verification.outcome) == (("m", "s"), "passed")


def test_the_search_finds_every_layer_that_is_needed_and_no_other():
    layers = [LayerReport(str(n), "", (str(n),), "", (), "", ()) for n in range(40)]
    for needed in {"0"}, {"39"}, {"7", "8", "31"}:
        assert set(layers_at_fault(layers, (), needed.issubset)) == needed
    assert set(map(str, range(0, 40, 3))) <= set(layers_at_fault(layers, (), set(map(str, range(0, 40, 3))).issubset))
    assert layers_at_fault(layers, (), lambda names: False) is None


@pytest.mark.parametrize("where", ["simulated", "gpu"])
def test_pins_by_name_and_pattern(where, request):
    pins = {"s*": "fp32", "scores": "fp16"}
    engine = agrees(
        residual_network(), samples()[0], device=request.getfixturevalue(where), precision="fp16", layer_precisions=pins
    )
    assert [precisions(engine)[name] for name in ("stem", "first", "second", "scores")] == ["fp32", "fp16"] * 2


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_processor_without_fast_16_bit_floats_says_so(precision, monkeypatch):
    monkeypatch.setattr("camshaft.program.target.Target.has", lambda *_: False)
    report = agrees(residual_network(), samples()[0], precision=precision).report
    assert (report.precision, report.notes) == (
        "fp32",
        [f"this device has no fast {precision}, so the engine runs in fp32"],
    )


@pytest.mark.parametrize("opset", [11, 18])
def test_calibrated_int8(device, opset):
    proto = residual_network(opset)
    engine = build(proto, device, precision="int8", calibration=iter(samples()), verify=True)
    assert kinds(engine) == ["Map", "Conv 3x1", *kinds(build(proto, device))[1:]]  # one conversion
    assert [layer.dtype[-4:] for layer in engine.report.layers[:6]] == ["int8"] * 6
    assert set(precisions(engine).values()) == {"int8"}
    assert 1e-3 < relative_error(engine, proto, {"image": noise(3, 3, 8, 8, seed=99)}) < 0.04
    report = engine.report
    assert (report.precision, report.verification.outcome, report.accuracy.samples) == ("int8", "passed", 16)
    assert 1e-3 < report.accuracy.error < 0.04
    assert report.accuracy.agreement > 0.8


def test_an_int8_engine_is_rebuilt_without_its_data(tmp_path, monkeypatch):
    engine = build(residual_network(), precision="int8", calibration=samples())
    engine.save(tmp_path / "e")
    monkeypatch.setattr(type(engine.device), "runs", lambda *_: False)
    monkeypatch.setattr("camshaft.builder.build.fastest_engine", lambda built, *_: built)
    with pytest.warns(match="rebuilding"):
        assert_close(camshaft.load(tmp_path / "e").run(samples()[0]), engine.run(samples()[0]))


@pytest.mark.parametrize(("slow", "expected"), [("int8", "fp32"), ("fp32", "int8")])
def test_the_faster_of_int8_and_floats_is_kept(slow, expected, monkeypatch):
    monkeypatch.setattr(
        against_floats, "compute_seconds", lambda engine, *_, **__: [1 + (engine.report.precision == slow)]
    )
    proto = model("y = MatMul(x, w)", {"x": [4, 16]}, w=weights(16, 16))
    report = build(proto, precision="int8", calibration=[noise(4, 16)], effort=1).report
    assert (report.precision, report.widened) == (expected, ("y",) * (expected == "fp32"))
    assert build(proto, calibration=[noise(4, 16)], effort=1, **FORCED).report.precision == "int8"


def test_the_budget_returns_the_sensitive_layer_to_floats():
    """One outlier channel, which the next layer ignores, leaves the others no quantisation levels."""
    outlier, masking = weights(16, 16) * np.float32([500] + [1] * 15), weights(16, 16) * np.float32([[0]] + [[1]] * 15)
    body = "a = MatMul(x, outlier) b = MatMul(a, masking) y = MatMul(b, w)"
    proto = model(body, {"x": ["N", 16]}, outlier=outlier, masking=masking, w=weights(16, 16))
    data = dataclasses.replace(camshaft.calibrate(proto, [{"x": noise(64, 16)}]), gains={})
    assert build(proto, precision="int8", calibration=data).report.accuracy.error > 0.3
    engine = build(proto, precision="int8", calibration=data, error_budget=0.05)
    assert (engine.report.widened, *map(precisions(engine).get, "aby")) == (("b",), "int8", "fp32", "int8")
    assert engine.report.accuracy.error < 0.05


@pytest.mark.parametrize("reader", ["Conv<pads=[1,1,1,1]>(p, w)", "Conv<group=16>(p, each)"])
def test_smoothing_lowers_the_error_that_an_outlier_channel_causes(reader, device):
    magnitudes = np.float32([30] + [1] * 15)[:, None, None]
    body = f"a = Conv(x, first) r = Relu(a) p = MaxPool<kernel_shape=[2,2]>(r) y = {reader}"
    filters = {"first": weights(16, 8, 1, 1) * magnitudes[:, None], "w": weights(8, 16, 3, 3) / magnitudes}
    proto = model(body, {"x": [1, 8, 9, 9]}, each=weights(16, 1, 3, 3) / magnitudes[:, None], **filters)
    found, feed = camshaft.calibrate(proto, list(noise(160, 1, 8, 9, 9))), {"x": noise(1, 8, 9, 9)}
    plain, smooth = (
        build(proto, device, precision="int8", calibration=x) for x in (camshaft.Calibration(found.scales), found)
    )
    assert relative_error(smooth, proto, feed) < relative_error(plain, proto, feed) / 2
    assert [(x.kind, x.dtype) for x in smooth.report.layers] == [(x.kind, x.dtype) for x in plain.report.layers]


def test_padding_pooling_and_concat_need_no_conversions(device):
    body = f"""a = Conv(x, w1) r = Relu(a) d = Conv(r, w1) e = Relu(d) padded = Pad(e, pads)
        b = Conv(padded, w3) s = Relu(b)
        m = AveragePool<kernel_shape=[3,3], {PADDED}>(r) c = Conv(m, w1) j = Concat<axis=1>(s, c) y = Conv(j, last)"""
    filters = {"w1": weights(8, 8, 1, 1), "w3": weights(8, 8, 3, 3), "last": weights(4, 16, 1, 1)}
    proto, feed = model(body, {"x": [1, 8, 6, 5]}, pads=[0, 0, 1, 1] * 2, **filters), {"x": noise(1, 8, 6, 5)}
    engine = build(proto, device, precision="int8", calibration=[feed], verify=True)
    assert kinds(engine).count("Map") == 1
    assert relative_error(engine, proto, feed) < 0.04


def test_a_model_with_its_channels_last_is_quantised_as_well(tmp_path):
    def conv(x, y):
        return f"{y}1 = Transpose<perm=[0,3,1,2]>({x}) {y}2 = Conv({y}1, w) {y} = Transpose<perm=[0,2,3,1]>({y}2)"

    body = f"{conv('x', 'a')} r = Relu(a) {conv('r', 'b')} s = Add(b, r) {conv('s', 'y')}"
    proto, feed = model(body, {"x": [1, 5, 6, 8]}, w=weights(8, 8, 1, 1)), {"x": noise(1, 5, 6, 8)}
    camshaft.calibrate(proto, [feed]).save(tmp_path / "c")
    engine = build(proto, precision="int8", calibration=tmp_path / "c", verify=True)
    assert kinds(engine) == ["Map", *["Conv 1x1"] * 3]
    assert relative_error(engine, proto, feed) < 0.04


def test_rounding_errors_of_weights_cancel():
    exact = np.concatenate([noise(7, 20, 9, scale=30).clip(-120, 120), np.full((1, 20, 9), 0.4, "f4")])
    errors = rounded_weights(exact) - exact
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((1, 2))).max() <= 0.501
    assert np.abs(errors.sum(2)).mean() < 0.6 * np.abs((np.rint(exact) - exact).sum(2)).mean()


@pytest.mark.parametrize("method", METHODS)
def test_methods_clip_only_outliers(method):
    histogram, values = Histogram(), np.random.default_rng(0).standard_normal(1_000_000).astype("f4")
    for piece in values[:10] / 1000, values, np.float32([0, 20]):
        histogram.add(piece)
    assert histogram.counts.sum() == 1_000_011
    assert (
        clipping_threshold(histogram, method) == 20
        if method == "minmax"
        else 3 < clipping_threshold(histogram, method) < 9
    )


def test_the_cache_keeps_the_ranges_whatever_editor_saved_it(tmp_path):
    proto, feed = residual_network(), samples()[0]
    (found := camshaft.calibrate(proto, samples())).save(tmp_path / "clean")
    text = (tmp_path / "clean").read_text()
    assert len(text.splitlines()) == 1 + 13
    (tmp_path / "windows").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    wanted = build(proto, precision="int8", calibration=camshaft.Calibration(found.scales)).run(feed)
    for name in "clean", "windows":
        assert_close(build(proto, precision="int8", calibration=tmp_path / name).run(feed), wanted, 1e-9)


def test_tensorrts_cache(tmp_path):
    (tmp_path / "c").write_text(
        "TRT-8502-EntropyCalibration2\ninput:0: 3c010204\n(Unnamed Layer* 3) [Shuffle]_output: 0\n"
    )
    found = camshaft.Calibration.load(tmp_path / "c")
    assert found.scales == {"input:0": np.float32(1 / 127), "(Unnamed Layer* 3) [Shuffle]_output": 0}
    with pytest.raises(camshaft.OptionError, match="of another model"):
        build(residual_network(), precision="int8", calibration=found)
    report = build(residual_network(), precision="int8", calibration=camshaft.Calibration({"b": 0.03})).report
    assert "4 layers have no range" in report.notes[0]


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_a_damaged_cache_is_refused_or_read(tmp_path):
    rng, good, refused = random.Random(0), b"TRT-8601-EntropyCalibration2\nx: 3c010204\na:0: 3d1\n", 0
    for _ in range(500):
        damaged = bytearray(good[: rng.randrange(20, len(good) + 1)])
        damaged[rng.randrange(len(damaged))] = rng.choice([*b"\xff\0:\n f", rng.randrange(256)])
        (tmp_path / "c").write_bytes(damaged)
        try:
            assert all(0 <= scale < np.inf for scale in camshaft.Calibration.load(tmp_path / "c").scales.values())
        except camshaft.OptionError:
            refused += 1
    assert 0 < refused < 500


def test_a_folder_of_images_through_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual_network(batch=4), "m.onnx")
    (tmp_path / "my données").mkdir()
    for number in range(6):
        pixels = np.random.default_rng(number).integers(0, 256, (9, 11, 3), "u1")
        Image.fromarray(pixels).save(f"my données/{number}.png")
    for line in (
        ["calibrate", "m.onnx", "--data", "my données", "--method", "minmax", "--mean", "0.5"],
        ["build", "m.onnx", "--precision", "int8", "--calibration", "m.cache", "--effort", "0", "--device", "cpu"],
    ):
        with pytest.raises(SystemExit, match="0"):
            main(line)
    assert 0.4 < camshaft.Calibration.load("m.cache").scales["image"] * 127 <= 0.5001
    assert camshaft.load("m.engine").report.precision == "int8"


def test_degenerate_data_gets_a_warning():
    with pytest.warns(match="'image'.* only zeros"):
        build(residual_network(), precision="int8", calibration=[np.zeros((2, 3, 8, 8))])
    with warnings.catch_warnings(action="error"):
        camshaft.calibrate(residual_network(), noise(9, 3, 8, 8))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precision": "int8"}, "needs calibration"),
        ({"precision": "int8", "calibration": []}, "is empty"),
        ({"precision": "int8", "calibration": [{"x": noise(1)}]}, "'image'"),
        ({"precision": "int8", "calibration": [noise(1, 4, 8, 8)]}, "sample 1 does not fit"),
        ({"precision": "int8", "calibration": "missing"}, "cannot read"),
        ({"precision": "int8", "calibration": samples(), "calibration_method": "best"}, "entropy"),
        ({"calibration": samples()}, "is for the precisions int8 and fp8"),
        ({"error_budget": 0.1}, "needs the precision int8"),
        ({"layer_precisions": {"stem": "int8"}}, "pinned to int8"),
        ({"layer_precisions": {"stem": "fp4"}}, "must be one of"),
        ({"layer_precisions": {"head*": "fp32"}}, "matches 'head"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(camshaft.CamshaftError, match=words):
        build(residual_network(), **options)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_models_that_onnx_runtime_quantised_run_on_int8_kernels(form, device, tmp_path):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples())

        def get_next(self):
            return next(self.feeds, None)

    proto, path = onnx.shape_inference.infer_shapes(residual_network()), tmp_path / "q.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(proto, path, weight_type=quantization.QuantType.QUInt8)
    else:
        kind = quantization.QuantFormat.from_string(form)
        activations = quantization.QuantType.from_string("QInt8" if form == "QDQ" else "QUInt8")
        quantization.quantize_static(proto, path, Reader(), kind, per_channel=True, activation_type=activations)
    engine = build(path, device)
    gemms = [layer for layer in engine.report.layers if layer.kind.startswith(("Conv", "MatMul"))]
    assert [layer.precision for layer in gemms].count("int8") >= 5
    assert relative_error(engine, residual_network(), samples()[0]) < 0.06
