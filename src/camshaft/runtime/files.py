"""Reading files without copying them, and writing them without ever leaving half of one."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from camshaft.errors import CamshaftError


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0
        return memoryview(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def check_writable(path: Path, keeping: Path) -> None:
    """Fails before the work, not after it."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise CamshaftError(
            f"cannot write {path}: it is a folder, or its folder is missing or read-only; choose another place"
        )
    if path.exists() and keeping.exists() and path.samefile(keeping):
        raise CamshaftError(f"writing {path} would replace the file that is being read; choose another name")


@contextlib.contextmanager
def atomic_output(path: Path) -> Iterator[BinaryIO]:
    """The path keeps its old content unless the block finishes."""
    temporary = path.parent / f".{path.name[:100]}.{os.urandom(4).hex()}.part"
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    except OSError as error:
        raise CamshaftError(
            f"cannot write {path}: {error.strerror}; choose another place or free some space"
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
