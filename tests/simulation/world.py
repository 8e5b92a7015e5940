"""A bucket, the processes that share it, and the record of what they did."""

import itertools
import json
import logging
import random
import re
import traceback
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from unittest import mock

from tests.checker.check import check
from tests.checker.facts import Anomaly
from tests.checker.history import Recorder
from tests.checker.recorded import RecordedStore
from tests.simulation.faults import Network
from tests.simulation.process import MemoryBackend, Process
from tests.simulation.scheduler import Killed, Scheduler, StuckError
from txstore import Store
from txstore.storage.files import scanner
from txstore.storage.storage import Storage, open_storage

LIMIT_SECONDS = 2000
LIMIT_REQUESTS = 200_000


class World(ExitStack):
    """Everything in it follows from the seed. Leaving its block undoes `tune`."""

    def __init__(self, seed):
        super().__init__()
        self.random = random.Random(seed)
        self.scheduler = Scheduler(LIMIT_SECONDS)
        self.network = Network(self)
        self.objects = {}
        self.processes = []
        self.events = []
        self.requests = 0
        self.counts = Counter()
        self.storage_timeout = 0.1
        self.remote = False
        self.format = 2
        """That in which the store is created."""
        self.observers = []
        """Each is told a request's verb, key and answer, at the moment when it takes effect."""
        self._log = []
        self._problems = []
        self._ticks = itertools.count()
        self.recorder = Recorder("world", self._emit, self._ticks.__next__)

    def __enter__(self):
        logger = logging.getLogger("txstore")
        self.enter_context(mock.patch.object(logger, "handle", self._warned))
        self.callback(self._end)
        # A seed must give the same run on any number of cores.
        self.tune(scanner, LOCAL_FILES=3)
        return self

    def tune(self, module, **constants):
        """Shrink some of the product's sizes, so that a short run reaches them."""
        for name, value in constants.items():
            self.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

    def process(self, name):
        self.processes.append(process := Process(self, name))
        return process

    def connect(self, process, *, read_only=False, before_upgrade=False):
        """Open the store from a process, perhaps as if that had still been in format 1."""
        backend = MemoryBackend(process, remote=self.remote)
        storage = Storage(backend, process, read_only, self.storage_timeout)

        def emit(event):
            if not process.is_dead:
                self._emit(event)

        recorder = Recorder(process.name, emit, self._ticks.__next__)
        format = None if read_only else self.format
        storage = open_storage(storage, create=not read_only, format=format)
        if before_upgrade:
            storage = replace(storage, has_short_commit=False)
        client = RecordedStore(Store._at(storage), recorder)
        client.process = process
        return client

    def note(self, *request):
        self._log.append((self.scheduler.now, request))
        for observer in self.observers:
            observer(*request[1:4])
        self.requests += 1
        if self.requests > LIMIT_REQUESTS:
            raise StuckError(f"{LIMIT_REQUESTS} requests were not enough")

    def report(self, name, detail):
        """Note an anomaly that was seen in the bucket itself."""
        self._problems.append(Anomaly(name, detail))

    def crashed(self, error):
        """Note an exception that no client should have to handle."""
        name = "stuck client" if isinstance(error, StuckError) else "unexpected error"
        self._problems.append(Anomaly(name, "".join(traceback.format_exception(error))))

    def anomalies(self):
        for task in (task for process in self.processes for task in process.tasks):
            if task.error and not isinstance(task.error, Killed):
                self.crashed(task.error)
            task.error = None
        return [*self._problems, *check(self.events, self.counts)]

    def trace(self):
        """Return every call, answer and request, a line each."""
        return "\n".join(f"{at:9.4f} {_line(entry)}" for at, entry in self._log)

    def _emit(self, event):
        self.events.append(event)
        self._log.append((self.scheduler.now, event))

    def _warned(self, record):
        # The client logs and swallows some errors, and damage must not hide among them.
        message = record.getMessage()
        self._log.append((self.scheduler.now, f"{'':12} warning: {message}"))
        if " is damaged: " in message:
            self._problems.append(Anomaly("corrupt store", message))

    def _end(self):
        for process in self.processes:
            process.is_dead = True
        self.scheduler.run_until_idle()


def _line(entry):
    if isinstance(entry, str):
        return entry
    if isinstance(entry, dict):
        if "f" in entry:
            args = " ".join(f"{name}={value}" for name, value in entry["args"].items() if value)
            return f"{entry['op']:12} > {entry['f']} {args}"
        if "error" in entry:
            return f"{entry['op']:12} < {entry['error']}: {entry['message']}"
        return f"{entry['op']:12} < {json.dumps(entry['result'])}"
    process, verb, key, answer, remark = entry
    key = re.sub(r"/0+(\d+\.)", r"/\1", re.sub(r"\d{7}(\d{9}-\w{4})\w{28}", r"\1", key))
    answers = {"get": ("absent", "found"), "claim": ("taken", "won")}.get(verb, ("", ""))
    outcome = "FAILS" if answer is ... else answers[bool(answer)]
    return f"{process:12}     {verb} {key} {outcome}{f' ({remark})' if remark else ''}"
