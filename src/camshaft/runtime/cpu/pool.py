"""The process's one pool of workers. They spin in native code briefly, then sleep here."""

import ctypes
import os
import threading
from typing import Any

from camshaft.runtime.cpu.linker import link_forever

PATIENCE = 20_000  # turns of the waiting loop: about a millisecond


class Pool:
    def __init__(self) -> None:
        self._lead: Any = None
        self._serve: Any = None
        self.reset()

    def install(self, binary: bytes) -> None:
        """Every engine brings the code of kernels/cpu/pool.ll, so that loading compiles nothing. The first stays."""
        if self._lead is None:
            (lead, serve), word = link_forever(binary, "lead", "serve"), ctypes.c_int64
            self._serve = ctypes.CFUNCTYPE(None, word, word, word)(serve)
            self._lead = ctypes.CFUNCTYPE(None, word, word)(lead)

    def reset(self) -> None:
        """A forked child has none of its parent's threads."""
        self._state = (ctypes.c_int64 * 32)()
        self._busy = threading.Lock()
        self._alarms: list[threading.Semaphore] = []
        self._asleep: set[int] = set()

    def run(self, job: int, threads: int) -> None:
        """While another caller has the workers, this one does all its work itself."""
        if threads == 1 or not self._busy.acquire(blocking=False):
            return self._lead(0, job)
        try:
            if self._asleep or len(self._alarms) < threads - 1:
                self._wake(threads)
            self._lead(ctypes.addressof(self._state), job)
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
            self._serve(ctypes.addressof(state), me, PATIENCE)
            self._asleep.add(me)
            self._alarms[me - 1].acquire()


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
