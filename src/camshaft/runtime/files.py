"""Reading files without copying them, and writing them without ever leaving half of one."""

import contextlib
import mmap
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from camshaft.errors import CamshaftError


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[BinaryIO]:
    """The path keeps its old content unless the block finishes."""
    temporary = path.parent / f".{path.name[:100]}.{secrets.token_hex(4)}.part"
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    except OSError as error:
        raise CamshaftError(f"cannot write {path}: {error.strerror}; choose another place or free some space") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
