"""`revert` and `restore`: going back by going forward.

Neither removes anything from a log. Each works out a `Difference` between the table as it is and
as it should be, and stages it as an ordinary correction: what must go is withdrawn, and what must
come back is written again at new offsets. Working out a difference writes nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from txstore.client.client import Client
from txstore.client.correcting.basis import current, expiry_as_conflict, secure
from txstore.client.correcting.originals import Original
from txstore.client.draft_manifests import Contribution
from txstore.client.pinned import PinnedTopic
from txstore.client.snapshot import Snapshot, pinned_in
from txstore.errors import InvalidStateError, NotFoundError
from txstore.protocol import scopes
from txstore.protocol.guards import Guard, conflict
from txstore.protocol.planner import FileScan, Plan, Selection, check_not_compacted_away
from txstore.protocol.scopes import Scope
from txstore.protocol.sequencing import check_correctable
from txstore.protocol.topic import DataFile
from txstore.records.keys import last_rows
from txstore.records.statistics import statistics_of
from txstore.records.system_columns import (
    COMMITTED_AT,
    OFFSET,
    RETRACTS,
    TOMBSTONE,
    TRANSACTION_NUMBER,
    TRANSACTIONAL_ID,
)
from txstore.storage.files import copying
from txstore.storage.files.copying import Among
from txstore.storage.files.datafiles import Offsets
from txstore.storage.files.latest import is_among
from txstore.storage.files.scanner import Query, concat, scan

_NONE: Offsets = np.empty(0, np.int64)
_ORIGIN = (TRANSACTIONAL_ID, TRANSACTION_NUMBER)


class PartitionDifference(NamedTuple):
    """The ascending offsets of the records to withdraw, and of those to write again."""

    partition: int
    withdrawn: Offsets
    rewritten: Offsets


@dataclass(frozen=True)
class Difference:
    """What it takes to make one topic as it should be."""

    pinned: PinnedTopic
    partitions: Iterable[PartitionDifference]
    scope: Scope

    def stage(self) -> Contribution:
        """Copy the records, and return the files with their guard."""
        pinned, topic_files = current(self.pinned)
        withdrawal: copying.CopyAs = "tombstone" if pinned.settings.is_compacted else "retraction"
        withdrawals: list[DataFile] = []
        records: list[DataFile] = []
        with expiry_as_conflict(pinned):
            for partition, withdrawn, rewritten in self.partitions:
                files = pinned.contents[partition].files
                withdrawals += copying.copy(topic_files, files, withdrawn, withdrawal)
                records += copying.copy(topic_files, files, rewritten, "record")
            secure(pinned)
        guard = Guard(pinned.basis, self.scope, adds_records=bool(records))
        return Contribution(topic_files.settings, (*withdrawals, *records), (guard,))


def restoration(pinned: PinnedTopic, earlier: PinnedTopic, own: Sequence[DataFile]) -> Difference:
    """Return what makes a topic equal to an earlier snapshot of it."""
    check_correctable(pinned.settings, "a restore")
    if own:
        raise InvalidStateError(
            f'This transaction has already changed topic "{pinned.settings.name}". Restore it '
            "first, or leave it out with topics=."
        )
    if earlier.settings.id != pinned.settings.id:
        raise NotFoundError(
            f'Topic "{pinned.settings.name}" was deleted and created again since that snapshot, '
            "so its records are gone. Leave it out with topics=."
        )
    # The earlier snapshot's own files may hold records that have since been erased or expired.
    past = pinned.at(earlier.basis.stamps)
    check_not_compacted_away(past.head, past.settings, past.cut)
    differences = partial(_key_differences if past.settings.is_compacted else _differences, pinned)
    partitions = (part for index in range(len(past.contents)) for part in differences(past, index))
    return Difference(pinned, partitions, scopes.EVERYTHING)


def reversals(
    client: Client,
    snapshot: Snapshot,
    original: Original,
    own_files: Callable[[str], Sequence[DataFile]] = lambda _topic: (),
) -> list[Difference]:
    """Return what undoes a transaction in each of its topics, or say why that cannot be done.

    `own_files` gives the files that the reverting transaction has staged for a topic so far.
    """
    differences = []
    for topic in original.partitions:
        if topic in original.records or topic in original.retracted:
            pinned = pinned_in(snapshot, client, topic)
            check_correctable(pinned.settings, "a revert")
            with expiry_as_conflict(pinned):
                differences.append(_Reversal(pinned, original, own_files(topic)).difference())
    return differences


def _differences(
    now: PinnedTopic, past: PinnedTopic, partition: int
) -> Iterator[PartitionDifference]:
    """Compare two tables over the same files, a file at a time."""
    plans = [now.table(partition), past.table(partition)]
    scans = [{file_scan.file.name: file_scan for file_scan in plan.scans} for plan in plans]
    withdrawn, rewritten = [_NONE], [_NONE]
    for file in now.contents[partition].files:
        pair = [by_name.get(file.name) for by_name in scans]
        if pair[0] == pair[1] and not (pair[0] and (pair[0].check_stamps or pair[0].retracted_by)):
            continue
        present, former = (
            _offsets(now, plan, [file_scan] if file_scan else [])
            for plan, file_scan in zip(plans, pair, strict=True)
        )
        withdrawn.append(np.setdiff1d(present, former, assume_unique=True))
        rewritten.append(np.setdiff1d(former, present, assume_unique=True))
    yield PartitionDifference(partition, np.concatenate(withdrawn), np.concatenate(rewritten))


def _key_differences(
    now: PinnedTopic, past: PinnedTopic, partition: int
) -> Iterator[PartitionDifference]:
    """Compare each key's last record. A key that the past has too needs no tombstone."""
    storage, settings = now.client.storage, now.settings
    query = Query(settings, (OFFSET,), latest=True)
    present = copying.find(storage, now.records(partition), query)
    former = copying.find(storage, past.records(partition), query)
    rewritten = np.setdiff1d(former, present, assume_unique=True)
    changed = np.setdiff1d(present, former, assume_unique=True)
    keys = _rows_at(now, partition, rewritten, settings.key)
    candidates = _rows_at(now, partition, changed, (*settings.key, OFFSET))
    is_rewritten = Among(settings.key, lambda: keys).mask(candidates)
    yield PartitionDifference(partition, candidates[OFFSET].to_numpy()[~is_rewritten], rewritten)


def _offsets(pinned: PinnedTopic, plan: Plan, scans: Sequence[FileScan]) -> Offsets:
    query = Query(pinned.settings, (OFFSET,))
    return copying.find(pinned.client.storage, structs.replace(plan, scans=tuple(scans)), query)


def _scans_of(plan: Plan, offsets: Offsets) -> list[FileScan]:
    """Return those of a plan's scans that may have a record at one of some ascending offsets."""
    return [
        file_scan
        for file_scan in plan.scans
        if np.ptp(np.searchsorted(offsets, [file_scan.start, file_scan.end]))
    ]


def _rows_at(
    pinned: PinnedTopic, partition: int, offsets: Offsets, names: Sequence[str]
) -> pa.Table:
    plan, query = pinned.records(partition), Query(pinned.settings, (*names, OFFSET))
    plan = structs.replace(plan, scans=tuple(_scans_of(plan, offsets)))
    tables = scan(pinned.client.storage, plan, query)
    found = (table.filter(is_among(table[OFFSET].to_numpy(), offsets)) for table in tables)
    return concat(found, query.schema).select(list(names))


class _Reversal:
    """Finds a transaction's records in one topic, and tests that nothing has touched them since."""

    def __init__(self, pinned: PinnedTopic, original: Original, own: Sequence[DataFile]) -> None:
        self._pinned = current(pinned)[0]
        self._settings = self._pinned.settings
        self._with_own = self._pinned.with_staged(own)
        self._own = own
        self._original = original
        self._boxes: list[scopes.Box] = []
        self._records = self._retractions = 0

    def difference(self) -> Difference:
        settings, original = self._settings, self._original
        if not self._pinned.basis.shows(original.writer.group, original.stamp_micros):
            raise conflict(settings, f"{original.writer.description} is newer", original.writer)
        if settings.is_compacted:
            read_micros = self._pinned.head.compacted_stamps.get(original.writer.group, -1)
            if read_micros >= original.stamp_micros:
                raise self._refusal("key compaction may have removed the values that it displaced")
        undo = self._undo_keys if settings.is_compacted else self._undo
        partitions = [
            undo(index)
            for index in original.partitions[settings.name]
            if index < settings.partitions
        ]
        expected = original.records.get(settings.name, 0), original.retracted.get(settings.name, 0)
        if (self._records, self._retractions) != expected:
            raise self._refusal(
                "some of its records are gone, by retention, erasure or the topic's deletion"
            )
        scope = scopes.hull(self._boxes)
        if not settings.is_compacted:
            scope = self._with_original_scope(scope)
        return Difference(self._pinned, partitions, scope)

    def _own_rows(self, partition: int, names: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the original's records in a partition, and note their bounds."""
        stamp, settings = self._original.stamp_micros, self._settings
        plan = self._pinned.records(
            partition, Selection(since_micros=stamp, until_micros=stamp + 1)
        )
        measured = [
            column
            for column in settings.columns
            if column.name in settings.key or not settings.is_compacted
        ]
        query = Query(settings, (*(column.name for column in measured), *names, *_ORIGIN))
        for table in scan(self._pinned.client.storage, plan, query):
            if (own := table.filter(self._is_original(table))).num_rows:
                statistics = statistics_of(own, tuple(measured))
                self._boxes.append(scopes.box_of(statistics, own.num_rows))
                yield own

    def _is_original(self, table: pa.Table) -> pa.ChunkedArray:
        writer = self._original.writer
        is_id = pc.equal(table[TRANSACTIONAL_ID], writer.transactional_id)
        return pc.and_(is_id, pc.equal(table[TRANSACTION_NUMBER], writer.number)).fill_null(False)

    def _undo(self, partition: int) -> PartitionDifference:
        written, retractions = [_NONE], [_NONE]
        for table in self._own_rows(partition, (OFFSET, RETRACTS)):
            offsets, is_retraction = table[OFFSET].to_numpy(), table[RETRACTS].is_valid().to_numpy()
            written.append(offsets[~is_retraction])
            retractions.append(offsets[is_retraction])
            lowest = pc.min(table[RETRACTS]).as_py()
            if lowest is not None and lowest < self._pinned.head.partitions[partition].log_start:
                raise self._refusal("retention has dropped records that it retracted")
        withdrawn, rewritten = np.concatenate(written), np.concatenate(retractions)
        self._records += len(withdrawn)
        self._retractions += len(rewritten)
        table_plan = self._with_own.table(partition)
        shown = _offsets(self._pinned, table_plan, _scans_of(table_plan, withdrawn))
        if len(gone := np.setdiff1d(withdrawn, shown, assume_unique=True)):
            raise self._refusal(f"{self._retractor(partition, gone)} has retracted its records")
        # A retraction is a full copy of its target, so the target itself is not needed.
        return PartitionDifference(partition, withdrawn, rewritten)

    def _retractor(self, partition: int, targets: Offsets) -> str:
        plan = self._pinned.records(partition, Selection(starts={partition: int(targets[0])}))
        plan = structs.replace(plan, scans=tuple(s for s in plan.scans if s.file.retractions))
        query = Query(self._settings, (RETRACTS, *_ORIGIN))
        for table in scan(self._pinned.client.storage, plan, query):
            for row in table.filter(pc.equal(table[RETRACTS], targets[0])).to_pylist():
                return _name_in(row)
        return "this transaction"

    def _undo_keys(self, partition: int) -> PartitionDifference:
        key = self._settings.key
        own = [table.select(list(key)) for table in self._own_rows(partition, (TOMBSTONE,))]
        if not own:
            return PartitionDifference(partition, _NONE, _NONE)
        self._records += sum(table.num_rows for table in own)
        keys = Among(key, partial(pa.concat_tables, own))
        query = Query(self._settings, (*key, OFFSET, TOMBSTONE, COMMITTED_AT, *_ORIGIN))
        tables = scan(self._pinned.client.storage, self._with_own.records(partition), query)
        history = concat((table.filter(keys.mask(table)) for table in tables), query.schema)
        last = last_rows(history, key)
        is_newer = pc.greater(history[COMMITTED_AT].cast(pa.int64()), self._original.stamp_micros)
        for later in (last.filter(pc.invert(self._is_original(last))), history.filter(is_newer)):
            for row in later.select(list(_ORIGIN)).slice(0, 1).to_pylist():
                raise self._refusal(f"{_name_in(row)} has written one of its keys since")
        before = last_rows(history.filter(pc.invert(self._is_original(history))), key)
        values = before.filter(pc.invert(before[TOMBSTONE]))
        is_restored = Among(key, partial(values.select, list(key))).mask(last)
        is_new_key = ~is_restored & ~last[TOMBSTONE].to_numpy()
        return PartitionDifference(
            partition, last[OFFSET].to_numpy()[is_new_key], values[OFFSET].to_numpy()
        )

    def _with_original_scope(self, scope: Scope) -> Scope:
        """Add the original's own scope, and refuse if that has been filled again since."""
        original, corrections = self._original, self._pinned.head.corrections
        kept = corrections.kept_for(original.writer)
        if kept is None and self._retractions:
            raise self._refusal("so many corrections have followed that its scope is forgotten")
        scope = scopes.union([*scope, *(kept.scope if kept else ())])
        for later in corrections.kept:
            # One that is still open, or that the snapshot missed, is for the guard to refuse.
            stamp = later.stamp_micros or self._pinned.cut.prepared.get(later.writer, 0)
            is_later = stamp > original.stamp_micros
            is_shown = self._pinned.basis.shows(later.writer.group, stamp)
            if is_later and is_shown and later.adds_records and scopes.overlap(later.scope, scope):
                raise self._refusal(f"{later.writer.description} has written in its scope since")
        own = [scopes.box_of(f.statistics, f.rows) for f in self._own if f.retractions is None]
        if self._retractions and scopes.overlap(scope, tuple(own)):
            raise self._refusal("this transaction has written in its scope")
        # A correction that only added records looks like an append once its scope is forgotten.
        may_be_forgotten = kept is None and original.stamp_micros <= corrections.forgotten_micros
        return scopes.EVERYTHING if may_be_forgotten else scope

    def _refusal(self, cause: str) -> InvalidStateError:
        return InvalidStateError(
            f'Cannot revert {self._original.writer.description} in topic "{self._settings.name}": '
            f"{cause}. Use replace() or restore() instead."
        )


def _name_in(row: dict[str, object]) -> str:
    if row[TRANSACTIONAL_ID] is None:
        return "a writer outside any committed transaction"
    return f'transaction {row[TRANSACTION_NUMBER]} of "{row[TRANSACTIONAL_ID]}"'
