"""On a bucket each entry is a request, so a client that is behind asks for several at once.

Asking for too few costs round trips. Asking for too many wastes requests just when it matters: a
writer must put its own entry soon after it has seen the end, or a rival gets there first.
"""

from collections.abc import Iterator

from txstore.storage.runtime import Runtime

READ_AHEAD_ENTRIES = 8
_MEMORY = 0.7
"""The weight that the earlier readings of a log keep after each new one."""


class ReadAhead:
    """Guesses how far a log has grown, from how fast it grew before. Threads need no lock."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._ended_at_seconds = runtime.monotonic()
        self._entries = self._seconds = 0.0

    def widths(self, *, is_shared: bool) -> Iterator[int]:
        """Yield how many entries to ask for in each round trip, until the end is found."""
        if is_shared:
            idle_seconds = self._runtime.monotonic() - self._ended_at_seconds
            expected = self._entries * idle_seconds / max(self._seconds, 1.0)
            # Stop a little short, so that the round trip which finds the end is a narrow one.
            yield max(1, min(round(0.8 * expected), 2 * READ_AHEAD_ENTRIES))
        yield from (1, 2, 4)
        while True:
            yield READ_AHEAD_ENTRIES

    def note_end(self, found: int) -> None:
        """Note that the end has been reached, after so many new entries."""
        now = self._runtime.monotonic()
        self._entries = _MEMORY * self._entries + found
        self._seconds = _MEMORY * self._seconds + now - self._ended_at_seconds
        self._ended_at_seconds = now
