"""One process's connection to a store: its logs, its coordinators, and who it may unblock."""

import logging
from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from txstore.client.coordinator import Coordinator
from txstore.client.engine import Engine
from txstore.client.logs import Logs
from txstore.errors import InvalidStateError, StorageError
from txstore.protocol.journal import Journal, Row
from txstore.protocol.machine import NEVER
from txstore.protocol.names import check_name, segment
from txstore.protocol.producers import Writer
from txstore.protocol.topic import Topic
from txstore.protocol.transactions import time_of
from txstore.storage.checkpoints import View
from txstore.storage.envelope import damaged, seal, unseal
from txstore.storage.runtime import parallel
from txstore.storage.site import Site

DEFAULT_GROUP = "default"

_logger = logging.getLogger("txstore")


class _Binding(msgspec.Struct):
    transactional_id: str
    transaction_group: str


class Client:
    """What producers, consumers, snapshots and maintenance share."""

    def __init__(self, site: Site, engine_for: Callable[[object], Engine | None]) -> None:
        """`engine_for` returns the engine that a DataFrame, session or schema belongs to."""
        self.site = site
        self.runtime = site.runtime
        self.logs = Logs(site)
        self.engine_for = engine_for
        self._coordinators: dict[str, Coordinator] = {}
        self._reported: dict[int, Writer] = {}

    def engine(self, session: object) -> Engine:
        """Return the engine of a session."""
        if (engine := self.engine_for(session)) is None:
            raise InvalidStateError(
                f"A SparkSession is needed here, not a {type(session).__name__}. "
                "Without Spark, use read_arrow, scan or poll."
            )
        return engine

    def coordinator(self, group: str) -> Coordinator:
        """Return a transaction group's coordinator."""
        check_name("transaction group", group)
        return self._coordinators.get(group) or self._coordinators.setdefault(
            group, Coordinator(self.logs, group)
        )

    def journals(self) -> dict[str, View[Journal]]:
        """Return the fresh state of every transaction group."""
        views = parallel(self.runtime, [log.refresh for log in self.logs.journals()])
        return {view.head.table.group: view for view in views if view.head.table}

    def complete_deferred(self) -> None:
        """Write the Complete rows that this client's busy producers have put off."""
        for coordinator in list(self._coordinators.values()):
            coordinator.complete_deferred()

    def group_of(self, transactional_id: str) -> str | None:
        """Return the transaction group of an id, if it has ever been used."""
        key = _binding_key(transactional_id)
        data = self.site.get(key)
        return None if data is None else self._bound_group(key, data, transactional_id)

    def bind(self, transactional_id: str, group: str | None) -> Coordinator:
        """Return an id's coordinator. Its first use fixes the group, or fencing would leak."""
        key = _binding_key(transactional_id)
        wanted = DEFAULT_GROUP if group is None else check_name("transaction group", group)
        data = self.site.get(key) or self.site.claim(key, seal(_Binding(transactional_id, wanted)))
        bound = self._bound_group(key, data or b"", transactional_id)
        self.site.make_durable("ids")
        if group not in (None, bound):
            raise InvalidStateError(
                f'Producer "{transactional_id}" belongs to transaction group "{bound}", not '
                f'"{group}". Leave transaction_group out, or use a new id.'
            )
        return self.coordinator(bound)

    def stable_view(self, topic: str) -> View[Topic]:
        """Return a topic's fresh state, after finishing whatever holds its readers back."""
        log = self.logs.topic(topic)
        view = log.refresh()
        if writers := open_writers(view.head):
            self.release(writers)
            return log.refresh()
        return view

    def release(self, writers: Iterable[Writer]) -> int:
        """Finish those of some transactions that are prepared or overdue.

        Return the earliest deadline among the rest, at which it is worth trying again.
        """
        by_group: dict[str, list[Writer]] = {}
        for writer in writers:
            by_group.setdefault(writer.group, []).append(writer)
        works = [partial(self._release, group, held) for group, held in by_group.items()]
        rows = [row for left in parallel(self.runtime, works) for row in left]
        now = self.runtime.now_micros()
        return min((at for row in rows if (at := row.deadline_micros or 0) >= now), default=NEVER)

    def _release(self, group: str, writers: list[Writer]) -> list[Row]:
        coordinator = self.coordinator(group)
        journal = coordinator.log.refresh().head
        rows = [
            known.row for known in journal.ids.values() if coordinator.writer(known.row) in writers
        ]
        if self.site.read_only:
            for row in rows:
                self._report(coordinator.writer(row), row)
            return rows
        try:
            coordinator.recover(journal, [row.transactional_id for row in rows])
        except StorageError as error:
            # A reader that may not write can still read what is stable.
            _logger.warning("Could not finish a transaction that holds readers back: %s", error)
        return [row for row in rows if row.state == "Ongoing"]

    def _report(self, writer: Writer, row: Row) -> None:
        if self._reported.get(writer.producer_id) != writer:
            self._reported[writer.producer_id] = writer
            _logger.warning(
                'Transaction %d of producer "%s" (%s, deadline %s) holds readers back, and a '
                "read-only store does not finish it. If it stays, run store.recover().",
                row.number,
                row.transactional_id,
                row.state,
                f"{time_of(row.deadline_micros or 0):%Y-%m-%dT%H:%M:%SZ}",
            )

    def _bound_group(self, key: str, data: bytes, transactional_id: str) -> str:
        binding = unseal(data, _Binding, self.site.locate(key))
        if binding.transactional_id != transactional_id:
            raise damaged(self.site.locate(key), f'it is that of "{binding.transactional_id}"')
        return binding.transaction_group


def open_writers(topic: Topic) -> list[Writer]:
    """Return the transactions that have records in a topic and no marker yet."""
    return list(dict.fromkeys(taken.writer for each in topic.partitions for taken in each.open))


def _binding_key(transactional_id: str) -> str:
    return f"ids/{segment(check_name('transactional id', transactional_id))}"
