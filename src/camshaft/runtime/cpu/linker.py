"""Links machine code into this process. A missing symbol is an error here, not a crash later."""

import functools
import itertools
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from camshaft.errors import DeviceError


@dataclass
class LinkedKernel:
    """Dropping it unloads the code. The library is wrapped since weak references would reach it while it unloads."""

    address: int
    library: Any


_lock = threading.Lock()
_numbers = itertools.count()
_linked: weakref.WeakValueDictionary[bytes, LinkedKernel] = weakref.WeakValueDictionary()


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # JITLink keeps an object's sections together. The older linker aborts when they land 2 GB apart.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _link(builder: Any, *names: str) -> Any:
    for name in names:
        builder.export_symbol(name)
    try:
        with _lock:  # two threads must not make a JIT each: the loser's would be freed under its code
            return builder.add_current_process().link(_jit(), f"library{next(_numbers)}")
    except RuntimeError as error:
        raise DeviceError(f"generated code cannot be linked on this system: {error}") from error


def link_kernel(binary: bytes) -> LinkedKernel:
    linked = _linked.get(binary)
    if linked is None:
        library = _link(llvm.JITLibraryBuilder().add_object_img(binary), "kernel")
        linked = _linked[binary] = LinkedKernel(library["kernel"], library)
    return linked


def link_forever(binary: bytes, *names: str) -> list[int]:
    """For code that threads may still be running when the interpreter exits."""
    library = _link(llvm.JITLibraryBuilder().add_object_img(binary), *names)
    addresses = [library[name] for name in names]
    library.detach()
    _jit()._owned = True  # llvmlite then never disposes of it
    return addresses
