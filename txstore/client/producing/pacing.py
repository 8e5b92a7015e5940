"""On a bucket a log takes only a few entries a second, and writers that crowd it slow it down.

A lost race costs requests, which delay the winner too. So a producer with busy rivals in other
processes leaves each of them the time for one commit before it begins its next. Among many rivals
it also gives the next one's append time to carry its markers, which saves the topic an entry.
Safety depends on neither pause.
"""

from collections.abc import Collection

from txstore.client.coordinator import Coordinator
from txstore.client.logs import Logs
from txstore.protocol.state_log import Row, TransactionGroup

SLOT_REQUESTS = 2.5
"""The time that is left for each rival's commit, in requests."""
CARRY_RIVALS = 6
"""A rival takes about this many slots to learn of a commit and to append with its markers."""
LONGEST_PAUSE_SECONDS = 5.0
_COMMIT_SECONDS = 1.0
"""How long a commit may be expected to take, after its pause, to reach its appends."""


class Pacing:
    """The pauses of one producer's short commits on a bucket."""

    def __init__(self, logs: Logs, coordinator: Coordinator, transactional_id: str) -> None:
        self._logs = logs
        self._coordinator = coordinator
        self._id = transactional_id
        self._runtime = logs.storage.runtime

    def before_commit(self) -> None:
        """Give way to rivals. Nothing has been appended yet, so no reader is held back."""
        log = self._coordinator.log
        head = log.known().head
        passed_micros = max(0, self._runtime.now_micros() - head.ids[self._id].row.at_micros)
        seconds = max(0.0, self._seconds_of(self._rivals(head)) - passed_micros / 1e6)
        # A Complete row that was written meanwhile would be one more entry to race for.
        self._coordinator.put_off_complete(self._id, seconds + _COMMIT_SECONDS)
        if seconds:
            log.is_shared = True
            self._runtime.sleep(seconds)

    def before_markers(self, head: TransactionGroup, row: Row) -> None:
        """Wait for rivals' appends to carry a commit's markers, if they are likely to."""
        shared = [self._logs.topic(topic).is_shared for topic in row.targets.topics]
        if shared and all(shared) and self._rivals(head) >= CARRY_RIVALS:
            self._runtime.sleep(self._seconds_of(CARRY_RIVALS))

    def _rivals(self, head: TransactionGroup) -> int:
        return count_rivals(head, self._id, self._coordinator.started_ids, self._seconds_of(1))

    def _seconds_of(self, slots: int) -> float:
        seconds = slots * SLOT_REQUESTS * self._logs.floors.request_seconds
        return min(seconds, LONGEST_PAUSE_SECONDS)


def count_rivals(
    head: TransactionGroup, transactional_id: str, own_ids: Collection[str], slot_seconds: float
) -> int:
    """Return how many ids were crowding a state log when one of them wrote its last row.

    They are the most whose last rows lie so close to it that they fill half of the slots. There
    are none if any is among the client's `own_ids`: threads share entries, which they could not if
    they kept apart.
    """
    last_micros = head.ids[transactional_id].row.at_micros
    others = sorted(
        (abs(known.row.at_micros - last_micros) / 1e6, name)
        for name, known in head.ids.items()
        if name != transactional_id
    )
    counts = (n for n, (seconds, _) in enumerate(others, 1) if seconds <= 2 * n * slot_seconds)
    rivals = others[: max(counts, default=0)]
    return 0 if any(name in own_ids for _, name in rivals) else len(rivals)
