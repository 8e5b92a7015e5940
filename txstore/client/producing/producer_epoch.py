"""A transactional id runs one transaction at a time, each under a number of its own.

Starting a producer begins a new *epoch* of its id, which fences every earlier producer. The epoch
hands out the numbers, each only when the transaction before it has all its markers.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial

from txstore.client.client import Client
from txstore.client.producing.life_cycle import LifeCycle
from txstore.client.producing.pacing import Pacing
from txstore.client.targets import Markers, TargetLog, abort_orphan, is_orphan
from txstore.errors import CommitUnknownError, InvalidStateError, ProducerFencedError, StorageError
from txstore.protocol.appends import Marking
from txstore.protocol.producers import Writer
from txstore.protocol.registrations import Targets
from txstore.protocol.state_log import TransactionGroup
from txstore.protocol.transactions import Lease, TransactionRef, check_epoch
from txstore.storage.log.witnesses import Check
from txstore.storage.runtime import parallel

BUSY_SECONDS = 1.0
"""A producer that commits again this soon is expected to go on doing so."""

_logger = logging.getLogger("txstore")


class ProducerEpoch:
    """What one producer's transactions share, from its start until another takes its id."""

    def __init__(
        self,
        client: Client,
        transactional_id: str,
        group: str | None,
        timeout_seconds: float,
        lease: Lease | None = None,
    ) -> None:
        client.storage.check_writable()
        self.client = client
        self.coordinator = client.bind(transactional_id, group)
        # The producers of a lease share an epoch. Each learns its first number from the state log,
        # so none may use a number that the log does not show.
        self.may_commit_short = client.storage.has_short_commit and lease is None
        self.started = self.coordinator.start(
            transactional_id, lease, may_commit_short=self.may_commit_short
        )
        self.transactional_id = transactional_id
        self.timeout_micros = round(timeout_seconds * 1e6)
        self._next_number = self.started.next_number
        self._has_slow_requests = client.storage.backend.has_slow_requests
        self._pacing = Pacing(client.logs, self.coordinator, transactional_id)
        self._markers = Markers(client.runtime)
        """Those of the last commit."""
        self._is_closed = False
        self._numbered: LifeCycle | None = None
        """The transaction that last took a number, unless its abort has been written."""
        self._fence: ProducerFencedError | None = None
        self._committed_at = -math.inf

    def check_usable(self) -> None:
        """Refuse to begin a transaction that could never commit."""
        if self._fence:
            raise copy(self._fence)
        if (life := self._numbered) and life.is_in_doubt:
            raise CommitUnknownError(
                f"{life.name} may have committed. Call its commit() again, or start a new producer."
            )

    @contextmanager
    def remembering_fence(self) -> Iterator[None]:
        """Remember a `ProducerFencedError` from the block, since a fenced epoch never recovers."""
        try:
            yield
        except ProducerFencedError as error:
            self._fence = copy(error)
            raise

    def look_for_fence(self) -> None:
        """Raise if the id has been taken, so that a short commit does not append in vain.

        On a bucket this first gives way to rivals, so that the look comes just before the append.
        """
        log = self.coordinator.log
        if self._has_slow_requests:
            self._pacing.before_commit()
        state = log.shared_glance() if self._has_slow_requests else log.glance()
        check_epoch(state.head, self._ref(self._next_number))

    def markings_to_carry(self, topic: str) -> list[Marking]:
        """Return the markers of rivals' commits that a short commit's append writes for them."""
        # The id's own last commit has its markers, as `confirm_markers` has seen to.
        commits = self.coordinator.log.known().head.prepared_commits()
        rivals = [row for row in commits if row.transactional_id != self.transactional_id]
        return self.coordinator.markings(topic, rivals)

    def confirm_markers(self, check: Check) -> None:
        """Make sure of the last commit's markers, before the next transaction writes anything."""
        self._markers.confirm(check)

    def take_number(self, life: LifeCycle, check: Callable[[], Check]) -> TransactionRef:
        """Give a transaction the next number, unless it has one, and return its reference."""
        if life.ref is None:
            self.check_usable()
            self.abort_unfinished()
            self.confirm_markers(check())
            self._numbered, life.ref = life, self._ref(self._next_number)
            # This comes last, so that either it or `close` on another thread sees the other.
            if self._is_closed:
                raise InvalidStateError(f'Producer "{self.transactional_id}" is closed.')
        return life.ref

    def writer(self, ref: TransactionRef) -> Writer:
        """Return the name under which a transaction appends."""
        group = self.coordinator.group
        return Writer(self.started.producer_id, self.transactional_id, group, ref.number)

    def abort_unfinished(self) -> None:
        """Abort the last numbered transaction in the state log, unless it has finished.

        If this fails, the next transaction tries again before it takes a number.
        """
        life = self._numbered
        if not (life and life.ref) or life.is_marked:
            return
        try:
            if not self._fence:
                with self.remembering_fence():
                    # Where commits may be short, a number that has been tried is registered now,
                    # and is never used again. Otherwise one that never reached the log is.
                    tried = life.registration if self.may_commit_short else None
                    self._next_number = self.coordinator.abort(life.ref, tried).next_number
                self._numbered = None
        finally:
            if self._fence and life.registration:
                self._abort_as_orphan(life.ref, life.registration.targets)

    def finish(self, head: TransactionGroup, ref: TransactionRef, check: Check) -> None:
        """Write the markers of a transaction that has been decided, unless somebody has."""
        row, runtime = head.ids[self.transactional_id].row, self.client.runtime
        if row.number == ref.number and row.is_prepared:
            # On a disk the rest takes a moment, and a program may go on to copy the folder.
            puts_off = self.may_commit_short and self._has_slow_requests
            if puts_off:
                self._pacing.before_markers(head, row)
                self._markers = self.coordinator.mark_unchecked(head, row, check)
            else:
                self.coordinator.mark(head, row, check)
            is_busy = runtime.monotonic() - self._committed_at < BUSY_SECONDS
            self.coordinator.complete_soon(
                self.transactional_id,
                ref.number,
                self._markers,
                check,
                linger=is_busy or puts_off,
            )
        self._committed_at = runtime.monotonic()
        self._next_number = ref.number + 1

    def close(self) -> None:
        """Write the last Complete row and, if no number is in doubt, that the epoch is over."""
        was_closed, self._is_closed = self._is_closed, True
        is_settled = self._numbered is None or self._numbered.is_marked
        if self.may_commit_short and is_settled and not (was_closed or self._fence):
            self.coordinator.close(self._ref(self._next_number - 1), self._markers)
        else:
            self.coordinator.complete_deferred([self.transactional_id])

    def _ref(self, number: int) -> TransactionRef:
        return TransactionRef(self.transactional_id, self.started.epoch, number)

    def _abort_as_orphan(self, ref: TransactionRef, targets: Targets) -> None:
        """Clear away what was appended after the fence, which the successor knows nothing of."""
        logs, writer = self.client.logs, self.writer(ref)
        target_logs: list[TargetLog] = [*map(logs.topic, targets.topics)]
        target_logs += map(logs.consumer_group, targets.groups)
        try:
            if is_orphan(logs, writer):
                aborts = [partial(abort_orphan, log, writer) for log in target_logs]
                parallel(self.client.runtime, aborts)
        except StorageError as error:
            # Whoever it holds back will do this.
            _logger.info("Could not abort %s: %s", writer.description, error)
