"""The process's one pool of workers. They spin in native code briefly, then sleep here."""

import ctypes
import functools
import os
import threading
from importlib import resources
from typing import Any

from camshaft.runtime.cpu.linker import link_forever
from camshaft.runtime.cpu.targets import TARGETS, supported_targets

PATIENCE = 20_000  # turns of the waiting loop: about a millisecond
_PAUSE = {"x86_64": "call void @llvm.x86.sse2.pause()", "aarch64": "call void @llvm.aarch64.isb(i32 15)"}


@functools.cache
def _native() -> tuple[Any, Any]:
    source = resources.files(__package__).joinpath("pool.ll").read_text()
    pause = _PAUSE[TARGETS[supported_targets()[0]].architecture]
    lead, serve = link_forever(source.replace("PAUSE", pause), "lead", "serve")
    word = ctypes.c_int64
    return ctypes.CFUNCTYPE(None, word, word)(lead), ctypes.CFUNCTYPE(None, word, word, word)(serve)


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self._state = (ctypes.c_int64 * 32)()
        self._busy = threading.Lock()
        self._alarms: list[threading.Semaphore] = []
        self._asleep: set[int] = set()

    def run(self, job: int, threads: int) -> None:
        """While another caller has the workers, this one does all its work itself."""
        lead = _native()[0]
        if threads == 1 or not self._busy.acquire(blocking=False):
            return lead(0, job)
        try:
            if self._asleep or len(self._alarms) < threads - 1:
                self._wake(threads)
            lead(ctypes.addressof(self._state), job)
        finally:
            self._busy.release()

    def _wake(self, threads: int) -> None:
        for me in range(1, threads):
            if me > len(self._alarms):
                self._alarms.append(threading.Semaphore(0))
                threading.Thread(target=self._work, args=[me, self._state], name=f"camshaft-{me}", daemon=True).start()
            elif me in self._asleep:
                self._asleep.remove(me)
                self._alarms[me - 1].release()

    def _work(self, me: int, state: Any) -> None:
        while True:
            _native()[1](ctypes.addressof(state), me, PATIENCE)
            self._asleep.add(me)
            self._alarms[me - 1].acquire()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
