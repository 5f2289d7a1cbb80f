"""Functions of images."""

from typing import Any

import numpy as np

from camshaft.errors import UnsupportedError
from camshaft.readers.emitter import Emitter, Value
from camshaft.readers.keras.functions.library import function
from camshaft.readers.keras.functions.operands import integers, plain, real, with_channels_first

MODES = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
NUMBERED_METHODS = {0: "bilinear", 1: "nearest", 2: "bicubic", 3: "area"}  # TensorFlow 1's


def resized(
    op: Emitter, x: Value, method: str, grid: str, data_format: str | None, *, sizes: Any = None, factors: Any = None
) -> Value:
    """To new sizes or by factors. `grid` is ONNX's name for where the pixels lie."""
    if method not in MODES:
        raise UnsupportedError(f"it resizes by the method {method}, where camshaft has {', '.join(MODES)}")
    settings: dict[str, Any] = {"mode": MODES[method], "coordinate_transformation_mode": grid}
    if method == "nearest":
        settings["nearest_mode"] = "floor" if grid == "asymmetric" else "round_prefer_ceil"
    if method == "bicubic" and grid == "half_pixel":
        settings |= {"cubic_coeff_a": -0.5, "exclude_outside": 1}

    def resize(image: Value) -> Value:
        if factors is not None:
            return op.Resize(image, None, [1, 1, *factors], **settings)
        wanted = op.Concat(op.Shape(image, end=2), integers(op, sizes), axis=0)
        known = [None, None] if wanted.entries is None else wanted.entries[2:]
        return op.Resize(image, None, None, wanted, **settings).refine([*image.dimensions[:2], *known])

    return with_channels_first(op, x if method == "nearest" else real(op, x), data_format, resize)


@function("tf.resize")
def resize(op: Emitter, x: Value, size: Any, method: str = "bilinear") -> Value:
    return resized(op, x, method, "half_pixel", None, sizes=size)


@function("ops.image.resize")
def resize_in_keras(
    op: Emitter,
    x: Value,
    size: Any,
    interpolation: str = "bilinear",
    *,
    fill_mode: Any = None,  # these two matter only for padding to the aspect ratio, which is refused
    fill_value: Any = None,
    data_format: str | None = None,
) -> Value:
    return resized(op, x, interpolation, "half_pixel", data_format, sizes=size)


@function("tf1.resize", "resize_images")
def old_resize(
    op: Emitter, x: Value, size: Any, method: Any = 0, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    grid = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return resized(op, x, NUMBERED_METHODS.get(method, method), grid, None, sizes=size)


@function("resize_bilinear")
def resize_bilinear(
    op: Emitter, x: Value, size: Any, align_corners: bool = False, *, half_pixel_centers: bool = False
) -> Value:
    return old_resize(op, x, size, "bilinear", align_corners, half_pixel_centers)


@function("resize_nearest_neighbor")
def resize_nearest(
    op: Emitter, x: Value, size: Any, align_corners: bool = False, *, half_pixel_centers: bool = False
) -> Value:
    return old_resize(op, x, size, "nearest", align_corners, half_pixel_centers)


@function("K.resize_images")
def enlarge(op: Emitter, x: Value, height_factor: Any, width_factor: Any, data_format: str) -> Value:
    return resized(op, x, "nearest", "asymmetric", data_format, factors=plain([height_factor, width_factor]))


@function("depth_to_space")
def depth_to_space(op: Emitter, x: Value, block_size: int, data_format: str = "NHWC") -> Value:
    return with_channels_first(op, x, data_format, lambda image: op.DepthToSpace(image, blocksize=block_size))


@function("space_to_depth")
def space_to_depth(op: Emitter, x: Value, block_size: int, data_format: str = "NHWC") -> Value:
    return with_channels_first(op, x, data_format, lambda image: op.SpaceToDepth(image, blocksize=block_size))


@function("rgb_to_grayscale")
def rgb_to_grayscale(op: Emitter, x: Value) -> Value:
    if x.element.kind != "f":
        raise UnsupportedError("it makes a grey image from integers")
    return op.ReduceSum(x * np.array([0.2989, 0.587, 0.114], x.element), [-1])


@function("per_image_standardization")
def per_image_standardization(op: Emitter, x: Value) -> Value:
    x, axes = real(op, x), [-3, -2, -1]
    centred, count = x - op.ReduceMean(x, axes), op.cast(op.ReduceProd(op.Shape(x, start=-3)), x.element)
    return centred / op.Max(op.Sqrt(op.ReduceMean(centred * centred, axes)), 1 / op.Sqrt(count))
