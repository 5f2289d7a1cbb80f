"""Compiled kernels and timings on disk. An entry that is missing or damaged is simply made again."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

import xxhash

from camshaft.errors import CamshaftError
from camshaft.runtime import container
from camshaft.runtime.codec import Encoder, decode
from camshaft.runtime.program import CONVENTION


def cache_folder() -> Path:
    usual = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("CAMSHAFT_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or usual) / "camshaft")


@functools.cache
def code_version(kind: str) -> str:
    """Changes whenever the code that writes this kind of kernel does."""
    kernels = Path(__file__).parents[1] / "kernels"
    files = sorted([*kernels.glob("*.py"), *(kernels / kind).glob("*.py")])
    return xxhash.xxh3_64_hexdigest(b"".join(file.read_bytes() for file in files))


class Entry:
    def __init__(self, folder: Path, *key: object) -> None:
        self._path = folder / xxhash.xxh3_128_hexdigest(repr((CONVENTION, key)).encode())

    def read(self) -> Any:
        try:
            header, blobs = container.read(self._path)
            return decode(header["value"], blobs)
        except (CamshaftError, LookupError, TypeError, ValueError):
            return None

    def write(self, value: Any) -> None:
        encoder = Encoder()
        with contextlib.suppress(CamshaftError, OSError):  # a cache that cannot be written only costs time
            self._path.parent.mkdir(parents=True, exist_ok=True)
            container.write(self._path, {"value": encoder.encode(value)}, encoder.blobs)
