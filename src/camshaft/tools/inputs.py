"""The inputs and outputs of a call as `.npy`, `.npz` and image files."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from camshaft.errors import InputError, OptionError
from camshaft.runtime.files import atomic_output
from camshaft.runtime.program import TensorInfo

CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageRecipe:
    """Floats get `(pixel * scale - mean) / std`. Integers get the pixels as they are."""

    resize: str = "stretch"  # or "crop": keep the proportions and cut out the middle
    scale: float = 1 / 255
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    layout: str = "auto"  # or "nchw", "nhwc"
    bgr: bool = False


def read_inputs(given: Sequence[str], infos: Sequence[TensorInfo], recipe: ImageRecipe) -> dict[str, np.ndarray]:
    """Each is `NAME=FILE`, or just a file: an `.npz` of inputs, or the value of the only input.

    Several images for one input make a batch.
    """
    by_name, found = {info.name: info for info in infos}, dict[str, list[np.ndarray]]()
    for text in given:
        name, path = _split(text, list(by_name))
        content = _read_arrays(path)
        if isinstance(content, dict) and name is None and (len(infos) > 1 or len(content) != 1):
            found |= {key: [array] for key, array in content.items()}
            continue
        if name is None and len(infos) != 1:
            raise OptionError(
                f"say which input {path} is for, as NAME=FILE; the inputs are {', '.join(map(repr, by_name))}"
            )
        info = by_name[name or infos[0].name]
        if isinstance(content, dict):
            if info.name not in content and len(content) != 1:
                raise InputError(f"{path} has no array {info.name!r}; it holds {', '.join(map(repr, content))}")
            content = content.get(info.name, next(iter(content.values())))
        found.setdefault(info.name, []).append(read_image(path, info, recipe) if content is None else content)
    try:
        return {name: arrays[0] if len(arrays) == 1 else np.concatenate(arrays) for name, arrays in found.items()}
    except ValueError:
        raise InputError("the files for one input differ in size, so they make no batch; run them one by one") from None


def read_archive(path: Path) -> dict[str, np.ndarray]:
    content = _read_arrays(path)
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an .npz file; save the inputs by name with numpy.savez")
    return content


def write_archive(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """As `numpy.savez`, which would take an output named `file` for its own argument."""
    with atomic_output(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _split(text: str, names: Sequence[str]) -> tuple[str | None, Path]:
    """Names and paths may both hold an equals sign."""
    for name in sorted(names, key=len, reverse=True):
        if text.startswith(f"{name}="):
            return name, Path(text[len(name) + 1 :])
    if "=" in text and not Path(text).exists():
        raise OptionError(
            f"the model has no input {text.partition('=')[0]!r}; its inputs are {', '.join(map(repr, names))}"
        )
    return None, Path(text)


def _read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray] | None:
    """None for a file that is not NumPy's."""
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                return None
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged or holds no plain arrays ({error}); save it again") from None


def read_image(path: Path, info: TensorInfo, recipe: ImageRecipe) -> np.ndarray:
    """A batch of one. Sides that the engine leaves open keep the image's size."""
    from PIL import Image, ImageOps

    sides = info.shape[-3:]
    is_planar = recipe.layout == "nchw" or (recipe.layout == "auto" and len(sides) == 3 and sides[0] in CHANNELS)
    if len(info.shape) not in (3, 4) or sides[0 if is_planar else 2] not in CHANNELS:
        raise InputError(
            f"the input {info.name!r} has the shape {list(info.shape)}, which takes no image; give it a .npy file"
        )
    channels, height, width = sides if is_planar else (sides[2], *sides[:2])
    try:
        with Image.open(path) as opened:
            upright = ImageOps.exif_transpose(opened)
            if upright.mode.startswith("I;16"):  # converting would clip it to white
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            image = upright.convert(CHANNELS[int(channels)])
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path} is not a .npy, .npz or readable image file ({error})") from None
    size = (width if isinstance(width, int) else image.width, height if isinstance(height, int) else image.height)
    image = ImageOps.fit(image, size) if recipe.resize == "crop" else image.resize(size)
    pixels = np.atleast_3d(np.asarray(image))[
        ..., [2, 1, 0, 3][: int(channels)] if recipe.bgr and channels != 1 else slice(None)
    ]
    if info.dtype.kind == "f":
        if {len(recipe.mean), len(recipe.std)} - {1, channels} or 0 in recipe.std:
            raise OptionError(f"--mean and --std take one number or {channels}, and --std cannot be 0")
        pixels = (pixels * recipe.scale - np.array(recipe.mean)) / np.array(recipe.std)
    pixels = (pixels.transpose(2, 0, 1) if is_planar else pixels).astype(info.dtype)
    return pixels[None] if len(info.shape) == 4 else pixels
