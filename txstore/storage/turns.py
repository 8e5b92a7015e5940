"""Taking turns at a folder, so that writers on one machine seldom lose a race for it.

This is only an economy: a lost race wastes a sync, and the slowest writer loses again and again.
Nothing rests on the lock, so a writer goes ahead without it rather than wait for a paused one.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

LONGEST_WAIT_SECONDS = 1.0
STALLED_SECONDS = 0.1
"""If a folder does not change for so long, whoever has the turn is taken to be paused."""
SHUN_SECONDS = 2.0
"""For how long turns are then passed over."""
_POLL_SECONDS = 0.004


class Turns:
    """One client's manners at the folders that it shares."""

    def __init__(self) -> None:
        self._shunned_until: dict[str, float] = {}

    @contextmanager
    def at(self, folder: str) -> Iterator[None]:
        """Hold a folder's turn, if it can be had soon."""
        with ExitStack() as held:
            # Not every file system has locks, and the write itself reports any real fault.
            with suppress(OSError):
                if time.monotonic() >= self._shunned_until.get(folder, 0):
                    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                    held.callback(_release, descriptor)
                    self._wait(folder, descriptor)
            yield

    def _wait(self, folder: str, descriptor: int) -> None:
        began = changed = time.monotonic()
        seen = None
        while (
            not _try_lock(descriptor) and (now := time.monotonic()) < began + LONGEST_WAIT_SECONDS
        ):
            if (modified := os.fstat(descriptor).st_mtime_ns) != seen:
                seen, changed = modified, now
            elif now > changed + STALLED_SECONDS:
                self._shunned_until[folder] = now + SHUN_SECONDS
                return
            time.sleep(_POLL_SECONDS)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _release(descriptor: int) -> None:
    # Closing alone would leave the lock with any child that was forked meanwhile.
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)
