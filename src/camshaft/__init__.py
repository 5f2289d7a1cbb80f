"""An inference compiler: from a trained model to a verified engine for an NVIDIA GPU or a CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from camshaft.errors import (
    CamshaftError,
    DeviceError,
    EncryptionError,
    EngineFileError,
    InputError,
    ModelError,
    OptionError,
    UnsupportedError,
    VerificationError,
)

if TYPE_CHECKING:
    from camshaft.api import Engine, build, load

__version__ = "0.1.0"
__all__ = [
    "CamshaftError",
    "DeviceError",
    "EncryptionError",
    "Engine",
    "EngineFileError",
    "InputError",
    "ModelError",
    "OptionError",
    "UnsupportedError",
    "VerificationError",
    "build",
    "load",
]
_HOMES = {"Engine": "camshaft.api", "build": "camshaft.api", "load": "camshaft.api"}


def __getattr__(name: str) -> Any:
    """The API is imported on first use, so that the command line starts without NumPy."""
    if name not in _HOMES:
        raise AttributeError(f"module 'camshaft' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
