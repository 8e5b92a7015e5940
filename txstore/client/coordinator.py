"""Kafka has a broker that coordinates transactions, and a store has no server at all.

So whichever client needs a transaction started, decided or finished acts as its coordinator.
`protocol/transactions.py` plans the rows, and this module writes them and the markers. Any number
of clients may do so at once, because a step that has already been done adds nothing.
"""

import logging
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from txstore.client.logs import Logs
from txstore.client.targets import Markers, TargetWrite, write_markers
from txstore.errors import StorageError, TxStoreError
from txstore.protocol import transactions
from txstore.protocol.appends import Marking, plan_markers
from txstore.protocol.offsets import ConsumerGroup, plan_group_marker
from txstore.protocol.paths import is_older
from txstore.protocol.producers import Marker, Writer
from txstore.protocol.registrations import Registration
from txstore.protocol.state_log import (
    ONCE,
    EpochClosed,
    Row,
    StateLogAction,
    TableCreated,
    TableFile,
    TransactionGroup,
    once_key,
)
from txstore.protocol.topic import Topic
from txstore.protocol.transactions import Commit, Lease, TransactionRef
from txstore.storage.log.checkpoints import LogState
from txstore.storage.log.delta import journal_file
from txstore.storage.log.turns import Command
from txstore.storage.log.witnesses import Check
from txstore.storage.parquet import encode_parquet

LINGER_SECONDS = 0.25
"""How long a Complete row waits for the producer's next Ongoing row to share a commit with."""
STALE_STAMP_MICROS = 2_000_000
"""A commit that is decided this long after it took the time, as after an outage, takes it again."""

_logger = logging.getLogger("txstore")


class _Deferred(NamedTuple):
    """A transaction whose Complete row has been put off."""

    number: int
    since_seconds: float
    markers: Markers


class StateLogUpdate:
    """Adds planned rows to a state log, with the Parquet file that puts them in the journal.

    The plan runs again after each lost race. The file is kept for as long as it fits the plan.
    """

    def __init__(
        self,
        coordinator: "Coordinator",
        plan: Callable[[LogState[TransactionGroup]], Sequence[Row | EpochClosed]],
        restamp: Callable[[], None] | None = None,
    ) -> None:
        """`restamp` gives a commit the present time, for a plan whose stamp rivals may overtake."""
        self._restamp = restamp
        self._coordinator = coordinator
        self._command = Command[TransactionGroup, StateLogAction](
            plan, self._with_file, self._prepare if restamp else None
        )
        self._written: tuple[Sequence[Row], str, int] = ((), "", 0)

    def run(self, check: Check) -> TransactionGroup:
        """Write the rows that the plan asks for, and return a head that includes them."""
        return self._coordinator.log.turns.run(self._command, check)

    def write_file_early(self) -> None:
        """Write the journal file that `run` is likely to need. This alone changes no state."""
        log, backend = self._coordinator.log, self._coordinator.storage.backend
        # A shared entry has one file for all its rows, and a rival's commit outdates a stamp.
        is_wasted = self._restamp and log.is_shared and backend.has_slow_requests
        if not (log.turns.is_crowded or is_wasted):
            self._write_file()

    def _prepare(self) -> None:
        """Write the file while catching up. The rivals found meanwhile took the time earlier."""
        if self._restamp:
            self._restamp()
        self._write_file()

    def _write_file(self) -> None:
        try:
            self._command.alone(self._coordinator.log.known())
        except StorageError:
            raise
        except TxStoreError as error:
            # The state may be stale, and `run` will meet whatever is really wrong.
            _logger.debug("Could not write a journal file ahead of its commit: %s", error)

    def _with_file(
        self, state: LogState[TransactionGroup], planned: Sequence[StateLogAction]
    ) -> list[StateLogAction]:
        if not (rows := [action for action in planned if isinstance(action, Row)]):
            return list(planned)
        group, storage, head = self._coordinator.group, self._coordinator.storage, state.head
        written_rows, name, size = self._written
        if written_rows != rows or is_older(name, head.horizon_micros):
            name = storage.new_file_name(head.horizon_micros)
            data = encode_parquet(journal_file(group, rows), name, "snappy")
            storage.put(self._coordinator.log.layout.file_key(name), data)
            self._written = rows, name, (size := len(data))
        created = (
            [] if head.table else [TableCreated(group, storage.runtime.token(), rows[0].at_micros)]
        )
        return [*created, *planned, TableFile(name, size, head.rows, len(rows))]


class Coordinator:
    """Updates one transaction group's state log, and writes the markers that follow."""

    def __init__(self, logs: Logs, group: str) -> None:
        self.group = group
        self.storage = logs.storage
        self.log = logs.state_log(group)
        self.started_ids: set[str] = set()
        """The ids that this client has taken."""
        self._logs = logs
        self._begin_check = logs.witnesses.begin_check
        self._now = logs.storage.runtime.now_micros
        self._deferred: dict[str, _Deferred] = {}
        self._lingering_in: int | None = None
        """The process that has a thread in `_linger`. A forked child has none of its parent's."""

    def writer(self, row: Row) -> Writer:
        """Return the name under which a row's transaction appends."""
        return Writer(row.producer_id, row.transactional_id, self.group, row.number)

    def start(
        self, transactional_id: str, lease: Lease | None = None, *, may_commit_short: bool = False
    ) -> Row:
        """Take an id from whoever has it, and finish what they left."""
        token, now = self.storage.runtime.token(), self._now()
        producer_id, instance = int(token[:15], 16), lease.instance if lease else token

        def plan(head: TransactionGroup) -> list[Row]:
            if lease:
                transactions.check_lease(head, transactional_id, lease)
            return transactions.plan_start(
                head,
                transactional_id,
                producer_id,
                instance,
                now,
                may_commit_short=may_commit_short,
            )

        self.started_ids.add(transactional_id)
        check = self._begin_check()
        return self.finish(self._run(plan, check), transactional_id, check)

    def close(self, last: TransactionRef, markers: Markers) -> None:
        """Complete a producer's last transaction, and record that it will begin no other."""
        self.keep_complete_for_next(last.transactional_id, last.number)
        plan = partial(transactions.plan_close, last=last, at_micros=self._now())
        try:
            markers.confirm(check := self._begin_check())
            self._run(plan, check)
        except TxStoreError as error:
            # Anyone may write the Complete row later, and a skipped number does no harm.
            _logger.warning(
                'Could not record that "%s" has closed: %s', last.transactional_id, error
            )

    def register(self, ref: TransactionRef, registration: Registration, check: Check) -> None:
        """List partitions and consumer groups under a transaction."""
        # The same entry completes the id's previous transaction, if that was put off.
        deferred = self._deferred.pop(ref.transactional_id, None)
        update = StateLogUpdate(
            self, lambda state: transactions.plan_register(state.head, ref, registration)
        )
        try:
            if self.log.is_shared:
                # Other producers' entries cannot change these rows. So write the file first, and
                # keep those producers waiting only for the entry.
                update.write_file_early()
            update.run(check)
        except TxStoreError:
            if deferred:
                self._deferred[ref.transactional_id] = deferred
            raise

    def commit_update(
        self,
        ref: TransactionRef,
        commit: Commit,
        frees: Sequence[tuple[str, int]] = (),
        put_off: Registration | None = None,
    ) -> StateLogUpdate:
        """Return the update that is a transaction's commit point.

        `frees` has the `once` key and the number of each reverted transaction that had a key.
        `put_off` is the registration of a short commit, which goes into the same entry.
        """

        def plan(state: LogState[TransactionGroup]) -> list[Row]:
            nonlocal commit
            # A stamp must exceed the group's last one, and a changed stamp means a new journal
            # file. Where writers race, "the last plus one" would change after every lost race, so
            # an overtaken commit takes the time again. Where writers queue, it does not: its new
            # time would overtake everyone behind it, and make them all write their files again.
            now, is_overtaken = self._now(), state.head.last_stamp_micros >= commit.at_micros
            is_stale = now - commit.at_micros > STALE_STAMP_MICROS
            if is_stale or (is_overtaken and not self.storage.backend.queues_writers):
                commit = replace(commit, at_micros=now)
            is_repeat = self.is_repeat(state, ref.transactional_id, commit)
            # A key that has been freed and used again belongs to the later transaction.
            freed = tuple(key for key, number in frees if self.once_number(state, key) == number)
            decided = replace(commit, freed=freed)
            decide = partial(transactions.plan_commit, ref=ref, commit=decided, is_repeat=is_repeat)
            return transactions.registering_first(state.head, ref, put_off, decide)

        def restamp() -> None:
            nonlocal commit
            commit = replace(commit, at_micros=self._now())

        return StateLogUpdate(self, plan, restamp)

    def is_repeat(
        self, state: LogState[TransactionGroup], transactional_id: str, commit: Commit
    ) -> bool:
        """Whether an id has committed this key or micro-batch."""
        if (known := state.head.ids.get(transactional_id)) is None:
            return False
        if commit.once is not None:
            return self.once_number(state, once_key(known.row.producer_id, commit.once)) is not None
        return commit.batch is not None and transactions.has_batch(known, commit.batch)

    def once_number(self, state: LogState[TransactionGroup], key: str) -> int | None:
        """Return the transaction that holds a key, as `once_key` spells it, if any does."""
        item = self.log.item(state, ONCE, key)
        return (item and item.number) or None

    def abort(self, ref: TransactionRef, tried: Registration | None) -> Row:
        """Abort one's own transaction, and finish it.

        If it is not registered, it is left alone, unless `tried` is given to register it with.
        """
        abort = partial(transactions.plan_abort, ref=ref, at_micros=self._now())
        plan = partial(transactions.registering_first, ref=ref, registration=tried, plan=abort)
        check = self._begin_check()
        return self.finish(self._run(plan, check), ref.transactional_id, check)

    def time_out(
        self, head: TransactionGroup, writer: Writer, registration: Registration
    ) -> TransactionGroup:
        """Decide to abort a transaction that is unregistered and overdue. Return the head after."""
        plan = partial(
            transactions.plan_unregistered_timeout,
            writer=writer,
            registration=registration,
            at_micros=self._now(),
        )
        return self._run(plan, self._begin_check()) if plan(head) else head

    def recover(self, head: TransactionGroup, ids: Collection[str]) -> list[Row]:
        """Finish these ids' transactions if they are prepared or overdue. Return their rows."""
        finished = []
        for transactional_id in ids:
            row, now = head.ids[transactional_id].row, self._now()
            if transactions.is_overdue(row, now):
                head = self._run(
                    partial(
                        transactions.plan_timeout,
                        transactional_id=transactional_id,
                        number=row.number,
                        at_micros=now,
                    ),
                    self._begin_check(),
                )
            if head.ids[transactional_id].row.is_prepared:
                finished.append(self.finish(head, transactional_id))
        return finished

    def finish(
        self, head: TransactionGroup, transactional_id: str, check: Check | None = None
    ) -> Row:
        """Write the markers and the Complete row of an id's transaction, if it is prepared."""
        row = head.ids[transactional_id].row
        if row.is_prepared:
            check = check or self._begin_check()
            self.mark(head, row, check)
            self._complete(transactional_id, row.number, check)
        return row

    def mark(self, head: TransactionGroup, row: Row, check: Check) -> None:
        """Write a prepared transaction's markers."""
        write_markers(self.storage.runtime, self._marker_writes(head, row), check)

    def mark_unchecked(self, head: TransactionGroup, row: Row, check: Check) -> Markers:
        """Do as `mark` does, but leave the floor checks to whoever needs them."""
        return Markers.written(self.storage.runtime, self._marker_writes(head, row), check)

    def markings(self, topic: str, rows: Sequence[Row]) -> list[Marking]:
        """Return the markers that some prepared transactions have in one topic."""
        return [
            (self._marker(row), row.targets.topics[topic])
            for row in rows
            if topic in row.targets.topics
        ]

    def complete_soon(
        self, transactional_id: str, number: int, markers: Markers, check: Check, *, linger: bool
    ) -> None:
        """Record that one's own markers are written: now, or with the next Ongoing row."""
        now_seconds = self.storage.runtime.monotonic()
        self._deferred[transactional_id] = _Deferred(number, now_seconds, markers)
        if not (linger and self._start_lingering()):
            self.complete_deferred([transactional_id], check)

    def put_off_complete(self, transactional_id: str, seconds: float) -> None:
        """Let an id's Complete row wait so much longer, for a commit that has been begun."""
        if deferred := self._deferred.get(transactional_id):
            since_seconds = self.storage.runtime.monotonic() + seconds
            self._deferred[transactional_id] = deferred._replace(since_seconds=since_seconds)

    def keep_complete_for_next(self, transactional_id: str, number: int) -> None:
        """Leave a transaction's Complete row to the entry that its producer is about to write."""
        if (deferred := self._deferred.get(transactional_id)) and deferred.number == number:
            self._deferred.pop(transactional_id, None)

    def complete_deferred(
        self, ids: Collection[str] | None = None, check: Check | None = None
    ) -> None:
        """Write the Complete rows that this client has put off."""
        for transactional_id in list(self._deferred) if ids is None else ids:
            if (deferred := self._deferred.get(transactional_id)) is None:
                continue
            try:
                begun_check = check or self._begin_check()
                deferred.markers.confirm(begun_check)
                self._complete(transactional_id, deferred.number, begun_check)
            except TxStoreError as error:
                # The outcome and the markers stand without it, and anyone may write it later.
                _logger.warning(
                    'Could not complete a transaction of "%s": %s', transactional_id, error
                )
            if self._deferred.get(transactional_id) == deferred:
                self._deferred.pop(transactional_id, None)

    def _start_lingering(self) -> bool:
        """Make sure that a thread will write the deferred rows. Return False if none can start."""
        if self._lingering_in != os.getpid():
            self._lingering_in = os.getpid()
            try:
                self.storage.runtime.detach(self._linger)
            except RuntimeError:
                # From 3.12 on, Python starts no thread for a commit that is made at exit.
                self._lingering_in = None
                return False
        return True

    def _linger(self) -> None:
        while True:
            self.storage.runtime.sleep(LINGER_SECONDS)
            due = self.storage.runtime.monotonic() - LINGER_SECONDS
            self.complete_deferred(
                [id_ for id_, (_, since, _) in self._deferred.copy().items() if since <= due]
            )
            # This comes first, so that either this thread or `complete_soon` sees the other.
            self._lingering_in = None
            if not self._deferred or self._lingering_in:
                return
            self._lingering_in = os.getpid()

    def _complete(self, transactional_id: str, number: int, check: Check) -> None:
        now = self._now()
        self._run(
            lambda head: transactions.plan_complete(head, transactional_id, number, now), check
        )

    def _marker_writes(self, head: TransactionGroup, row: Row) -> list[TargetWrite[Any]]:
        # Unmarked commits with earlier stamps are marked first, so that every topic has the
        # group's commits in the same order.
        commits = head.prepared_commits()
        rows = commits[: commits.index(row) + 1] if row in commits else [row]
        return [self._topic_markers(topic, rows) for topic in row.targets.topics] + [
            self._group_marker(group, row) for group in row.targets.groups
        ]

    def _topic_markers(self, topic: str, rows: Sequence[Row]) -> TargetWrite[Topic]:
        markers = self.markings(topic, rows)
        return TargetWrite(
            self._logs,
            self._logs.topic(topic),
            [marker.writer for marker, _ in markers],
            lambda state: plan_markers(state.head, markers),
        )

    def _group_marker(self, group: str, row: Row) -> TargetWrite[ConsumerGroup]:
        marker, log = self._marker(row), self._logs.consumer_group(group)
        return TargetWrite(
            self._logs, log, [marker.writer], lambda state: plan_group_marker(state.head, marker)
        )

    def _marker(self, row: Row) -> Marker:
        return Marker(self.writer(row), row.stamp_micros)

    def _run(
        self, plan: Callable[[TransactionGroup], Sequence[Row | EpochClosed]], check: Check
    ) -> TransactionGroup:
        return StateLogUpdate(self, lambda state: plan(state.head)).run(check)
