"""What the names in a Gluon kernel stand for, in any supported release of Triton. Importing it imports Triton."""

import types
from typing import Any

import triton.language
from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

__all__ = ["NAMES", "jit"]


def _broadcast_to(tile: Any, shape: Any, _semantic: Any = None) -> Any:
    """Triton's own gives a scalar no layout."""
    return gl.broadcast(tile, gl.full(shape, 0, gl.int32, _semantic=_semantic), _semantic=_semantic)[0]


def _joined(tiles: Any, first: Any, count: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """A view of `count` neighbouring tiles of an array as one.

    Triton 3.6 cannot slice an array there, and later releases do not let a view outgrow what it is taken from.
    """
    if hasattr(tiles, "reinterpret"):
        sliced = tiles.slice(first, count, _semantic=_semantic)
        return sliced.reinterpret(tiles.dtype, shape, layout, _semantic=_semantic)
    return tiles.index(first, _semantic=_semantic)._reinterpret(tiles.dtype, shape, layout, _semantic=_semantic)


_TL = types.ModuleType("tl")  # Triton's language, with Gluon's functions where it has any
vars(_TL).update(vars(triton.language) | vars(gl), broadcast_to=builtin(_broadcast_to))
NAMES = {
    "tl": _TL,
    "gl": gl,
    "hopper": hopper,
    "mbarrier": hopper.mbarrier,
    "tma": tma,
    "tma_load": getattr(tma, "async_load", None) or tma.async_copy_global_to_shared,  # the second is 3.6's name
    "tma_store": getattr(tma, "async_store", None) or tma.async_copy_shared_to_global,
    "joined": builtin(_joined),
}
