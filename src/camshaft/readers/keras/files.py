"""Opens the containers that Keras models come in: HDF5, JSON beside a weights file, and .keras as a zip or a folder."""

import contextlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from camshaft.errors import ModelError
from camshaft.readers.keras.faults import blaming
from camshaft.readers.keras.hdf5 import Allowance, Hdf5, is_hdf5
from camshaft.readers.keras.origin import Origin

CONFIG, METADATA, WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
LARGEST_CONFIG = 256 << 20
ZIP_FAULTS = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError
JSON_SIGNS = r'\s*[{\[].*"(class_name|layers|keras_version)"'
HEAD = 1 << 16


@dataclass(frozen=True)
class Saved:
    container: Literal["hdf5", "json", "zip", "folder"]
    config: Any
    origin: Origin
    weights: Hdf5 | None

    @property
    def version(self) -> tuple[int, ...]:
        return self.origin.version


def recognises(path: Path) -> bool:
    try:
        if path.is_dir():
            return (path / CONFIG).is_file() and (path / WEIGHTS).is_file()
        with path.open("rb") as file:
            head = file.read(HEAD)
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return {CONFIG, METADATA} <= set(archive.namelist())
    except (OSError, ValueError, NotImplementedError, *ZIP_FAULTS):
        return path.suffix == ".keras"
    text = head.decode(json.detect_encoding(head), "ignore")
    return is_hdf5(head) or bool(re.match(JSON_SIGNS, text, re.DOTALL))


@contextlib.contextmanager
def open_saved(path: Path, weights: Path | None = None) -> Iterator[Saved]:
    """Weights that are named take the place of those in the model's file."""
    with contextlib.ExitStack() as files:
        container, parts, stored = _opened(path, files)
        if CONFIG not in parts:
            raise ModelError(
                f"{path} holds weights but no model; name the model's JSON (from `model.to_json()`), "
                f"and pass this file as weights= or --weights"
            )
        if weights is not None and (stored := _opened(weights, files)[2]) is None:
            raise ModelError(f"{weights} holds no Keras weights; name the .h5 file that `model.save_weights` wrote")
        with blaming(f"the config in {path}"):
            text = parts[CONFIG].decode(json.detect_encoding(parts[CONFIG]))
            config, facts = json.loads(text), json.loads(parts.get(METADATA, b"{}"))
            facts = {**(config if isinstance(config, dict) else {}), **facts}
            backend = stored.backend(guess='"th"' in text) if stored else ""
            origin = Origin.of(facts.get("keras_version"), backend, text)
            if origin.major > 3:
                raise ModelError(f"{path} is from Keras {origin.major}, which this camshaft cannot read; upgrade it")
        yield Saved(container, config, origin, stored)


def _opened(path: Path, files: contextlib.ExitStack) -> tuple[Any, dict[str, bytes], Hdf5 | None]:
    try:
        if path.is_dir():
            parts = {name: _small_file(path / name) for name in (CONFIG, METADATA) if (path / name).is_file()}
            return "folder", parts, _opened(path / WEIGHTS, files)[2] if (path / WEIGHTS).is_file() else None
        if path.exists() and not path.is_file():
            raise ModelError(f"{path} is a device or a pipe; save it as a file first")
        with path.open("rb") as file:
            head = file.read(HEAD)
        allowance = Allowance(path, path.stat().st_size)
        if not head.startswith(b"PK") and not is_hdf5(head):
            return "json", {CONFIG: _small_file(path)}, None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    with blaming(str(path), *ZIP_FAULTS):
        if is_hdf5(head):
            stored = files.enter_context(Hdf5(path, allowance))
            config, version = stored.text("model_config"), stored.text("keras_version")
            metadata = json.dumps({"keras_version": version}).encode()
            return "hdf5", {CONFIG: config.encode(), METADATA: metadata} if config else {}, stored
        with zipfile.ZipFile(path) as archive:
            if WEIGHTS not in archive.namelist():
                raise ModelError(f"{path} has no {WEIGHTS}; save the model again with `model.save`")
            parts = {name: _member(archive, name, allowance) for name in (CONFIG, METADATA, WEIGHTS)}
        return "zip", parts, files.enter_context(Hdf5(io.BytesIO(parts.pop(WEIGHTS)), Allowance(path, allowance.size)))


def _small_file(path: Path) -> bytes:
    _check_config_size(path, path.stat().st_size)
    return path.read_bytes()


def _member(archive: zipfile.ZipFile, name: str, allowance: Allowance) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the others inflate without a bound
        raise ModelError(f"{allowance.path} is packed in a way that Keras never uses; unzip it, and name the folder")
    allowance.take(entry.file_size)
    if name != WEIGHTS:
        _check_config_size(allowance.path, entry.file_size)
    with archive.open(entry) as member:
        return member.read(entry.file_size + 1)


def _check_config_size(path: Path, size: int) -> None:
    if size > LARGEST_CONFIG:
        raise ModelError(f"the config in {path} is larger than {LARGEST_CONFIG >> 20} MiB, which is camshaft's limit")
