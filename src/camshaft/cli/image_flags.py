"""The flags that say how an image becomes an input."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from camshaft.cli.flags import parse_numbers

if TYPE_CHECKING:
    from camshaft.runtime.data import ImageRecipe


class Resize(StrEnum):
    STRETCH = "stretch"
    CROP = "crop"
    PAD = "pad"


class Layout(StrEnum):
    AUTO = "auto"
    NCHW = "nchw"
    NHWC = "nhwc"


ResizeFlag = Annotated[Resize, typer.Option(help="crop and pad keep an image's proportions.")]
Scale = Annotated[float, typer.Option(show_default="1/255", help="Floats get (pixel * scale - mean) / std.")]
Mean = Annotated[str, typer.Option(help="One number, or one for each channel.")]
Std = Mean
LayoutFlag = Annotated[Layout, typer.Option(help="Where the input has its channels.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="Blue first, as OpenCV has it.")]


def recipe(resize: Resize, scale: float, mean: str, std: str, layout: Layout, bgr: bool) -> "ImageRecipe":
    from camshaft.runtime.data import ImageRecipe

    return ImageRecipe(
        resize.value, scale, parse_numbers(mean, "--mean"), parse_numbers(std, "--std"), layout.value, bgr
    )
