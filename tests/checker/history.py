"""A history: what clients asked of a store and what they were told, as JSON events.

Each operation has one event when it is invoked and, unless its process dies, one when it ends:

    {"op": "p1#7", "process": "p1", "at": 41, "f": "commit", "args": {"transaction": "p1.3"}}
    {"op": "p1#7", "at": 58, "result": {...}}
    {"op": "p1#7", "at": 58, "error": "CommitUnknownError", "message": "..."}

`at` comes from a counter or a monotonic clock that all processes share. Events may be in any order.
"""

import itertools
import json
import math
import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(slots=True)
class Operation:
    name: str
    process: str
    f: str
    args: dict
    start: float
    end: float = math.inf
    result: object = None
    error: str | None = None
    message: str = ""

    @property
    def is_ok(self):
        return self.error is None and self.end < math.inf

    @property
    def settled(self):
        """When it can no longer take effect. One that failed may do so at any later time."""
        return self.end if self.is_ok else math.inf

    def __str__(self):
        return f"{self.f} {self.name}"


def operations(events):
    """Pair invocations with their completions, in the order of invocation."""
    events = list(events)
    found = {
        each["op"]: Operation(each["op"], each["process"], each["f"], each["args"], each["at"])
        for each in events
        if "f" in each
    }
    for each in events:
        if "f" not in each:
            op = found[each["op"]]
            op.end, op.result = each["at"], each.get("result")
            op.error, op.message = each.get("error"), each.get("message", "")
    return sorted(found.values(), key=lambda op: op.start)


class Recorder:
    """Writes one process's events. Its name must be new for every process that is started."""

    def __init__(self, process, emit, clock=time.monotonic_ns):
        self.process = process
        self._emit = emit
        self._clock = clock
        self._numbers = itertools.count(1)

    @classmethod
    def to_file(cls, process, folder):
        """Write each event with one system call, so that SIGKILL loses none that came before."""
        path = Path(folder) / f"{process}.jsonl"
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
        return cls(process, lambda event: os.write(file, json.dumps(event).encode() + b"\n"))

    def new_name(self):
        return f"{self.process}.{next(self._numbers)}"

    def invoke(self, f, **args):
        op = f"{self.process}#{next(self._numbers)}"
        self._emit({"op": op, "process": self.process, "at": self._clock(), "f": f, "args": args})
        return op

    def complete(self, op, result=None):
        self._emit({"op": op, "at": self._clock(), "result": result})

    def fail(self, op, error):
        kinds = (kind for kind in type(error).__mro__ if kind.__module__ == "txstore.errors")
        name = next(kinds, type(error)).__name__
        self._emit({"op": op, "at": self._clock(), "error": name, "message": str(error)})

    def call(self, f, work, shown=lambda _value: None, /, **args):
        """Do some work as one operation, and record `shown` of its value."""
        op = self.invoke(f, **args)
        try:
            value = work()
        except Exception as error:
            self.fail(op, error)
            raise
        self.complete(op, shown(value))
        return value

    def killed(self, process):
        """Note that a process was killed, which excuses the operations that it never ended."""
        self.complete(self.invoke("killed", victim=process))


def load(folder):
    """Yield the events of every process that recorded to a folder."""
    for path in sorted(Path(folder).glob("*.jsonl")):
        with path.open("rb") as file:
            # A line cut short by a kill was written before anything came of it.
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
