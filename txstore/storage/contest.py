"""How a writer waits after losing a race for a log's next number."""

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
