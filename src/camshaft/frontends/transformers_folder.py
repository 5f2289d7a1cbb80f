"""Reads a folder that transformers or timm saved: their own class is loaded, and exported through PyTorch.

Nothing in the folder is run. Weights come from safetensors alone, and the config can name no code.
"""

import dataclasses
import importlib
import importlib.util
import inspect
import json
import re
import warnings
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from camshaft.errors import ModelError, UnsupportedError
from camshaft.frontends import pytorch
from camshaft.frontends.reading import Reading
from camshaft.io.text import read_text
from camshaft.ir.extents import LARGEST_SIZE
from camshaft.onnx_graph.model import Model

MAX_CONFIG_BYTES = 1 << 26
# Settings through which transformers or timm would import code, fetch kernels from the Hub or open other files.
NAMES_CODE = re.compile(
    r"auto_map|custom_pipelines|transformers_weights|checkpoint_path|.*implementation.*|.*kernel.*config|^_.*"
)
LOAD_IT_YOURSELF = "if you trust it, load it yourself and pass the module"
BATCH, TOKENS, TARGET_TOKENS, AUDIO_SAMPLES = 2, 11, 7, 16000  # of the examples; PyTorch would fix a size of 1


def recognises(path: Path) -> bool:
    return (path / "config.json").is_file() and any(path.glob("*.safetensors"))


def read(folder: Path, reading: Reading) -> Model:
    settings = _settings(folder / "config.json")
    if isinstance(settings.get("pretrained_cfg"), dict):  # timm's, which transformers can wrap
        head = ["TimmWrapperForImageClassification"] if settings.get("num_classes") else []
        settings = {"model_type": "timm_wrapper", "architectures": head} | settings
    if not isinstance(settings.get("model_type"), str):
        raise ModelError(f"{folder} has no model_type in its config.json, so it is not from transformers; export ONNX")
    if "quantization_config" in settings or (folder / "adapter_config.json").exists():
        raise UnsupportedError(f"{folder} holds quantised weights or an adapter; save the model merged and in floats")
    if not all(map(importlib.util.find_spec, ("transformers", "torch"))):
        raise ModelError(f"{folder} is a transformers model; install camshaft with its `transformers` extra")
    module, missing = _load(folder, settings)
    if missing and _lacks_only_its_head(module, missing, folder):
        warnings.warn(f"{folder} lacks the head of {type(module).__name__}, so its base model is read", stacklevel=2)
        module, missing = module.base_model, set()

    def check_weights(program: Any) -> None:
        """Missing weights would be random. Some reach no output, as a pooler's or those that only training uses."""
        weights, unused = module.state_dict(keep_vars=True), _unused_weights(program)
        if needed := sorted(name for name in missing if id(weights.get(name)) not in unused):
            lack = f"lacks weights that {type(module).__name__} needs, such as {needed[0]}"
            raise ModelError(f"{folder} {lack}; {LOAD_IT_YOURSELF}")

    try:
        examples, dynamic = _examples(module, folder)
    except (AttributeError, MemoryError, TypeError, ValueError) as error:
        raise ModelError(f"the configs in {folder} give no usable size of input ({error}); correct them") from None
    shapes = {name: _range(array.shape, dynamic[name]) for name, array in examples.items()}
    model = pytorch.read((module, examples), dataclasses.replace(reading, shapes=shapes), check_weights)
    model.source.name = folder.resolve().name
    return model


def _settings(path: Path) -> dict[str, Any]:
    def without_code(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not NAMES_CODE.fullmatch(key)}

    try:
        return dict(json.loads(read_text(path, "a config", MAX_CONFIG_BYTES, ModelError), object_hook=without_code))
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"{path} is no JSON object ({error}); save the model again") from None


def _load(folder: Path, settings: dict[str, Any]) -> tuple[Any, set[str]]:
    """Returns the module, and the names of its weights that the folder lacks."""
    transformers = importlib.import_module("transformers")
    unknown = f"which transformers {transformers.__version__} lacks. Code from a model is never run"
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(f"{folder} is of the type {settings['model_type']!r}, {unknown}; {LOAD_IT_YOURSELF}")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
        kind = transformers.AutoModel
        for name in (settings.get("architectures") or [])[:1]:
            kind = getattr(transformers, name, None)
            if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
                raise UnsupportedError(f"{folder} is a {name!r}, {unknown}; {LOAD_IT_YOURSELF}")
        safely = {"use_safetensors": True, "local_files_only": True, "trust_remote_code": False}
        module, loading = kind.from_pretrained(
            folder, config=config, dtype="float32", attn_implementation="eager", output_loading_info=True, **safely
        )
    except UnsupportedError:
        raise
    except Exception as error:  # its errors share no base class
        reason = " ".join(str(error).split())[:300].rstrip(".")
        remedy = "install or upgrade that package" if isinstance(error, ImportError) else "save or download it again"
        raise ModelError(f"transformers cannot load {folder}: {reason}; {remedy}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    return module, set(loading["missing_keys"])


def _lacks_only_its_head(module: Any, missing: Collection[str], folder: Path) -> bool:
    """Whether the weights were saved from the base model alone, under the config of the model that it was part of."""
    safetensors, prefix = importlib.import_module("safetensors"), f"{module.base_model_prefix}."
    saved = [safetensors.safe_open(file, "np").keys() for file in folder.glob("model*.safetensors")]
    return module.base_model is not module and not any(name.startswith(prefix) for name in chain(missing, *saved))


def _unused_weights(program: Any) -> set[int]:
    """The ids of the parameters and buffers that an ExportedProgram holds but never reads."""
    names = {**program.graph_signature.inputs_to_parameters, **program.graph_signature.inputs_to_buffers}
    read = {names[node.name] for node in program.graph.nodes if node.name in names and node.users}
    ids = {name: id(weight) for name, weight in program.state_dict.items()}
    return set(ids.values()) - {ids.get(name) for name in read}  # a tied weight has several names


def _examples(module: Any, folder: Path) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Returns an example of each input that the model needs, and how many of its first axes are dynamic."""
    config, main, takes = module.config, module.main_input_name, inspect.signature(module.forward).parameters
    is_dual = {"input_ids", "pixel_values"} <= takes.keys() and hasattr(config, "vision_config")
    examples, dynamic = dict[str, np.ndarray](), dict[str, int]()

    def add(name: str, shape: tuple[int, ...], dtype: type, dynamic_axes: int) -> None:
        examples[name], dynamic[name] = np.ones((BATCH, *shape), dtype), dynamic_axes

    if main == "input_ids" or is_dual:
        has_segments = getattr(config, "type_vocab_size", 0) > 1
        for name in ["input_ids", "attention_mask", *["token_type_ids"] * has_segments]:
            if name in takes:
                add(name, (TOKENS,), np.int64, 2)
    if main == "pixel_values" or is_dual:
        add("pixel_values", _image_shape(config, folder), np.float32, 1)
    if main == "input_values":
        add(main, (AUDIO_SAMPLES,), np.float32, 2)
    if main == "input_features" and hasattr(config, "max_source_positions"):  # Whisper's window has a fixed length
        add(main, (config.num_mel_bins, 2 * config.max_source_positions), np.float32, 1)
    if not examples:
        remedy = "load it yourself, and pass (module, example_inputs)"
        raise UnsupportedError(f"the shape of {main!r}, the input of {folder}, cannot be told; {remedy}")
    if "decoder_input_ids" in takes and module.can_generate():
        add("decoder_input_ids", (TARGET_TOKENS,), np.int64, 2)
    return examples, dynamic


def _image_shape(config: Any, folder: Path) -> tuple[int, int, int]:
    """Returns the channels, height and width that the folder's preprocessor gives, or else those of its config."""
    if config.model_type == "timm_wrapper" and (shape := getattr(config, "pretrained_cfg", {}).get("input_size")):
        return tuple(shape)
    config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    path = folder / "preprocessor_config.json"
    steps = _settings(path) if path.is_file() else {}
    size = (steps.get("do_center_crop", True) and steps.get("crop_size")) or steps.get("size")
    size = size or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = [size.get(side) or size.get("shortest_edge", 224) for side in ("height", "width")]
    height, width = np.broadcast_to(size, 2).tolist()
    return getattr(config, "num_channels", 3), height, width


def _range(shape: tuple[int, ...], dynamic_axes: int) -> tuple[tuple[int, ...], ...]:
    low, high = ((end,) * dynamic_axes + shape[dynamic_axes:] for end in (1, LARGEST_SIZE))
    return low, shape, high
