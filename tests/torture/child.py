"""One process of a run. The released txstore runs this too, so it uses nothing newer."""

import mmap
import multiprocessing
import os
import random
import signal
import time
from typing import NamedTuple

import pandas  # noqa: F401 (Arrow imports it at first use, which would cost each child dearly.)
import pyarrow.acero  # noqa: F401

from tests.checker.history import Recorder
from tests.checker.recorded import RecordedStore

_LONGEST_REST_SECONDS = 5
_BUSY, _RETIRING = 0, 1


class Role(NamedTuple):
    actor: type
    core_share: float
    """How much of a core it may use, so that a run leaves the machine usable."""
    id: str | None = None
    group: str | None = None


class Child:
    """A process that calls `work(child, client)` on the store that `connect(recorder)` returns."""

    def __init__(self, name, history, connect, work):
        self.name = name
        # Bytes in shared memory, since a lock would stay held by a process killed inside it.
        self._flags = mmap.mmap(-1, 2)
        self._parent = os.getpid()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._run, args=(history, connect, work))
        self._process.daemon = True
        self._process.start()

    @property
    def is_busy(self):
        return bool(self._flags[_BUSY])

    def signal(self, number):
        if self._process.exitcode is None:
            os.kill(self._process.pid, number)

    def retire(self):
        """Ask it to end after its current step."""
        self._flags[_RETIRING] = 1

    def wait(self, seconds):
        """Return its exit status, or None if it is still running after so long."""
        self._process.join(seconds)
        return self._process.exitcode

    def kill(self):
        """Return its exit status, which shows whether it had ended by itself."""
        self._process.kill()
        return self.wait(None)

    def play(self, client, role, workload, seed):
        options = {"id_": role.id} if role.id else {}
        actor = role.actor(client, workload, random.Random(seed), sleep=self._rest, **options)
        if role.group:
            actor.group = role.group
        while not self._is_over():
            self._flags[_BUSY], began = 1, time.process_time()
            actor.step()
            self._rest(min((time.process_time() - began) / role.core_share, _LONGEST_REST_SECONDS))
        actor.close()

    def _run(self, history, connect, work):
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        recorder = Recorder.to_file(self.name, history)
        work(self, RecordedStore(connect(recorder), recorder))

    def _rest(self, seconds):
        self._flags[_BUSY], until = 0, time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._is_over():
            time.sleep(min(left, 0.2))
        self._flags[_BUSY] = 1

    def _is_over(self):
        return self._flags[_RETIRING] or os.getppid() != self._parent
