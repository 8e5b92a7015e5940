"""Everything that one process does with a store should share its cached logs and coordinators.

The `Client` holds them. It also does the one chore that falls to every reader in a store with no
server: finishing transactions whose producers died, since those hold readers back.
"""

import logging
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import msgspec

from txstore.client.coordinator import Coordinator
from txstore.client.engine import Engine
from txstore.client.logs import Logs
from txstore.client.targets import TargetLog, abort_orphan, is_orphan
from txstore.client.topic_handle import TopicHandle
from txstore.errors import (
    Advice,
    CorruptStoreError,
    InvalidStateError,
    StorageError,
    UnsupportedFormatError,
)
from txstore.protocol import paths
from txstore.protocol.machine import NEVER
from txstore.protocol.names import check_name
from txstore.protocol.orphans import as_aborted
from txstore.protocol.planner import Cut
from txstore.protocol.producers import Writer
from txstore.protocol.registrations import Registration
from txstore.protocol.state_log import Row, TransactionGroup
from txstore.protocol.topic import PLAIN, Topic
from txstore.protocol.transactions import (
    is_complete,
    is_unregistered,
    ongoing_row,
    orphan_row,
    time_of,
)
from txstore.storage.envelope import damaged, seal, unseal
from txstore.storage.log.checkpoints import LogState
from txstore.storage.runtime import parallel
from txstore.storage.storage import Storage, StoreChangedError

DEFAULT_GROUP = "default"

_logger = logging.getLogger("txstore")


class _Binding(msgspec.Struct):
    """The stored file that ties a transactional id to its transaction group."""

    store_id: str
    transactional_id: str
    transaction_group: str


class Client:
    """What producers, consumers, snapshots and maintenance share."""

    def __init__(self, storage: Storage, engine_for: Callable[[object], Engine | None]) -> None:
        """`engine_for` returns the engine that a DataFrame, session or schema belongs to."""
        self.storage = storage
        self.runtime = storage.runtime
        self.logs = Logs(storage)
        self.engine_for = engine_for
        self.alterations = 0
        """Rises whenever it alters a topic, so that its producers look at the columns at once."""
        self._coordinators: dict[str, Coordinator] = {}
        self._warned_about: dict[int, Writer] = {}

    def engine(self, session: object) -> Engine:
        """Return the engine of a session."""
        if (engine := self.engine_for(session)) is None:
            raise InvalidStateError(
                f"A SparkSession is needed here, not a {type(session).__name__}. "
                "Without Spark, use read_arrow, scan or poll."
            )
        return engine

    def topic(self, name: str) -> TopicHandle:
        """Return the handle of a topic, whether or not it exists."""
        return TopicHandle(name, self.logs.topic(name), self.storage)

    def coordinator(self, group: str) -> Coordinator:
        """Return a transaction group's coordinator."""
        check_name("transaction group", group)
        return self._coordinators.get(group) or self._coordinators.setdefault(
            group, Coordinator(self.logs, group)
        )

    def transaction_groups(self) -> dict[str, LogState[TransactionGroup]]:
        """Return the fresh state of every transaction group."""
        states = parallel(self.runtime, [log.refresh for log in self.logs.state_logs()])
        return {state.head.table.group: state for state in states if state.head.table}

    def complete_deferred(self) -> None:
        """Write the Complete rows that this client's busy producers have put off."""
        for coordinator in list(self._coordinators.values()):
            coordinator.complete_deferred()

    def group_of(self, transactional_id: str) -> str | None:
        """Return the transaction group of an id, if it has ever been used."""
        key = _binding_key(transactional_id)
        data = self._binding(key, transactional_id)
        return None if data is None else self._bound_group(key, data, transactional_id)

    def bind(self, transactional_id: str, group: str | None) -> Coordinator:
        """Return an id's coordinator, tying the id to a transaction group at its first use.

        Fencing works within one group, so an id that could be used in two would escape it.
        """
        key = _binding_key(transactional_id)
        wanted = DEFAULT_GROUP if group is None else check_name("transaction group", group)
        if (data := self._binding(key, transactional_id)) is None:
            self.logs.witnesses.check_before_writing()
            binding = _Binding(self.storage.store_id, transactional_id, wanted)
            data = self.storage.create_or_read(key, seal(binding))
        bound = self._bound_group(key, data or b"", transactional_id)
        self.storage.make_durable(paths.IDS)
        if group not in (None, bound):
            raise InvalidStateError(
                f'Producer "{transactional_id}" belongs to transaction group "{bound}", not '
                f'"{group}". Leave transaction_group out, or use a new id.'
            )
        return self.coordinator(bound)

    def stable_state(self, topic: str) -> LogState[Topic]:
        """Return a topic's fresh state, after finishing whatever holds its readers back."""
        log = self.logs.topic(topic)
        state = log.refresh()
        if writers := open_writers(state.head):
            self.unblock_readers(log, writers)
            return self.refresh_unblocked(topic, writers)
        return state

    def refresh_unblocked(self, topic: str, writers: Iterable[Writer]) -> LogState[Topic]:
        """Return a topic's fresh state, once `unblock_readers` has been called for `writers`."""
        log, heads = self.logs.topic(topic), self.known_group_heads(writers)
        state = log.refresh()
        check_markers(self.logs, log, state.number, open_writers(state.head), heads)
        return self.without_orphans(state, heads)

    def without_orphans(self, state: LogState[Topic], groups: Container[str]) -> LogState[Topic]:
        """Return a state, only to read, in which some groups' known orphans count as aborted."""
        for writer in open_writers(state.head):
            if writer.group in groups and is_orphan(self.logs, writer):
                head, changes = as_aborted(state.head, writer)
                state = replace(state, head=head, recent=(*state.recent, (state.number, changes)))
        return state

    def known_group_heads(self, writers: Iterable[Writer]) -> dict[str, TransactionGroup]:
        """Return the last state seen of some transactions' groups."""
        return {writer.group: self.logs.state_log(writer.group).known().head for writer in writers}

    def unblock_readers(self, log: TargetLog, writers: Iterable[Writer]) -> int:
        """Do as `end_abandoned` does, as far as this client is able to write.

        Return the earliest deadline among the rest, at which it is worth trying again.
        """
        by_group: dict[str, list[Writer]] = {}
        for writer in writers:
            by_group.setdefault(writer.group, []).append(writer)
        works = [partial(self._unblock_group, log, own) for own in by_group.values()]
        rows = [row for unfinished in parallel(self.runtime, works) for row in unfinished]
        now = self.runtime.now_micros()
        deadlines = (row.deadline_micros or 0 for row in rows)
        return min((deadline for deadline in deadlines if deadline >= now), default=NEVER)

    def end_abandoned(
        self, log: TargetLog, writers: Sequence[Writer], head: TransactionGroup | None = None
    ) -> list[Row]:
        """End those of one group's transactions in a log that are prepared, overdue or orphans.

        `head` is a fresh one of their state log. Return a row for each transaction that was ended.
        """
        coordinator, ended = self.coordinator(writers[0].group), []
        head = head or coordinator.log.refresh().head
        for writer, registration in _unregistered(log, writers).items():
            if (known := head.ids.get(writer.transactional_id or "")) is None:
                continue
            head = coordinator.time_out(head, writer, registration)
            if is_orphan(self.logs, writer):
                abort_orphan(log, writer)
                ended.append(orphan_row(known.row, writer.number, registration))
        ids = [id_ for id_, known in head.ids.items() if coordinator.writer(known.row) in writers]
        return [*ended, *coordinator.recover(head, ids)]

    def unregistered_by_log(self) -> dict[TargetLog, list[Writer]]:
        """Search every topic and consumer group for the appends of short commits that are open."""
        logs: list[TargetLog] = [*self.logs.topics(), *self.logs.consumer_groups()]
        found = parallel(self.runtime, [partial(_search, log) for log in logs])
        return {log: writers for log, writers in zip(logs, found, strict=True) if writers}

    def abort_orphans(self, transactional_id: str) -> None:
        """Abort what an id's fenced producers have appended without registering it."""
        for log, writers in self.unregistered_by_log().items():
            for writer in writers:
                if writer.transactional_id == transactional_id and is_orphan(self.logs, writer):
                    abort_orphan(log, writer)

    def open_rows(
        self, log: TargetLog, writers: Sequence[Writer], head: TransactionGroup
    ) -> dict[Writer, Row]:
        """Return the rows of one group's transactions in a log: written, or else put off."""
        rows, unregistered = {}, _unregistered(log, writers)
        for writer in writers:
            if (known := head.ids.get(writer.transactional_id or "")) is None:
                continue
            if known.row.number == writer.number:
                rows[writer] = known.row
            elif writer in unregistered and is_unregistered(known.row, writer.number):
                rows[writer] = ongoing_row(known.row, writer.number, unregistered[writer])
            elif writer in unregistered and is_orphan(self.logs, writer):
                rows[writer] = orphan_row(known.row, writer.number, unregistered[writer])
        return rows

    def take_cut(self) -> tuple[Cut, dict[str, TransactionGroup]]:
        """Return a cut of all that has been committed, and the heads of the state logs it is from.

        Read topics only afterwards. A transaction appends its records before it commits, so a topic
        that is read later has the records of every commit in the cut.
        """
        heads = {group: state.head for group, state in self.transaction_groups().items()}
        stamps = {group: head.last_stamp_micros for group, head in heads.items()}
        # These commits are decided, but some of their topics may still lack the marker.
        prepared = {
            self.coordinator(group).writer(row): row.stamp_micros or 0
            for group, head in heads.items()
            for row in head.prepared_commits()
        }
        return Cut(stamps | {PLAIN: NEVER - 1}, prepared), heads

    def _unblock_group(self, log: TargetLog, writers: list[Writer]) -> list[Row]:
        head = self.logs.state_log(writers[0].group).refresh().head
        rows_by_writer = self.open_rows(log, writers, head)
        rows = list(rows_by_writer.values())
        if self.storage.read_only:
            for writer, row in rows_by_writer.items():
                if not is_orphan(self.logs, writer):
                    self._warn_once(writer, row)
            return rows
        try:
            self.end_abandoned(log, writers, head)
        except StorageError as error:
            # A reader that may not write can still read what is stable.
            _logger.warning("Could not finish a transaction that holds readers back: %s", error)
        return [row for row in rows if row.state == "Ongoing"]

    def _warn_once(self, writer: Writer, row: Row) -> None:
        if self._warned_about.get(writer.producer_id) != writer:
            self._warned_about[writer.producer_id] = writer
            _logger.warning(
                'Transaction %d of producer "%s" (%s, deadline %s) holds readers back, and a '
                "read-only store does not finish it. %s",
                row.number,
                row.transactional_id,
                row.state,
                f"{time_of(row.deadline_micros or 0):%Y-%m-%dT%H:%M:%SZ}",
                Advice(
                    python="If it stays, run store.recover().",
                    command_line="If it stays, run `txstore recover`.",
                ),
            )

    def _binding(self, key: str, transactional_id: str) -> bytes | None:
        """Return an id's binding file, or None for a new id. Raise if the file has been lost."""
        if (data := self.storage.get(key)) is not None:
            return data
        self.logs.witnesses.check()
        if not any(
            transactional_id in state.head.ids for state in self.transaction_groups().values()
        ):
            return None
        # Another client may have begun to use the id since the first look. It writes the file
        # before the id's first row, so only a file that is still missing has been lost.
        if (data := self.storage.get(key)) is None:
            raise damaged(self.storage.locate(key), "it is missing, though its id has been used")
        return data

    def _bound_group(self, key: str, data: bytes, transactional_id: str) -> str:
        binding = unseal(data, _Binding, self.storage.locate(key))
        self.storage.check_own(key, binding.store_id)
        if binding.transactional_id != transactional_id:
            raise damaged(self.storage.locate(key), f'it is that of "{binding.transactional_id}"')
        return binding.transaction_group


def fresh_writer(client: Client) -> Writer:
    """Return a new identity for writing outside transactions."""
    return Writer(int(client.runtime.token()[:15], 16))


def open_writers(topic: Topic) -> list[Writer]:
    """Return the transactions that have records or a correction in a topic, and no marker yet."""
    writing = (range_.writer for partition in topic.partitions for range_ in partition.open)
    correcting = (kept.writer for kept in topic.corrections.kept if kept.stamp_micros is None)
    return list(dict.fromkeys([*writing, *correcting]))


def check_markers(
    logs: Logs,
    log: TargetLog,
    last_number: int,
    unmarked: Iterable[Writer],
    heads: Mapping[str, TransactionGroup],
) -> None:
    """Raise if a log lacks a marker that a state log records as written: it has lost its end.

    `heads` must have been read before the log, or a marker written in between would look lost.
    Unnoticed, a loss would hide a committed transaction's records and hold readers back for ever.
    """
    for writer in unmarked:
        if is_complete(heads, writer) and not is_orphan(logs, writer):
            log.check_unchanged()
            raise damaged(
                logs.storage.locate(log.layout.entry_key(last_number + 1)),
                f"it is missing, for the log lacks the marker that transaction {writer.number} "
                f'of "{writer.transactional_id}" wrote',
            )


def _search(log: TargetLog) -> list[Writer]:
    """Return a log's open short commits. One that cannot be read must not stop work on the rest."""
    try:
        return list(log.refresh().head.producers.unregistered())
    except (CorruptStoreError, UnsupportedFormatError) as error:
        if isinstance(error, StoreChangedError):
            raise
        _logger.warning("Could not search a log for abandoned transactions: %s", error)
        return []


def _unregistered(log: TargetLog, writers: Container[Writer]) -> dict[Writer, Registration]:
    found = log.known().head.producers.unregistered()
    return {writer: registration for writer, registration in found.items() if writer in writers}


def _binding_key(transactional_id: str) -> str:
    return paths.binding_key(check_name("transactional id", transactional_id))
