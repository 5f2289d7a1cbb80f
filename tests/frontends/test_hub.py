"""`hf://` addresses, against a stand-in for the Hub's client, and folders that transformers saved."""

import importlib.machinery
import importlib.util
import json
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import model, noise

import camshaft
from camshaft.frontends import hub, read_model


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that serves as owner/name. Downloads are copied to `cache` beside it."""
    (remote := tmp_path / "remote").mkdir()

    def list_repo_files(name, revision):
        if name != "owner/name" or not remote.exists():
            raise ConnectionError("404 Not Found")
        return [file.relative_to(remote).as_posix() for file in remote.rglob("*") if file.is_file()]

    def hf_hub_download(name, file, revision):
        (local := tmp_path / "cache" / (revision or "main") / file).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / file, local) if remote.exists() else local

    def snapshot_download(name, revision, local_files_only):
        return (tmp_path / "cache" / (revision or "main")).resolve(strict=True)

    client = types.SimpleNamespace(**locals(), __spec__=importlib.machinery.ModuleSpec("huggingface_hub", None))
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return remote


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")


def downloaded(repository, revision="main"):
    cache = repository.with_name("cache") / revision
    return sorted(file.relative_to(cache).as_posix() for file in cache.rglob("*") if file.is_file())


def test_an_export_comes_with_its_weights_and_is_found_again_offline(repository):
    fill(repository, "onnx/model_fp16.onnx", "config.json", "model.safetensors")
    proto = model("y = Mul(x, w)", {"x": [512]}, w=noise(512))
    onnx.save(proto, repository / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    for address in "hf://owner/name", Path("hf://owner/name/onnx/model.onnx"):  # the command line makes a Path
        (got,) = read_model(address).session().run(None, {"x": np.ones(512, "f4")})
        np.testing.assert_array_equal(got, noise(512))
        assert downloaded(repository) == ["onnx/model.onnx", "onnx/model.onnx_data"]
        shutil.rmtree(repository, ignore_errors=True)


def test_neither_code_nor_pickles_are_downloaded(repository):
    fill(repository, "text/config.json", "text/model.safetensors", "text/modeling.py", "text/pytorch_model.bin")
    assert hub.fetch("hf://owner/name@v2/text/").name == "text"
    assert downloaded(repository, "v2") == ["text/config.json", "text/model.safetensors"]


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("hf://name", "is not like hf://OWNER/NAME"),
        ("hf://owner/name/../a.onnx", "is not like"),
        ("hf://owner/other", "cannot fetch hf://owner/other: 404 Not Found; check the name"),
        ("hf://owner/name", "holds several models; name one, such as hf://owner/name/a.onnx"),
        ("hf://owner/name/c.onnx", "does not exist; name one"),
        ("hf://owner/name/old", "holds no model that can be read"),
    ],
)
def test_a_bad_address(repository, address, words):
    fill(repository, "a.onnx", "b.onnx", "old/config.json", "old/pytorch_model.bin")
    with pytest.raises(camshaft.CamshaftError, match=words):
        read_model(address)


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    fill(tmp_path, "model.safetensors")
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    for given, extra in ("hf://owner/name", "hub"), (tmp_path, "transformers"):
        with pytest.raises(camshaft.ModelError, match=f"its `{extra}` extra"):
            read_model(given)


@pytest.fixture
def transformers():
    pytest.importorskip("torch", reason="PyTorch is not installed")  # transformers imports without it
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    return pytest.importorskip("transformers", reason="transformers is not installed")


@pytest.fixture
def bert(transformers, tmp_path):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    module = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    module.save_pretrained(tmp_path)
    return module


def change_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def test_a_transformers_folder_runs_at_any_size_and_none_of_its_code_does(bert, tmp_path):
    import torch

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    change_config(tmp_path, auto_map={"AutoConfig": "own.Config"}, _attn_implementation_internal="no such attention")
    engine = camshaft.build(tmp_path, device="cpu", effort=0, fallback=False)
    for shape in (1, 5), (3, 20):
        ids = np.random.default_rng(0).integers(0, 50, shape)
        feed = {"input_ids": ids, "attention_mask": (ids > 5).astype("i8"), "token_type_ids": ids % 2}
        wanted = bert(**{name: torch.tensor(array) for name, array in feed.items()}).logits.detach()
        np.testing.assert_allclose(engine.run(feed)["logits"], wanted, atol=1e-6)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}, "Code from a model is never run"),
        ({"architectures": ["pipeline"]}, "Code from a model is never run"),
        ({"num_hidden_layers": 2}, "lacks weights that BertForSequenceClassification needs"),
        ({"hidden_size": 32}, "transformers cannot load"),
    ],
)
def test_a_folder_that_transformers_cannot_load_by_itself(bert, tmp_path, settings, words):
    change_config(tmp_path, **settings)
    with pytest.raises(camshaft.ModelError, match=words):
        read_model(tmp_path)


def drop_weights(folder, part):
    from safetensors.numpy import load_file, save_file

    weights = load_file(file := folder / "model.safetensors")
    assert any(part in name for name in weights)
    save_file({name: x for name, x in weights.items() if part not in name}, file, {"format": "pt"})


def test_a_base_model_under_the_config_of_one_with_a_head(bert, tmp_path):
    import torch

    bert.bert.save_pretrained(tmp_path)
    change_config(tmp_path, architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match="lacks the head of BertForMaskedLM, so its base model is read"):
        engine = camshaft.build(tmp_path, device="cpu", effort=0, verify=False)
    ids = np.arange(5)[None]
    got = engine.run({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids})
    wanted = bert.bert(torch.tensor(ids)).last_hidden_state.detach()
    np.testing.assert_allclose(got["last_hidden_state"], wanted, atol=1e-5)


@pytest.mark.parametrize("part", ["classifier", "pooler"])
def test_missing_weights_that_reach_an_output(bert, tmp_path, part):
    drop_weights(tmp_path, part)
    with pytest.raises(camshaft.ModelError, match=f"lacks weights that .* needs, such as .*{part}"):
        read_model(tmp_path)


def test_missing_weights_that_reach_no_output(transformers, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    encoder = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    decoder = transformers.TrOCRConfig(vocab_size=50, decoder_ffn_dim=24, **sizes)
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    transformers.VisionEncoderDecoderModel(config).save_pretrained(tmp_path)
    drop_weights(tmp_path, "pooler")
    assert camshaft.build(tmp_path, device="cpu", effort=0).report.verification.outcome == "passed"


@pytest.mark.parametrize("size", ["large", -1, [1, 2, 3], 1 << 40])
def test_a_preprocessor_with_no_usable_size(transformers, tmp_path, size):
    transformers.ResNetModel(transformers.ResNetConfig(hidden_sizes=[4], depths=[1])).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"size": size}))
    with pytest.raises(camshaft.ModelError, match="no usable size of input"):
        read_model(tmp_path)


def test_a_timm_folder_is_read_at_its_size_and_opens_no_other_file(tmp_path):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    import torch

    module = timm.create_model("test_resnet", num_classes=5).eval()
    timm.models._hub.save_for_hf(module, tmp_path, safe_serialization=True)
    change_config(tmp_path, model_args={"checkpoint_path": str(tmp_path / "absent.pt")})
    x = noise(3, *module.pretrained_cfg["input_size"])
    got = camshaft.build(tmp_path, device="cpu", effort=0, verify=False).run({"pixel_values": x})
    np.testing.assert_allclose(got["logits"], module(torch.tensor(x)).detach(), atol=1e-5)
