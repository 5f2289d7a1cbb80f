"""What an engine file holds: the model and its options, which last, and compiled code, a cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from camshaft.errors import EngineFileError
from camshaft.runtime import container
from camshaft.runtime.codec import Encoder, decode
from camshaft.runtime.program import CONVENTION, Program
from camshaft.runtime.report import Report
from camshaft.runtime.source import ModelSource


@dataclass
class Stored:
    source: ModelSource | None
    options: dict[str, Any]  # the arguments of `build` that shape the engine
    target: str  # what the code was compiled for, such as `avx512` or `sm_90`
    compiled: tuple[Program, Report] | None  # None if this version cannot run it

    @property
    def device_kind(self) -> str:
        return "cuda" if self.target.startswith("sm_") else "cpu"


def write(path: Path, stored: Stored) -> None:
    encoder, source = Encoder(), stored.source
    header = {
        "options": stored.options,
        "convention": CONVENTION,
        "target": stored.target,
        "compiled": encoder.encode(stored.compiled),
        "source": source and {
            "name": source.name,
            "onnx": encoder.blob(source.onnx),
            "external": {name: encoder.blob(data) for name, data in source.external.items()},
        },
    }  # fmt: skip
    container.write(path, header, encoder.blobs)


def read(path: Path) -> Stored:
    try:
        header, blobs = container.read(path)
        compiled = decode(header["compiled"], blobs) if header["convention"] == CONVENTION else None
        return Stored(_source(header["source"], blobs), header["options"], header["target"], compiled)
    except (LookupError, TypeError, ValueError) as error:
        raise EngineFileError(f"{path} has a damaged header ({error}); build it again") from error


def _source(entry: Any, blobs: Sequence[memoryview]) -> ModelSource | None:
    if entry is None:
        return None
    return ModelSource(entry["name"], blobs[entry["onnx"]], {name: blobs[n] for name, n in entry["external"].items()})
