"""Many threads of one client often ask the store the same question at the same time.

An answer is good for every thread that had asked before its requests were sent. So a thread lets
the reading that is under way end, and then shares the next with all the others that have waited.
As with turns, there is no lock, and a thread reads for itself if another is slow or fails.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from txstore.storage.runtime import Runtime, Signal

T = TypeVar("T")

PATIENCE_SECONDS = 1.0
"""How long a thread waits for another's reading."""


@dataclass(eq=False)
class _Reading(Generic[T]):
    ended: Signal
    answers: tuple[T, ...] = ()
    """Its answer, once it has one."""


class SharedRead(Generic[T]):
    """One question, and its latest reading in each process."""

    def __init__(self, runtime: Runtime, read: Callable[[], T]) -> None:
        self._runtime = runtime
        self._read = read
        self._latest: dict[int, _Reading[T]] = {}

    def __call__(self) -> T:
        """Return the answer of a reading that began after this call did."""
        process_id, own = os.getpid(), _Reading[T](self._runtime.signal())
        if earlier := self._latest.get(process_id):
            earlier.ended.wait(PATIENCE_SECONDS)
        if (latest := self._latest.get(process_id)) and latest is not earlier:
            latest.ended.wait(PATIENCE_SECONDS)
            return latest.answers[0] if latest.answers else self._read()
        try:
            self._latest[process_id] = own
            own.answers = (answer := self._read(),)
        finally:
            own.ended.set()
        return answer
