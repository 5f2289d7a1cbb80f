"""`camshaft.onnxruntime` answers as ONNX Runtime does, from an engine."""

import json
import queue
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support.models import build, model, noise, parse

import camshaft.onnxruntime as ours
from camshaft.onnx_graph import state
from camshaft.onnxruntime import building, originals
from camshaft.onnxruntime.providers import CPU, CUDA, TENSORRT

W = noise(8, 64)
TEXT = "(float[N, 8] x) => (float[N, 64] y, int64[N] top) { y = MatMul(x, w) top = ArgMax<axis=1, keepdims=0>(y) }"
NETWORK = parse(TEXT, w=W)
onnx.helper.set_model_props(NETWORK, {"stride": "32"})
CONTENT = NETWORK.SerializeToString()


@pytest.fixture(autouse=True)
def strict_and_quick(monkeypatch):
    monkeypatch.setattr(ours.InferenceSession, "effort", 0)
    with warnings.catch_warnings(action="error"):
        yield
    ours.uninstall()


def check(session, batch=3, factors=W):
    y, top = session.run(None, {"x": (x := noise(batch, 8))})
    np.testing.assert_allclose(y, x @ factors, atol=1e-5)
    np.testing.assert_array_equal(top, (x @ factors).argmax(1))


def described(session):
    tensors = [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    meta = session.get_modelmeta()
    return tensors, meta.custom_metadata_map, meta.graph_name, meta.version, session.get_providers()


def test_it_is_tuned_for_the_first_call_and_runs_any_size(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(CONTENT)
    (options := ours.SessionOptions()).intra_op_num_threads = 1
    session = ours.InferenceSession(path, options, providers=[CPU])
    path.unlink()
    assert described(session) == described(onnxruntime.InferenceSession(CONTENT, providers=[CPU]))
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, [session] * 3, [5] * 3))
    engine = session.camshaft_engine
    assert (engine.program.opt_sizes, engine.device.units, engine.report.verification.outcome) == ((5,), 1, "passed")
    check(session, 17)
    top, y = session.run(["top", "y"], {"x": ours.OrtValue.ortvalue_from_numpy(noise(2, 8))})
    assert (top.shape, y.shape, session.run(["y"], {"x": [[0.0] * 8]})[0].any()) == ((2,), (2, 64), False)
    (value,) = session.run_with_ort_values(["y"], {"x": ours.OrtValue.ortvalue_from_numpy(noise(2, 8))})
    np.testing.assert_array_equal(value.numpy(), y)
    session.run_async(["y"], {"x": noise(2, 8)}, lambda results, box, _: box.put(results), box := queue.Queue())
    np.testing.assert_array_equal(box.get(timeout=60)[0], y)
    assert len(session.get_input_memory_infos()) == 1  # from ONNX Runtime


def failure(action, *arguments):
    with pytest.raises(Exception) as caught:
        action(*arguments)
    return caught.type, str(caught.value)


def test_bad_models_and_calls_get_onnx_runtime_s_errors(tmp_path):
    for given in tmp_path / "missing.onnx", b"no model":
        assert failure(ours.InferenceSession, given) == failure(onnxruntime.InferenceSession, given)
    session, theirs = ours.InferenceSession(CONTENT), onnxruntime.InferenceSession(CONTENT)
    calls = [(None, {}), (None, {"x": noise(2, 7)}), (None, {"x": np.zeros((2, 8))}), (["z"], {"x": noise(2, 8)})]
    for _ in "before the build", "after it":
        assert [failure(session.run, *call) for call in calls] == [failure(theirs.run, *call) for call in calls]
        check(session)
    assert session.camshaft_engine


def test_an_engine_in_place_of_a_model_is_named_as_such(tmp_path):
    build(NETWORK).save(tmp_path / "network.engine")
    with pytest.raises(Exception, match=r"camshaft: network\.engine is an engine, not a model"):
        ours.InferenceSession(tmp_path / "network.engine")


def test_a_model_that_cannot_be_built_warns_once_and_is_not_tried_again(engine_cache, monkeypatch):
    content = parse("(string[N] x) => (string[N] y) { y = Identity(x) }").SerializeToString()
    for _ in range(2):
        with pytest.warns(UserWarning, match="the model runs in ONNX Runtime: the input 'x'") as caught:
            session = ours.InferenceSession(content)
            assert [session.run(None, {"x": [word]})[0][0] for word in "ab"] == ["a", "b"]
        assert (len(caught), session.camshaft_engine) == (1, None)
        monkeypatch.delattr(building, "build_engine", raising=False)


def test_options_that_change_the_weights_are_obeyed():
    (options := ours.SessionOptions()).add_initializer("w", value := ours.OrtValue.ortvalue_from_numpy(-W))
    with pytest.warns(UserWarning, match="add_initializer"):
        check(ours.InferenceSession(CONTENT, options), factors=value.numpy())


def test_shapes_that_are_missing_or_wrong_in_the_model():
    proto = model("y = Concat<axis=0>(a, b, c)", {"a": ["N", 2], "b": ["N", 2], "c": None})
    session = ours.InferenceSession(proto.SerializeToString())
    for sizes in (1, 2, 3), (4, 4, 0):
        feed = {name: noise(size, 2) for name, size in zip("abc", sizes, strict=True)}
        np.testing.assert_array_equal(session.run(None, feed)[0], np.concatenate(list(feed.values())))
    with pytest.warns(UserWarning, match="some calls of the model run in ONNX Runtime"):
        session = ours.InferenceSession(proto.SerializeToString())
        session.run(None, feed)  # from which `a` and `b` are taken to be of one size
        assert session.run(None, feed | {"a": noise(1, 2)})[0].shape == (5, 2)


def test_a_cached_engine_opens_without_onnx_runtime_until_its_weights_change(engine_cache, tmp_path, monkeypatch):
    def save(factors):
        (tmp_path / "weights").unlink(missing_ok=True)
        onnx.save(parse(TEXT, w=factors), tmp_path / "m.onnx", save_as_external_data=True, location="weights")

    save(W)
    check(first := ours.InferenceSession(tmp_path / "m.onnx"))
    with monkeypatch.context() as patch:
        patch.delattr(originals, "InferenceSession")
        again = ours.InferenceSession(tmp_path / "m.onnx")
        assert again.camshaft_engine.report.from_cache and described(again) == described(first)
        check(again, 7)
    save(-W)
    check(ours.InferenceSession(tmp_path / "m.onnx"), factors=-W)


def test_state_that_a_model_records_stays_among_its_inputs_and_outputs():
    proto = model("y = Add(x, total)", {"x": [2], "total": [2]})
    pairs = [{"input": "total", "output": "y", "initial": ""}]
    onnx.helper.set_model_props(proto, {state.METADATA_KEY: json.dumps({"version": state.VERSION, "state": pairs})})
    session, feed = ours.InferenceSession(proto.SerializeToString()), {"x": noise(2), "total": np.ones(2, "f4")}
    for _ in range(2):
        np.testing.assert_array_equal(session.run(None, feed)[0], noise(2) + 1)
    assert session.camshaft_engine.program.states


def test_a_key_in_the_environment_keeps_sessions_off_the_cache(engine_cache, monkeypatch):
    monkeypatch.setenv("CAMSHAFT_KEY", "a key for this test")
    check(ours.InferenceSession(CONTENT))
    assert not engine_cache.parent.exists()


def test_io_binding(device):
    providers = [CPU] if device == "cpu" else [(CUDA, {"device_id": 0})]
    session = ours.InferenceSession(CONTENT, providers=providers)
    x = ours.OrtValue.ortvalue_from_numpy(noise(4, 8), device)
    y = ours.OrtValue.ortvalue_from_shape_and_type([4, 64], np.float32, device)
    top = ours.OrtValue.ortvalue_from_shape_and_type([4], onnx.TensorProto.INT64, device)
    binding = session.io_binding()
    binding.bind_input("x", device, 0, np.float32, [4, 8], x.data_ptr())
    binding.bind_output("y", device, 0, np.float32, [4, 64], y.data_ptr())
    binding.bind_ortvalue_output("top", top)
    for seed in range(3):
        x.update_inplace(given := noise(4, 8, seed=seed))
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(y.numpy(), given @ W, atol=1e-5)
        np.testing.assert_array_equal(top.numpy(), (given @ W).argmax(1))
        if not seed:
            assert session.camshaft_engine.device.kind == device
            session.camshaft_engine.run, run = None, session.camshaft_engine.run  # which would copy
    session.camshaft_engine.run = run

    binding.bind_cpu_input("x", noise(2, 8))
    with pytest.raises(RuntimeError, match="does not fit"):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    binding.bind_output("y", device)
    session.run_with_iobinding(binding)
    assert [(each.device_name(), each.shape()) for each in binding.get_outputs()] == [(device, [2, 64])]
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], noise(2, 8) @ W, atol=1e-5)


def test_a_tensorrt_provider_is_an_engine_in_its_precision(any_gpu):
    assert (ours.get_available_providers()[:2], ours.get_device()) == ([TENSORRT, CUDA], "GPU")
    session = ours.InferenceSession(
        CONTENT, providers=[TENSORRT, CUDA], provider_options=[{"trt_fp16_enable": True}, {}]
    )
    np.testing.assert_allclose(session.run(["y"], {"x": noise(3, 8)})[0], noise(3, 8) @ W, atol=2e-2)
    assert (session.camshaft_engine.report.precision, session.get_providers()) == ("fp16", [TENSORRT, CUDA, CPU])
    session.set_providers([CPU])
    check(session)
    assert session.camshaft_engine.device.kind == "cpu"


def test_without_a_gpu_the_cuda_provider_gives_way_to_the_cpu(monkeypatch):
    monkeypatch.setattr("camshaft.onnxruntime.providers.has_gpu", lambda: False)
    with pytest.warns(UserWarning, match="not in available provider names"):
        assert ours.InferenceSession(CONTENT, providers=[CUDA, CPU]).get_providers() == [CPU]


def test_install_reaches_libraries_that_were_imported_before_it(monkeypatch):
    poser = type("Poser", (), {"__class__": types.ModuleType, "__slots__": ()})  # as cffi's libraries are
    monkeypatch.setitem(sys.modules, "poser", poser())
    monkeypatch.setitem(sys.modules, "library", library := types.ModuleType("library"))
    exec("from onnxruntime import InferenceSession as Session\nclass Own(Session): pass", vars(library))
    ours.install()
    for kind in onnxruntime.InferenceSession, library.Session, library.Own:
        check(session := kind(CONTENT))
        assert session.camshaft_engine and isinstance(session, originals.InferenceSession)
    ours.uninstall()
    assert onnxruntime.InferenceSession is library.Session is originals.InferenceSession


def test_the_reference_and_the_fallback_stay_onnx_runtime_s(monkeypatch):
    ours.install()
    monkeypatch.delattr(ours.InferenceSession, "run")
    monkeypatch.setattr(ours.InferenceSession, "__init__", None)
    report = build(model("y = Det(x)", {"x": [3, 3]}), fallback=True, verify=True).report
    assert (report.fallback_ops, report.verification.outcome) == (["Det"], "passed")
