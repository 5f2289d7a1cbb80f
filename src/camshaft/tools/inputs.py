"""The files of a call, as a command line names them."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from camshaft.errors import OptionError
from camshaft.runtime.data import ImageRecipe, read_archive, read_files
from camshaft.runtime.files import atomic_output
from camshaft.runtime.program import TensorInfo

__all__ = ["ImageRecipe", "read_archive", "read_inputs", "split_input", "write_archive"]


def read_inputs(given: Sequence[str], infos: Sequence[TensorInfo], recipe: ImageRecipe) -> dict[str, np.ndarray]:
    """Each is `NAME=FILE`, or just a file: an `.npz` of inputs, or the value of the only input.

    Several images for one input make a batch.
    """
    names = [info.name for info in infos]
    return read_files([split_input(text, names) for text in given], infos, recipe)


def write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez`, which would take an output named `file` for its own argument."""
    with atomic_output(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def split_input(text: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Names and paths may both hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, Path(text[len(name) + 1 :])
    if "=" in text and not Path(text).exists():
        raise OptionError(
            f"the model has no input {text.partition('=')[0]!r}; its inputs are {', '.join(map(repr, names))}"
        )
    return None, Path(text)
