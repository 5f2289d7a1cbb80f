"""Reads the files of Keras 1, 2 and 3, with neither Keras nor TensorFlow, and without running anything in them."""

from pathlib import Path

from camshaft.readers.keras.files import Saved, open_saved, recognises
from camshaft.readers.model import Model
from camshaft.readers.reading import Reading

__all__ = ["Saved", "open_saved", "read", "recognises"]


def read(path: Path, reading: Reading) -> Model:
    from camshaft.readers.keras.translation import translated

    with open_saved(path, reading.weights) as saved:
        return translated(saved, reading, path)
