"""A plan says which offsets of which files a reader may see. This module reads them with Arrow.

`scan_file` is the one place where Arrow readers drop records: those that the plan hides, those
outside its time window, retracted ones, tombstones, and those that fail the filter.
`spark_engine.reader` must give the same rows for the same plan and query.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain, groupby, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from txstore.protocol.delivery import Run
from txstore.protocol.planner import FileScan, Plan, Window
from txstore.protocol.retractions import clipped
from txstore.protocol.topic import Settings
from txstore.records.filters import Filter
from txstore.records.schema import arrow_schema, restore
from txstore.records.system_columns import (
    COMMITTED_AT,
    OFFSET,
    ORIGIN_SCHEMA,
    PARTITION,
    RETRACTS,
    SYSTEM_SCHEMA,
    TOMBSTONE,
    TRANSACTION_GROUP,
    is_system,
)
from txstore.storage.files.datafiles import Offsets, TopicFiles, origins, range_of
from txstore.storage.runtime import Task
from txstore.storage.storage import Storage

READ_AHEAD_BYTES = 64 * 2**20
READ_AHEAD_FILES = 16
LOCAL_FILES = min(pa.cpu_count() + 1, READ_AHEAD_FILES)
"""Whole files read at once from a disk. With more, they push each other out of the CPU's cache."""
TAKE_BYTES = 2**30
"""Taking rows joins a column's chunks, which 32-bit offsets limit to 2 GiB."""


@dataclass(frozen=True)
class Query:
    """The columns and rows wanted of a plan. Tombstones are shown if `_tombstone` is wanted."""

    settings: Settings
    columns: tuple[str, ...]
    filter: Filter | None = None
    latest: bool = False
    """Whether to keep only each key's last record. `scan` ignores it: see `scan_latest`."""

    @cached_property
    def schema(self) -> pa.Schema:
        """The schema of the result."""
        return self.schema_of(self.columns)

    def schema_of(self, names: Iterable[str]) -> pa.Schema:
        """Return the fields of some of the topic's columns and system columns."""
        declared = arrow_schema(self.settings.columns)
        fields = [
            (SYSTEM_SCHEMA if is_system(name) else declared).field(name)
            for name in dict.fromkeys(names)
        ]
        # A tombstone has only its key, so any other column may be null beside one.
        shows_tombstones = TOMBSTONE in self.columns
        return pa.schema(
            [field.with_nullable(True) for field in fields] if shows_tombstones else fields
        )


def scan(
    storage: Storage, plan: Plan, query: Query, topic_files: TopicFiles | None = None
) -> Iterator[pa.Table]:
    """Yield a plan's records in its order, with the first row groups of a few files read ahead."""
    # A caller that keeps its `topic_files` may have had them since before the columns changed.
    topic_files = replace(
        topic_files or TopicFiles(storage, query.settings), settings=query.settings
    )
    readers = _readers(topic_files, plan, query)
    if len(plan.scans) < 2:
        yield from chain.from_iterable(readers)
        return
    ahead: deque[tuple[Task[pa.Table | None], Iterator[pa.Table]]] = deque()
    files_ahead = 2
    while True:
        for reader in islice(readers, max(0, files_ahead - len(ahead))):
            ahead.append((storage.runtime.spawn(partial(next, reader, None)), reader))
        if not ahead:
            return
        task, rest = ahead.popleft()
        if (first := task.result()) is not None:
            # A file's size says little about its size in memory, so the row group that
            # was just read serves to estimate how many more will fit.
            fitting = READ_AHEAD_BYTES // max(first.get_total_buffer_size(), 1)
            files_ahead = max(2, min(2 * files_ahead, fitting, READ_AHEAD_FILES))
            yield first
            yield from rest


def read_all(storage: Storage, plan: Plan, query: Query) -> pa.Table:
    """Return what `scan` yields. Every record is kept anyway, so whole files are read ahead."""
    readers = _readers(TopicFiles(storage, query.settings), plan, query)
    if len(plan.scans) < 2:
        return concat(chain.from_iterable(readers), query.schema)
    ahead: deque[Task[list[pa.Table]]] = deque()
    tables, most = [], READ_AHEAD_FILES if storage.backend.has_slow_requests else LOCAL_FILES
    for reader in readers:
        ahead.append(storage.runtime.spawn(partial(list, reader)))
        if len(ahead) == most:
            tables += ahead.popleft().result()
    return concat([*tables, *(table for task in ahead for table in task.result())], query.schema)


def _readers(topic_files: TopicFiles, plan: Plan, query: Query) -> Iterator[Iterator[pa.Table]]:
    for _, scans in groupby(plan.scans, key=lambda file_scan: file_scan.file.partition):
        targets = _Targets(topic_files, plan.window)
        for file_scan in scans:
            retracted = targets.within(file_scan) if file_scan.retracted_by else None
            yield scan_file(topic_files, plan.window, file_scan, query, retracted)


class _Targets:
    """Loads the retracted offsets that one partition's manifests do not list, each file's once."""

    def __init__(self, topic_files: TopicFiles, window: Window) -> None:
        self._topic_files = topic_files
        self._window = window.from_the_beginning()
        self._by_file: dict[str, Offsets] = {}

    def within(self, scan: FileScan) -> Offsets:
        """Return the ascending offsets that are retracted among those of a scan."""
        found = []
        for source in scan.retracted_by:
            if source.file.name not in self._by_file:
                self._by_file[source.file.name] = self._load(source)
            targets = self._by_file[source.file.name]
            found.append(targets[slice(*np.searchsorted(targets, [scan.start, scan.end]))])
        return np.sort(np.concatenate(found))

    def _load(self, source: FileScan) -> Offsets:
        query = Query(self._topic_files.settings, (RETRACTS,))
        table = concat(scan_file(self._topic_files, self._window, source, query), query.schema)
        return np.sort(table[RETRACTS].drop_null().to_numpy())


def scan_file(
    topic_files: TopicFiles,
    window: Window,
    scan: FileScan,
    query: Query,
    retracted: Offsets | None = None,
) -> Iterator[pa.Table]:
    """Yield the wanted records of one file, a row group at a time."""
    file = scan.file
    # These columns decide which records stay, so they are read even if they are not returned.
    extra = [*(query.filter.columns if query.filter else ())]
    extra += [TRANSACTION_GROUP, COMMITTED_AT] if scan.check_stamps else []
    extra += [TOMBSTONE] if file.tombstones else []
    extra += [RETRACTS] if scan.hides_retractions else []
    schema = query.schema_of([*query.columns, *extra]) if extra else query.schema
    groups = topic_files.read_groups(file, schema, scan.start, scan.end, scan.hidden)
    spans = scan.spans()
    for records, offsets in groups:
        masks = []
        shown = clipped(spans, int(offsets[0]), int(offsets[-1]) + 1)
        if len(shown) == 1:
            # One span is a slice, which spares the copy that a mask costs.
            first, last = np.searchsorted(offsets, shown[0])
            records, offsets = records.slice(first, last - first), offsets[first:last]  # noqa: PLW2901
        else:
            masks.append(pa.array(within(shown, offsets)))
        if retracted is not None:
            masks.append(pa.array(_not_among(offsets, retracted)))
        if scan.hides_retractions:
            masks.append(pc.is_null(records[RETRACTS]))
        if scan.check_stamps:
            masks.append(_in_window(records, window, file.stored.stamps if file.stored else ()))
        if file.tombstones and TOMBSTONE not in query.columns:
            masks.append(pc.is_null(records[TOMBSTONE]))
        table = _with_system_columns(records, scan, offsets)
        if query.filter:
            masks.append(query.filter.mask(table))
        table = restore(table, query.schema) if extra else table
        table = table.filter(reduce(pc.and_, masks)) if masks else table
        if table.num_rows:
            yield table


def read_runs(storage: Storage, plan: Plan, query: Query, runs: Sequence[Run]) -> pa.Table:
    """Return the records of some runs in the runs' order.

    The query must include `_partition` and `_offset`.
    """
    return in_order_of(runs, concat(scan(storage, plan, query), query.schema))


def in_order_of(runs: Sequence[Run], table: pa.Table) -> pa.Table:
    """Put the records of some runs, which are by partition and offset, in the runs' order."""
    in_plan_order = sorted(
        range(len(runs)), key=lambda index: (runs[index].file.partition, runs[index].start)
    )
    if in_plan_order == list(range(len(runs))):
        return table
    # The table is in the plan's order, so each run is one slice of it.
    partitions, offsets = table[PARTITION].to_numpy(), table[OFFSET].to_numpy()
    slices = []
    for run in runs:
        bounds = np.array([run.file.partition, run.file.partition + 1], partitions.dtype)
        low, high = np.searchsorted(partitions, bounds)
        slices.append(low + np.searchsorted(offsets[low:high], [run.start, run.end]))
    if table.nbytes > TAKE_BYTES:
        return pa.concat_tables(table.slice(first, last - first) for first, last in slices)
    return table.take(np.concatenate([np.arange(first, last) for first, last in slices]))


def concat(tables: Iterable[pa.Table], schema: pa.Schema) -> pa.Table:
    """Join tables of one schema, of which there may be none."""
    listed = list(tables)
    return pa.concat_tables(listed) if listed else schema.empty_table()


def within(spans: Sequence[tuple[int, int]], offsets: Offsets) -> NDArray[np.bool_]:
    """Return which offsets lie in any of some ascending spans."""
    edges = np.array(spans, np.int64).reshape(-1)
    inside: NDArray[np.bool_] = np.searchsorted(edges, offsets, side="right") % 2 == 1
    return inside


def _not_among(offsets: Offsets, ascending: Offsets) -> NDArray[np.bool_]:
    """Return which of some ascending offsets are not among others, which are usually far fewer."""
    kept = np.ones(len(offsets), np.bool_)
    if len(offsets):
        nearby = ascending[slice(*np.searchsorted(ascending, [offsets[0], offsets[-1] + 1]))]
        rows = np.searchsorted(offsets, nearby)
        kept[rows[offsets[rows] == nearby]] = False
    return kept


def _in_window(table: pa.Table, window: Window, groups: Iterable[str]) -> pa.ChunkedArray:
    """Return which records of a rewritten file were committed within a time window."""
    stamps = table[COMMITTED_AT].cast(pa.int64())
    # A record that stores no stamp has a range in the log, which the planner has already tested.
    kept = pc.is_null(stamps)
    for group in groups:
        since, until = window.bounds(group)
        inside = pc.and_(pc.greater_equal(stamps, since), pc.less(stamps, until))
        kept = pc.or_kleene(kept, pc.and_(inside, pc.equal(table[TRANSACTION_GROUP], group)))
    return kept


def _with_system_columns(table: pa.Table, scan: FileScan, offsets: Offsets) -> pa.Table:
    """Fill in the system columns of a table, from the plan where the file does not store them."""
    names = table.schema.names
    if not any(is_system(name) for name in names):
        return table
    columns = dict(zip(names, table.columns, strict=True))
    if PARTITION in columns:
        columns[PARTITION] = np.full(len(offsets), scan.file.partition, np.int32)
    if OFFSET in columns:
        columns[OFFSET] = offsets
    if TOMBSTONE in columns:
        columns[TOMBSTONE] = pc.is_valid(columns[TOMBSTONE])
    if scan.ranges and (wanted := [name for name in ORIGIN_SCHEMA.names if name in columns]):
        from_log = origins(scan.ranges).select(wanted).take(range_of(scan.ranges, offsets))
        columns |= {name: pc.coalesce(columns[name], from_log[name]) for name in wanted}
    return pa.Table.from_arrays(list(columns.values()), schema=table.schema)
