"""A module here is the command of its name. Each imports what it needs when it runs, so that `--help` is quick."""

import importlib
import pkgutil
from collections.abc import Callable


def all_commands() -> list[Callable[..., None]]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return [getattr(importlib.import_module(f"{__name__}.{name}"), name) for name in names]
