"""The engine file's envelope: a JSON header and aligned blobs under one checksum.

docs/engine-format.md has the layout.
"""

import contextlib
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from camshaft.errors import EngineFileError
from camshaft.runtime.files import atomic_output, mapped

MAGIC = b"CAMSHAFT"
VERSION = 1
ALIGNMENT = 256
_PREAMBLE = struct.Struct("<8sIxxxxQQ16s")  # magic, version, header length, file length, checksum
_CHECKED = _PREAMBLE.size - 16


def _aligned(position: int) -> int:
    return -(-position // ALIGNMENT) * ALIGNMENT


def write(path: Path, header: dict[str, Any], blobs: Sequence[memoryview]) -> None:
    spans, end = [], 0
    for blob in blobs:
        spans.append((_aligned(end), blob.nbytes))
        end = sum(spans[-1])
    text = json.dumps({"blobs": spans, **header}).encode()
    start = _aligned(_PREAMBLE.size + len(text))
    pieces: list[bytes | memoryview] = [text, bytes(start - _PREAMBLE.size - len(text))]
    for blob in blobs:
        pieces += [blob, bytes(-blob.nbytes % ALIGNMENT)]
    fields = (MAGIC, VERSION, len(text), start + _aligned(end))
    checksum = xxhash.xxh3_128(_PREAMBLE.pack(*fields, b"")[:_CHECKED])
    for piece in pieces:
        checksum.update(piece)
    with atomic_output(path) as file:
        file.writelines([_PREAMBLE.pack(*fields, checksum.digest()), *pieces])


def read(path: Path) -> tuple[dict[str, Any], list[memoryview]]:
    """Checks every byte, then maps the file."""
    try:
        header_length = _check(path)
        content = mapped(path)
    except OSError as error:
        raise EngineFileError(f"cannot read {path}: {error.strerror}") from None
    header = json.loads(bytes(content[_PREAMBLE.size : _PREAMBLE.size + header_length]))
    data = content[_aligned(_PREAMBLE.size + header_length) :]
    return header, [data[offset : offset + length] for offset, length in header.pop("blobs")]


def is_container(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC
    return False


def _check(path: Path) -> int:
    # Read, not mapped, so that the source model does not stay in this process's memory.
    with path.open("rb") as file:
        preamble = file.read(_PREAMBLE.size)
        if not preamble:
            raise EngineFileError(f"{path} is empty; copy or build it again")
        if not MAGIC.startswith(preamble[: len(MAGIC)]):
            raise EngineFileError(
                f"{path} is not a camshaft engine; if it is an ONNX model, build an engine from it first"
            )
        if len(preamble) < _PREAMBLE.size:
            raise EngineFileError(f"{path} is truncated; copy or build it again")
        _, version, header_length, length, expected = _PREAMBLE.unpack(preamble)
        if version > VERSION:
            raise EngineFileError(
                f"{path} has format {version}: it is damaged or from a newer camshaft; upgrade, or build it again"
            )
        if path.stat().st_size < length:
            raise EngineFileError(
                f"{path} is truncated to {path.stat().st_size} of {length} bytes; copy or build it again"
            )
        checksum, chunk = xxhash.xxh3_128(preamble[:_CHECKED]), memoryview(bytearray(1 << 18))
        while count := file.readinto(chunk):
            checksum.update(chunk[:count])
    if checksum.digest() != expected:
        raise EngineFileError(f"{path} is damaged: its checksum does not match; copy or build it again")
    return int(header_length)
