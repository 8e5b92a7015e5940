"""Merging, retention, key compaction and erasure all replace some files with one new file.

This module writes that file, in bounded memory. It drops aborted and expired records, and stores
each remaining record's offset. Decided records also get their origin (writer, transaction and
commit time) as columns, so that the topic's log can forget their ranges.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from txstore.protocol.columns import Statistics
from txstore.protocol.topic import DataFile, Settings, StoredOrigins
from txstore.protocol.upkeep.rewrites import Step
from txstore.records.schema import file_schema, restore
from txstore.records.statistics import statistics_after
from txstore.records.system_columns import (
    COMMITTED_AT,
    MARKER_OFFSET,
    OFFSET,
    OFFSET_FIELD,
    ORIGIN_SCHEMA,
    PRODUCER_ID,
    RETRACTS_FIELD,
    TOMBSTONE_FIELD,
    TRANSACTION_GROUP,
)
from txstore.storage.envelope import damaged
from txstore.storage.files.datafiles import Offsets, TopicFiles, origins, range_of
from txstore.storage.files.retraction_tally import RetractionTally
from txstore.storage.files.scanner import within
from txstore.storage.files.staging import tombstones_in
from txstore.storage.parquet import parquet_writer, write_groups
from txstore.storage.runtime import parallel
from txstore.storage.storage import Storage

# Row groups are kept small, because a poll reads a whole one even for a few records.
GROUP_ROWS = 32_768
GROUP_BYTES = 8 * 2**20
SKIPPED_ROWS = 4096
"""A run of at least so many retractions, or of their targets, gets row groups of its own."""
# These limit how much `read_ahead` lets a caller fetch at once.
AHEAD_FILES = 32
AHEAD_BYTES = 16 * 2**20
AHEAD_ROWS = 2**18

Keep = Callable[[pa.Table, Offsets], NDArray[np.bool_]]
"""Given records and their offsets, returns a mask of those that go into the new file."""
_Group = tuple[pa.Table, Offsets]


def rewrite(topic_files: TopicFiles, step: Step, keep: Keep | None = None) -> DataFile | None:
    """Write what is left of a step's records to a new file, or return None if nothing is."""
    if not step.files or step.files[-1].end <= step.log_start:
        return None
    storage, settings = topic_files.storage, topic_files.settings
    edges = _withdrawn_edges(step.files)

    def attempt() -> DataFile | None:
        tables = _remaining_records(topic_files, step, keep)
        if (first := next(tables, None)) is None:
            return None
        summary = _Summary(settings, step)
        name = topic_files.new_name()
        with storage.backend.create(topic_files.key_for(step.partition, name)) as sink:
            with parquet_writer(sink, first.schema, name, settings.compression, first) as writer:
                for table in chain([first], tables):
                    for part in _cut_at(edges, table):
                        write_groups(writer, part, GROUP_BYTES, GROUP_ROWS)
                    summary.add(table)
            size = sink.tell()
        return summary.file(name, size)

    storage.check_writable()
    return storage.retry(attempt)


def read_ahead(storage: Storage, files: Sequence[DataFile]) -> Iterator[Sequence[DataFile]]:
    """Cut files into batches that can be fetched in parallel and still fit in memory."""
    max_files, first, size, rows = AHEAD_FILES if storage.backend.has_slow_requests else 1, 0, 0, 0
    for index, file in enumerate(files):
        size, rows = size + file.size, rows + file.rows
        if index > first and (
            index - first == max_files or size > AHEAD_BYTES or rows > AHEAD_ROWS
        ):
            yield files[first:index]
            first, size, rows = index, file.size, file.rows
    if files:
        yield files[first:]


def _remaining_records(
    topic_files: TopicFiles, step: Step, keep: Keep | None
) -> Iterator[pa.Table]:
    """Yield the records that stay, with the columns of the new file."""
    withdrawals = _withdrawal_fields(step.files)
    schema = pa.schema(
        [*file_schema(topic_files.settings.columns), *withdrawals, OFFSET_FIELD, *ORIGIN_SCHEMA]
    )
    decided = [appended for appended in step.ranges if appended.end <= step.stable_end]
    aborted = [
        (appended.start, appended.end) for appended in decided if appended.outcome == "aborted"
    ]
    range_origins = origins(decided)
    for records, offsets in _batched(_input_groups(topic_files, step)):
        table = restore(records.append_column(OFFSET_FIELD, [offsets]), schema)
        from_log = range_origins.take(range_of(decided, offsets))
        # A record that was rewritten before has its origin already. The log supplies the rest.
        for field in ORIGIN_SCHEMA:
            column = pc.coalesce(table[field.name], from_log[field.name])
            table = table.set_column(schema.get_field_index(field.name), field, column)
        stable = table[PRODUCER_ID].slice(0, int(np.searchsorted(offsets, step.stable_end)))
        if stable.null_count:
            raise damaged(
                topic_files.storage.locate(topic_files.folder),
                f"its log does not say who wrote some records of partition {step.partition} "
                f"between offsets {offsets[0]} and {offsets[-1]}",
            )
        kept = ~within(aborted, offsets) & (offsets >= step.log_start)
        if keep:
            kept &= keep(table, offsets)
        if kept.any():
            yield table if kept.all() else table.filter(kept)


def _withdrawn_edges(files: Sequence[DataFile]) -> Offsets:
    """Return where the long spans that a table read hides begin and end.

    A reader can skip only whole row groups, so the new file's groups should end there too.
    """
    spans = [
        span
        for file in files
        if file.retractions
        for span in (*(file.retraction_spans or ()), *(file.retractions.targets or ()))
        if span[1] - span[0] >= SKIPPED_ROWS
    ]
    return np.unique(np.array(spans, np.int64))


def _cut_at(edges: Offsets, table: pa.Table) -> list[pa.Table]:
    """Cut records into parts, so that each of some offsets falls between two of them."""
    if not len(edges):
        return [table]
    rows = np.union1d(np.searchsorted(table[OFFSET].to_numpy(), edges), [0, table.num_rows])
    return [table.slice(first, last - first) for first, last in pairwise(rows)]


def _withdrawal_fields(files: Sequence[DataFile]) -> list[pa.Field]:
    """Return the columns that a file has only if it holds a tombstone, or a retraction."""
    tombstone = [TOMBSTONE_FIELD] if any(file.tombstones for file in files) else []
    return tombstone + ([RETRACTS_FIELD] if any(file.retractions for file in files) else [])


def _input_groups(topic_files: TopicFiles, step: Step) -> Iterator[_Group]:
    """Yield the inputs' row groups in order, each with only the columns that it can have."""
    storage = topic_files.storage
    declared = file_schema(topic_files.settings.columns)

    def start_reading(file: DataFile) -> Iterator[_Group]:
        schema = pa.schema([*declared, *_withdrawal_fields([file])])
        schema = pa.schema([*schema, *ORIGIN_SCHEMA]) if file.stored else schema
        groups = topic_files.read_groups(file, schema, step.log_start, file.end)
        # Asking for the first row group makes this thread, not the consumer's, fetch the file.
        first = next(groups, None)
        return groups if first is None else chain([first], groups)

    for files in read_ahead(storage, step.files):
        for groups in parallel(storage.runtime, [partial(start_reading, file) for file in files]):
            yield from groups


def _batched(groups: Iterable[_Group]) -> Iterator[_Group]:
    """Join small row groups, so that the work on them is not done once for each tiny file."""
    waiting: list[_Group] = []
    rows = size = 0
    for group in groups:
        group_size = group[0].get_total_buffer_size()
        if waiting and group_size >= GROUP_BYTES:
            # A group of one huge row may already be as much as an Arrow array can hold.
            yield _joined(waiting)
            waiting, rows, size = [], 0, 0
        waiting.append(group)
        rows, size = rows + group[0].num_rows, size + group_size
        if rows >= GROUP_ROWS or size >= GROUP_BYTES:
            yield _joined(waiting)
            waiting, rows, size = [], 0, 0
    if waiting:
        yield _joined(waiting)


def _joined(groups: Sequence[_Group]) -> _Group:
    table = pa.concat_tables([table for table, _ in groups], promote_options="default")
    return table.combine_chunks(), np.concatenate([offsets for _, offsets in groups])


class _Summary:
    """Gathers the new file's description for the manifest, while its records are written."""

    def __init__(self, settings: Settings, step: Step) -> None:
        self._settings = settings
        self._step = step
        self._rows = self._tombstones = self._start = self._end = 0
        self._statistics: Statistics = {}
        self._stored = StoredOrigins(0)
        self._retractions = RetractionTally()

    def add(self, table: pa.Table) -> None:
        offsets = table[OFFSET].to_numpy()
        if not self._rows:
            self._start = int(offsets[0])
            self._stored = StoredOrigins(self._start)
        columns = self._settings.columns
        self._statistics = statistics_after(self._statistics, self._rows, table, columns)
        if count := int(np.searchsorted(offsets, self._step.stable_end)):
            self._stored = _extended(self._stored, table.slice(0, count))
        self._rows += table.num_rows
        self._tombstones += tombstones_in(table)
        self._retractions.add(table, offsets)
        self._end = int(offsets[-1]) + 1

    def file(self, name: str, size: int) -> DataFile:
        return DataFile(
            partition=self._step.partition,
            name=name,
            size=size,
            rows=self._rows,
            start=self._start,
            end=self._end,
            statistics=self._statistics,
            tombstones=self._tombstones,
            stored=self._stored,
            retractions=self._retractions.summary(self._rows),
            columns_version=self._settings.columns_version,
        )


def _extended(stored: StoredOrigins, table: pa.Table) -> StoredOrigins:
    """Return what a file stores once these records, which carry their origin, are in it too."""
    offsets, stamps = table[OFFSET].to_numpy(), dict(stored.stamps)
    # A record's place in commit order is its marker's offset, or its own if it has no marker.
    places = pc.coalesce(table[MARKER_OFFSET], table[OFFSET]).to_numpy()
    last = (int(places.max()), int(offsets[places == places.max()][-1]))
    for group in pc.unique(table[TRANSACTION_GROUP]):
        group_stamps = table[COMMITTED_AT].filter(pc.equal(table[TRANSACTION_GROUP], group))
        low, high = (stamp.value for stamp in pc.min_max(group_stamps).values())
        earlier = stamps.get(group.as_py(), (low, high))
        stamps[group.as_py()] = (min(low, earlier[0]), max(high, earlier[1]))
    return StoredOrigins(int(offsets[-1]) + 1, stamps, max(stored.last, last))
