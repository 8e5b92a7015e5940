"""How a writer waits for a log that others are writing too."""

from contextlib import ExitStack

from txstore.errors import StorageError
from txstore.storage.site import Patience, Site

TIMEOUTS = 20
"""Losing a race means that the store works, so it is borne much longer than an outage."""
LONGEST_PAUSE_ATTEMPTS = 8


class Contest:
    """Pauses are measured in attempts, which take a millisecond on a disk and far longer on S3."""

    def __init__(self, site: Site, folder: str) -> None:
        self._site = site
        self._folder = folder
        self._begun_seconds = 0.0
        self._patience: Patience | None = None
        self._turn = ExitStack()
        self._has_turn = False

    def take_turn(self) -> None:
        """Wait for a turn, unless this writer has one."""
        if not self._has_turn:
            self._turn.enter_context(self._site.backend.turn(self._folder))
            self._has_turn = True

    def end_turn(self) -> None:
        """Let the next writer go."""
        self._has_turn = False
        self._turn.close()

    def begin(self) -> None:
        """Note that an attempt begins."""
        self._begun_seconds = self._site.runtime.monotonic()

    def back_off(self) -> None:
        """Pause after an attempt that collided with another."""
        site = self._site
        if self._patience is None:
            attempt = min(max(site.runtime.monotonic() - self._begun_seconds, 0.001), 0.1)
            longest = LONGEST_PAUSE_ATTEMPTS * attempt
            self._patience = Patience(
                site.runtime, TIMEOUTS * max(site.timeout_seconds, 1), attempt, longest
            )
        if not self._patience.wait():
            raise StorageError(
                f"Other writers kept winning {site.locate(self._folder)}. Retry later, or "
                "spread them over more topics or transaction groups."
            )
