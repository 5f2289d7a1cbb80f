"""Takes a transformers model as it loads: its KV cache becomes state, under the names that Optimum gives it."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from camshaft.errors import UnsupportedError
from camshaft.frontends.pytorch.calls import TracedCall, ranges_of
from camshaft.frontends.pytorch.exporting import export_error, in_eval_mode
from camshaft.onnx_graph.state import StatePair

Tensors = dict[str, torch.Tensor]
PAST, PRESENT, MASK = "past_key_values", "present", "mask"
BATCH, TOKENS, CACHED, CACHED_SOURCE = 2, 3, 5, 2  # in the traced example; PyTorch would fix a size of 0 or 1
BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")


def with_cache_as_state(call: TracedCall) -> TracedCall:
    """The call to export instead, if the module is from transformers. Only one that generates gets state."""
    transformers, model = sys.modules.get("transformers"), call.model
    if not transformers or not isinstance(model, transformers.PreTrainedModel):
        return call
    call = dataclasses.replace(call, model=(model := _exportable(model)))
    arguments = call.arguments
    if "use_cache" in arguments and not arguments["use_cache"]:
        return call
    if not arguments.get("use_cache", getattr(model.config.get_text_config(), "use_cache", False)):
        return call
    decoder = _Decoder(model, arguments)
    if model.can_generate() and decoder.takes_tokens and "labels" not in arguments:
        return decoder.traced(call)
    if "use_cache" not in inspect.signature(model.forward).parameters:  # an encoder, which returns no cache
        return call
    dynamic = call.dynamic_shapes and call.dynamic_shapes | {"use_cache": None}
    return dataclasses.replace(call, kwargs={**call.kwargs, "use_cache": False}, dynamic_shapes=dynamic)


def _exportable(model: Any) -> Any:
    """The model, or a copy of it that has only types and operators that the exporter takes."""
    if model.dtype == torch.bfloat16:  # FP32 holds its weights exactly, and `precision=` can narrow them again
        model = copy.deepcopy(model).float()
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        model.set_experts_implementation("batched_mm")  # the others have shapes or operators that depend on the routing
    return model


class _Decoder(torch.nn.Module):
    """The model as a function of flat lists: its inputs and then its state, to its logits and then its next state."""

    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        super().__init__()
        self.model, self.has_encoder = model, model.config.is_encoder_decoder
        self.prefix = "decoder_" * self.has_encoder
        self.settings = {name: x for name, x in arguments.items() if not isinstance(x, torch.Tensor)}
        self.example = {name: _widened(x) for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        if self.has_encoder and not self.takes_tokens:
            self.example["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.parameter_names = inspect.signature(model.forward).parameters
        self.cache_argument = PAST if PAST in self.parameter_names else "cache"
        self.names: list[str] = []
        self.caches: list[str] = []  # the parts of names, such as `0.key`

    @property
    def takes_tokens(self) -> bool:
        return any(self.prefix + name in self.example for name in BY_TOKEN[:2])

    def _is_by_token(self, name: str) -> bool:
        return name.startswith(self.prefix) and name.removeprefix(self.prefix) in BY_TOKEN

    def traced(self, call: TracedCall) -> TracedCall:
        tensors, dynamic = Tensors(), list[dict[int, str]]()
        for name, x in self.example.items():
            x, axes = _resized(x, 0, BATCH), {0: "batch"}
            if self._is_by_token(name):
                is_mask = name.endswith("attention_mask")
                x, axes[1] = _resized(x, 1, TOKENS + CACHED * is_mask), "mask_length" if is_mask else "tokens"
            elif name in BY_TOKEN:
                x, axes[1] = _resized(x, 1, max(x.shape[1], 2 * CACHED)), "source_tokens"
            for at, (low, _, high) in enumerate(ranges_of(name, call.shapes) or ()):
                axes |= {} if low == high or at in axes else {at: f"{name}_{at}"}
            tensors[name] = x
            dynamic.append(axes)
        for part, x in self._example_state(call, tensors).items():
            tensors[f"{PAST}.{part}"] = x
            dynamic.append({0: "batch", 1 if part == MASK else 2: "cached_source" if "encoder" in part else "cached"})
        self.names = list(tensors)
        state = [StatePair(f"{PAST}.{part}", f"{PRESENT}.{part}") for part in self.caches]
        outputs = ["logits", *(pair.output for pair in state)]
        return TracedCall(self, call.name, [list(tensors.values())], {}, [dynamic], self.names, outputs, state)

    def _example_state(self, call: TracedCall, tensors: Tensors) -> Tensors:
        """Runs the model once, to learn the shapes of its cache."""
        first = {name: _resized(x, 1, CACHED) if self._is_by_token(name) else x for name, x in tensors.items()}
        try:
            with torch.no_grad(), in_eval_mode(self.model):
                outputs = self.model(**first, **self.settings | {"use_cache": True, "return_dict": True})
        except Exception as error:  # its errors share no base class
            raise export_error(call, error) from error
        state = _parts(next((x for x in outputs.values() if type(x).__name__.endswith("Cache")), None), call.name)
        state = {part: _resized(x, 2, CACHED_SOURCE if "encoder" in part else CACHED) for part, x in state.items()}
        if (mask := first.get(f"{self.prefix}attention_mask")) is not None:
            state[MASK] = mask
        self.caches = list(state)
        return state

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        given = dict(zip(self.names, tensors, strict=True))
        past = {part: given.pop(f"{PAST}.{part}") for part in self.caches}
        present = self._extend_mask(given, past[MASK]) if MASK in past else {}
        cache = _cache_of([x for part, x in past.items() if part != MASK and "encoder" not in part])
        if self.has_encoder:
            cache = sys.modules["transformers"].EncoderDecoderCache(cache, self._encoder_cache(given, past))
        outputs = self.model(
            **given, **self.settings | {self.cache_argument: cache, "use_cache": True, "return_dict": True}
        )
        present |= _parts(cache, "")
        return [outputs.logits, *(present[part] for part in self.caches)]

    def _extend_mask(self, given: Tensors, past: torch.Tensor) -> Tensors:
        """The caller's mask may cover the new tokens or all so far. Padding takes no position, as in `generate`."""
        name, positions = f"{self.prefix}attention_mask", f"{self.prefix}position_ids"
        count = next(given[self.prefix + x] for x in BY_TOKEN[:2] if self.prefix + x in given).shape[1]
        steps = torch.arange(count, device=past.device)
        new = given[name].index_select(1, steps + (given[name].shape[1] - count))
        given[name] = torch.cat([past, new], 1)
        if positions in self.parameter_names and positions not in given:
            given[positions] = (past.sum(1, keepdim=True) + new.cumsum(1) - 1).clamp(min=0).long()
        return {MASK: given[name]}

    def _encoder_cache(self, given: Tensors, past: Tensors) -> Any:
        """Appends the encoder's keys and values that the state lacks: all in the first call, and none after it."""
        first = {name: x[:, :1] if self._is_by_token(name) else x for name, x in given.items()}
        outputs = self.model(**first, **self.settings | {"use_cache": True, "return_dict": True})
        fresh = _parts(next(x for x in outputs.values() if type(x).__name__.endswith("Cache")), "")
        given["encoder_outputs"] = (outputs.encoder_last_hidden_state,)
        cached = [(past[part], x) for part, x in fresh.items() if "encoder" in part]
        return _cache_of([_completed(old, x) for old, x in cached])


def _completed(old: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    joined = torch.cat([old, whole[:, :, old.shape[2] :]], 2)
    torch._check(joined.shape[2] > 0)  # transformers asks, and an older PyTorch cannot tell
    return joined


def _cache_of(tensors: Sequence[torch.Tensor]) -> Any:
    """A cache that keeps every token. Where a layer has a sliding window, the model's mask applies it."""
    cache = sys.modules["transformers"].DynamicCache()
    for number, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
        cache.update(keys, values, number)
        cache.layers[number].keys, cache.layers[number].values = keys, values
    return cache


def _parts(cache: Any, model_name: str) -> Tensors:
    if hasattr(cache, "cross_attention_cache"):
        sides = {".decoder": cache.self_attention_cache, ".encoder": cache.cross_attention_cache}
    else:
        sides = {"": cache}
    layers = [(f"{n}{side}", x) for side, part in sides.items() for n, x in enumerate(getattr(part, "layers", [None]))]
    if not all(isinstance(getattr(layer, "keys", None), torch.Tensor) for _, layer in layers):
        raise UnsupportedError(
            f"the cache of {model_name} holds more than keys and values; pass use_cache=False among the example inputs"
        )
    return {f"{name}.{side}": x for name, layer in layers for side, x in [("key", layer.keys), ("value", layer.values)]}


def _resized(x: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    return x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.bfloat16 else x
