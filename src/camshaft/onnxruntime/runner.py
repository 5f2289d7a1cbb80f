"""Runs a session's model: in an engine where it can, and otherwise in ONNX Runtime."""

from __future__ import annotations

import dataclasses
import functools
import json
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxruntime

from camshaft.autotune.cache import CacheEntry
from camshaft.builder.destination import destination_of
from camshaft.builder.engine_cache import CachedEngine, compiler_hash, engines_folder, fingerprint
from camshaft.errors import CamshaftError, InputError, ModelError, VerificationError
from camshaft.io.files import map_file
from camshaft.onnxruntime import originals
from camshaft.onnxruntime.description import ModelDescription
from camshaft.onnxruntime.options import unsupported_option
from camshaft.onnxruntime.providers import Providers
from camshaft.onnxruntime.values import on_host
from camshaft.program.storage.encryption import find_key
from camshaft.program.storage.source import ModelSource
from camshaft.runtime.engine import Engine
from camshaft.runtime.in_place import InPlaceCalls

if TYPE_CHECKING:
    from camshaft.onnx_graph.model import Model


class SessionRunner:
    """A cached engine is loaded at once. Otherwise ONNX Runtime opens the model, and the first call builds one."""

    description: ModelDescription

    def __init__(
        self, given: str | bytes, options: Any, providers: Providers, effort: int, extras: Mapping[str, Any]
    ) -> None:
        self.options, self.providers = options, providers
        self.engine: Engine | None = None
        self._given, self._effort, self._extras = given, effort, extras
        self._path = Path(given) if isinstance(given, str) else None
        self._name = self._path.name if self._path else "the model"
        self._session: Any = None  # ONNX Runtime's
        self._unbuilt: Model | None = None
        self._record: CacheEntry | None = None
        self._has_warned, self._lock = False, threading.RLock()
        try:
            refusal = self._open()
        except (CamshaftError, OSError) as error:
            refusal = str(error)
        if self.engine is None or options.optimized_model_filepath:  # which only ONNX Runtime writes
            self.description = self._described(refusal)
        if refusal:
            self._warn(f"{self._name} runs in ONNX Runtime: {refusal}")

    def _described(self, refusal: str | None) -> ModelDescription:
        """A bad model gets ONNX Runtime's error here, which callers catch by its type, with our reason as a note."""
        try:
            return ModelDescription.of(self.onnx_runtime())
        except Exception as error:  # its errors share no base class
            if refusal:
                error.add_note(f"camshaft: {refusal}")
            raise

    def _open(self) -> str | None:
        """Loads the cached engine, or else reads the model. Returns why there can be no engine, if that is known."""
        if reason := unsupported_option(self.options):
            return reason
        if not (device := self.providers.device):
            return f"its first provider is {self.providers.first}"
        self._destination = destination_of(device, max(self.options.intra_op_num_threads, 0) or None)
        content = self._path.read_bytes() if self._path else self._given
        assert isinstance(content, bytes)
        self._source = ModelSource(self._name, memoryview(content), secret=find_key(None) is not None)
        if (folder := engines_folder()) and not self._source.secret:
            key = fingerprint(content), self._destination.target, self._settings
            self._record = CacheEntry(folder, "session", compiler_hash(), onnxruntime.__version__, *key)
        if refusal := self._load_cached():
            return refusal
        if self.engine is None:
            from camshaft.frontends.unreadable import refuse_by_start
            from camshaft.onnx_graph.parsing import reread

            refuse_by_start(Path(self._name), content)
            self._unbuilt = reread(self._source, self._path and self._path.parent)
        if not self._source.external:
            self._given = content  # the file may be gone by the time that ONNX Runtime is needed
        return None

    @property
    def _settings(self) -> tuple[object, ...]:
        """What tells this model's engines apart. The sizes of the first call do not: any engine runs all sizes."""
        return "session", self.providers.precision, self._effort

    def _load_cached(self) -> str | None:
        """Loads the engine that an earlier session built. If that one failed to, returns why."""
        if not (text := self._record and self._record.read(str)):
            return None
        record = json.loads(text)
        if record["refusal"] or (record["external"] and not self._path):
            return record["refusal"]
        external = {name: map_file(Path(str(self._path)).parent / name) for name in record["external"]}
        source = dataclasses.replace(self._source, external=external)
        self.description = ModelDescription.from_json(record["description"])
        self.engine = CachedEngine(source, self._destination, self._settings).read()
        if self.engine:
            self.engine, self._source = self.engine.stateless(), source
        return None

    def _remember(self, refusal: str | None) -> None:
        if self._record:
            description, external = dataclasses.asdict(self.description), list(self._source.external)
            self._record.write(json.dumps({"description": description, "external": external, "refusal": refusal}))

    def onnx_runtime(self) -> Any:
        """ONNX Runtime's own session, which is opened when it is needed."""
        with self._lock:
            if self._session is None:
                providers = self.providers.in_onnx_runtime()
                self._session = originals.InferenceSession(self._given, self.options, providers, **self._extras)
            return self._session

    def engine_for(self, feed: Mapping[str, Any]) -> Engine | None:
        """Returns the engine, which the first valid call builds."""
        if self._unbuilt is not None:
            with self._lock:
                if self._unbuilt is not None:
                    self._build(self._unbuilt, on_host(feed))
        return self.engine

    def _build(self, model: Model, feed: Mapping[str, Any]) -> None:
        from camshaft.onnxruntime.building import build_for_call

        self.onnx_runtime().run(None, feed)  # a bad call gets its error here, and leaves the build to the next
        cached = CachedEngine(self._source, self._destination, self._settings)
        try:
            with cached.caching_host_code():
                engine = build_for_call(model, self._destination, self.providers.precision, self._effort, feed)
        except Exception as error:  # whatever went wrong, the program worked in ONNX Runtime and must go on
            self._unbuilt = None
            if isinstance(error, ModelError | VerificationError):  # the next process need not wait to learn this
                self._remember(str(error))
            self._warn(f"{self._name} runs in ONNX Runtime: {error}")
            return
        cached.write(engine)
        self._remember(None)
        self.engine, self._unbuilt, self._session = engine.stateless(), None, None

    @functools.cached_property
    def in_place(self) -> InPlaceCalls:
        assert self.engine
        return InPlaceCalls(self.engine)

    def run(
        self, names: Sequence[str] | None, feed: Mapping[str, Any], run_options: Any, on_device: bool = False
    ) -> list[Any]:
        """A call that the engine refuses goes to ONNX Runtime, which either takes it or raises its usual error."""
        engine, refusal = self.engine_for(feed), None
        if engine and not (run_options and run_options.terminate):
            try:
                outputs = engine.run(feed, on_device=on_device)
                return [outputs[name] for name in names or self.description.output_names]
            except (InputError, KeyError) as error:
                refusal = error
        results = self.onnx_runtime().run(names, on_host(feed), run_options)
        if refusal:
            self._warn(f"some calls of {self._name} run in ONNX Runtime: {refusal}")
        return results

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"camshaft: {message}", stacklevel=1)
