"""What a Kafka broker's transaction coordinator does, done by whichever client needs it."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial

from msgspec.structs import replace

from txstore.client.logs import Logs
from txstore.errors import StorageError, TxStoreError
from txstore.protocol import transactions
from txstore.protocol.appends import plan_markers
from txstore.protocol.journal import (
    ONCE,
    Journal,
    JournalAction,
    Row,
    TableCreated,
    TableFile,
    Targets,
    once_key,
)
from txstore.protocol.names import is_older
from txstore.protocol.offsets import plan_group_marker
from txstore.protocol.producers import Marker, Writer
from txstore.protocol.transactions import Commit, Lease, Ticket
from txstore.storage.checkpoints import View
from txstore.storage.delta import journal_table
from txstore.storage.parquet import encode_parquet
from txstore.storage.runtime import parallel

LINGER_SECONDS = 0.25
"""How long a Complete row waits for the producer's next Ongoing row to share a commit with."""
STALE_STAMP_MICROS = 2_000_000
"""A commit that is decided this long after it took the time, as after an outage, takes it again."""

_logger = logging.getLogger("txstore")


class Command:
    """A decision on a state log, with the Parquet file that makes its rows part of the table."""

    def __init__(
        self, coordinator: "Coordinator", plan: Callable[[View[Journal]], Sequence[Row]]
    ) -> None:
        self._coordinator = coordinator
        self._plan = plan
        self._written: tuple[Sequence[Row], str, int] = ((), "", 0)

    def run(self) -> Journal:
        """Carry the command out, and return a state in which it has been."""
        return self._coordinator.log.update(self._decide).head

    def rehearse(self) -> None:
        """Write the file that the command is likely to need, which commits nothing."""
        try:
            self._decide(self._coordinator.log.known())
        except StorageError:
            raise
        except TxStoreError as error:
            # The state may be stale, and `run` will meet whatever is really wrong.
            _logger.debug("Could not write a journal file ahead of its commit: %s", error)

    def _decide(self, view: View[Journal]) -> list[JournalAction]:
        if not (rows := self._plan(view)):
            return []
        group, site, journal = self._coordinator.group, self._coordinator.site, view.head
        held, name, size = self._written
        if held != rows or is_older(name, journal.horizon_micros):
            name = site.new_file_name(journal.horizon_micros)
            data = encode_parquet(journal_table(group, rows), name, "snappy")
            site.put(f"{self._coordinator.log.layout.folder}/{name}", data)
            self._written = rows, name, (size := len(data))
        created = (
            [] if journal.table else [TableCreated(group, site.runtime.token(), rows[0].at_micros)]
        )
        return [*created, *rows, TableFile(name, size, journal.rows, len(rows))]


class Coordinator:
    """The commands on one transaction group's state log, and the markers that follow them."""

    def __init__(self, logs: Logs, group: str) -> None:
        self.group = group
        self.site = logs.site
        self.log = logs.journal(group)
        self._logs = logs
        self._now = logs.site.runtime.now_micros
        self._deferred: dict[str, tuple[int, float]] = {}
        self._is_lingering = False

    def writer(self, row: Row) -> Writer:
        """Return the name under which a row's transaction appends."""
        return Writer(row.producer_id, row.transactional_id, self.group, row.number)

    def start(self, transactional_id: str, lease: Lease | None = None) -> Row:
        """Take an id from whoever has it, and finish what they left."""
        token, now = self.site.runtime.token(), self._now()
        producer_id, instance = int(token[:15], 16), lease.instance if lease else token

        def plan(journal: Journal) -> list[Row]:
            if lease:
                transactions.check_lease(journal, transactional_id, lease)
            return transactions.plan_start(journal, transactional_id, producer_id, instance, now)

        return self.finish(self._run(plan), transactional_id)

    def register(
        self, ticket: Ticket, targets: Targets, tags: dict[str, str], timeout_micros: int
    ) -> None:
        """List partitions and consumer groups under a transaction."""
        deferred, now = self._deferred.pop(ticket.transactional_id, None), self._now()
        command = Command(
            self,
            lambda view: transactions.plan_register(
                view.head, ticket, targets, tags, now, timeout_micros
            ),
        )
        try:
            if self.log.is_shared:
                # Rivals do not change these rows, so they need not wait while the file is written.
                command.rehearse()
            command.run()
        except TxStoreError:
            if deferred:
                self._deferred[ticket.transactional_id] = deferred
            raise

    def commit_command(self, ticket: Ticket, commit: Commit) -> Command:
        """Return the command that is a transaction's commit point."""

        def plan(view: View[Journal]) -> list[Row]:
            nonlocal commit
            # Where writers race, a stamp just above the last would change with each that won. Where
            # they queue, a new one would pass those of all behind, whose files are written by now.
            now, is_overtaken = self._now(), view.head.last_stamp_micros >= commit.at_micros
            is_stale = now - commit.at_micros > STALE_STAMP_MICROS
            if is_stale or (is_overtaken and self.site.backend.remote):
                commit = replace(commit, at_micros=now)
            is_repeat = self.is_repeat(view, ticket.transactional_id, commit)
            return transactions.plan_commit(view.head, ticket, commit, is_repeat=is_repeat)

        return Command(self, plan)

    def is_repeat(self, view: View[Journal], transactional_id: str, commit: Commit) -> bool:
        """Whether an id has committed this key or micro-batch."""
        if (known := view.head.ids.get(transactional_id)) is None:
            return False
        if commit.once is not None:
            return once_key(known.row.producer_id, commit.once) in self.log.items(view, ONCE)
        return commit.batch is not None and transactions.has_batch(known, commit.batch)

    def abort(self, ticket: Ticket) -> Row:
        """Abort one's own transaction, if it was ever opened, and finish it."""
        plan = partial(transactions.plan_abort, ticket=ticket, at_micros=self._now())
        return self.finish(self._run(plan), ticket.transactional_id)

    def recover(self, journal: Journal, ids: Collection[str]) -> list[Row]:
        """Finish these ids' transactions if they are prepared or overdue. Return their rows."""
        finished = []
        for transactional_id in ids:
            row, now = journal.ids[transactional_id].row, self._now()
            if transactions.is_overdue(row, now):
                journal = self._run(
                    partial(
                        transactions.plan_timeout,
                        transactional_id=transactional_id,
                        number=row.number,
                        at_micros=now,
                    )
                )
            if journal.ids[transactional_id].row.is_prepared:
                finished.append(self.finish(journal, transactional_id))
        return finished

    def finish(self, journal: Journal, transactional_id: str) -> Row:
        """Write the markers and the Complete row of an id's transaction, if it is prepared."""
        row = journal.ids[transactional_id].row
        if row.is_prepared:
            self.mark(journal, row)
            self._complete(transactional_id, row.number)
        return row

    def mark(self, journal: Journal, row: Row) -> None:
        """Write a prepared transaction's markers."""
        # Commits that were stamped earlier go first, so that every topic has them in one order.
        commits = journal.prepared_commits()
        rows = commits[: commits.index(row) + 1] if row in commits else [row]
        parallel(
            self.site.runtime,
            [partial(self._mark_topic, topic, rows) for topic in row.targets.topics]
            + [partial(self._mark_group, group, row) for group in row.targets.groups],
        )

    def complete_soon(self, transactional_id: str, number: int, *, linger: bool) -> None:
        """Record that one's own markers are written: now, or with the next Ongoing row."""
        self._deferred[transactional_id] = (number, self.site.runtime.monotonic())
        if not linger:
            self.complete_deferred([transactional_id])
        elif not self._is_lingering:
            self._is_lingering = True
            self.site.runtime.detach(self._linger)

    def complete_deferred(self, ids: Collection[str] | None = None) -> None:
        """Write the Complete rows that this client has put off."""
        for transactional_id in list(self._deferred) if ids is None else ids:
            if (deferred := self._deferred.get(transactional_id)) is None:
                continue
            try:
                self._complete(transactional_id, deferred[0])
            except TxStoreError as error:
                # The outcome and the markers stand without it, and anyone may write it later.
                _logger.warning(
                    'Could not complete a transaction of "%s": %s', transactional_id, error
                )
            if self._deferred.get(transactional_id) == deferred:
                self._deferred.pop(transactional_id, None)

    def _linger(self) -> None:
        while self._is_lingering:
            self.site.runtime.sleep(LINGER_SECONDS)
            due = self.site.runtime.monotonic() - LINGER_SECONDS
            self.complete_deferred(
                [id_ for id_, held in self._deferred.copy().items() if held[1] <= due]
            )
            self._is_lingering = bool(self._deferred)

    def _complete(self, transactional_id: str, number: int) -> None:
        now = self._now()
        self._run(
            lambda journal: transactions.plan_complete(journal, transactional_id, number, now)
        )

    def _mark_topic(self, topic: str, rows: Sequence[Row]) -> None:
        markers = [
            (self._marker(row), row.targets.topics[topic])
            for row in rows
            if topic in row.targets.topics
        ]
        self._logs.topic(topic).update(lambda view: plan_markers(view.head, markers))

    def _mark_group(self, group: str, row: Row) -> None:
        marker = self._marker(row)
        self._logs.consumer_group(group).update(lambda view: plan_group_marker(view.head, marker))

    def _marker(self, row: Row) -> Marker:
        return Marker(self.writer(row), row.stamp_micros)

    def _run(self, plan: Callable[[Journal], Sequence[Row]]) -> Journal:
        return Command(self, lambda view: plan(view.head)).run()
