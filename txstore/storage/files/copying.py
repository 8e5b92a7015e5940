"""A correction finds some of a topic's records, and stages copies of them.

Both halves work on one partition, hold only offsets in memory, and touch no log. So they can be
pickled, and a correction that was given a Spark DataFrame runs them on the executors.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from numpy.typing import NDArray

from txstore.protocol import paths
from txstore.protocol.planner import FileScan, Plan
from txstore.protocol.topic import DataFile
from txstore.records.casts import key_table
from txstore.records.keys import canonical
from txstore.records.schema import file_schema, restore
from txstore.records.system_columns import OFFSET, RETRACTS_FIELD
from txstore.storage.files.datafiles import Offsets, TopicFiles
from txstore.storage.files.latest import is_among, scan_latest
from txstore.storage.files.scanner import Query, concat, scan
from txstore.storage.files.staging import Stager, as_tombstones
from txstore.storage.parquet import ROW_GROUP_BYTES, ROW_GROUP_ROWS, parquet_writer, write_groups
from txstore.storage.storage import Storage

CopyAs = Literal["record", "retraction", "tombstone"]

_MATCHED_ROWS = 1_000_000
"""Each test against a set of values builds its hash table anew, so rows are tested in bulk."""


class Among:
    """Tells which records have one of a set of values in some columns. A null equals a null."""

    def __init__(self, columns: Sequence[str], load: Callable[[], pa.Table]) -> None:
        """`load` returns the values, in these columns' order. It is called where they are used."""
        self.columns = tuple(columns)
        self._load = load

    @cached_property
    def values(self) -> pa.Table:
        """The values, each once."""
        return distinct(self._load())

    def mask(self, table: pa.Table) -> NDArray[np.bool_]:
        """Return which of a table's rows are among the values."""
        # Each step numbers the distinct combinations of the columns so far, on both sides alike.
        wanted = pa.repeat(pa.scalar(0, pa.int64()), self.values.num_rows)
        found = pa.repeat(pa.scalar(0, pa.int64()), table.num_rows)
        for name, column in zip(self.columns, self.values.columns, strict=True):
            known = pc.unique(column)
            wanted = pc.add(pc.multiply(wanted, len(known)), pc.index_in(column, known))
            given = canonical(table[name]).cast(known.type)
            found = pc.add(pc.multiply(found, len(known)), pc.index_in(given, known))
            if name != self.columns[0]:
                combinations = pc.unique(wanted)
                wanted = pc.index_in(wanted, combinations).cast(pa.int64())
                found = pc.index_in(found, combinations).cast(pa.int64())
        return np.asarray(found.is_valid())


def distinct(table: pa.Table) -> pa.Table:
    """Return each of a table's rows once, with its columns numbered instead of named."""
    names = [str(index) for index in range(table.num_columns)]
    numbered = pa.table([canonical(column) for column in table.columns], names=names)
    return numbered.group_by(names, use_threads=False).aggregate([]).select(names)


def staged_values(topic_files: TopicFiles, files: Sequence[DataFile], names: list[str]) -> pa.Table:
    """Return the values that some staged files have in some columns."""
    query = Query(topic_files.settings, tuple(names))
    parts = [distinct(table) for table in scan(topic_files.storage, whole(query, files), query)]
    return pa.concat_tables(parts) if parts else query.schema.empty_table()


def whole(query: Query, files: Iterable[DataFile]) -> Plan:
    """Return a plan of every record in some files."""
    return Plan(query.settings, tuple(FileScan(file, file.start, file.end) for file in files))


def find(
    storage: Storage,
    plan: Plan,
    query: Query,
    among: Among | None = None,
    spared: Among | None = None,
) -> Offsets:
    """Return the offsets that a query of one partition gives, if `among` and not `spared`."""
    names = [name for values in (among, spared) if values for name in values.columns]
    query = Query(query.settings, (OFFSET, *dict.fromkeys(names)), query.filter, query.latest)
    found = [np.empty(0, np.int64)]
    tables = (scan_latest if query.latest else scan)(storage, plan, query)
    for table in _in_bulk(tables, query.schema):
        matches = among.mask(table) if among else np.ones(table.num_rows, np.bool_)
        if spared:
            matches &= ~spared.mask(table)
        found.append(table[OFFSET].to_numpy()[matches])
    return np.concatenate(found)


def copy(
    topic_files: TopicFiles, files: Sequence[DataFile], offsets: Offsets, copy_as: CopyAs
) -> list[DataFile]:
    """Stage copies of the records at some ascending offsets in one partition's files."""
    settings = topic_files.settings
    scans = []
    for file in files:
        first, last = np.searchsorted(offsets, [file.start, file.end])
        if first < last:
            scans.append(FileScan(file, int(offsets[first]), int(offsets[last - 1]) + 1))
    if not scans:
        return []
    schema = file_schema(settings.columns)
    query = Query(settings, (*(settings.key if copy_as == "tombstone" else schema.names), OFFSET))

    def copies() -> Iterator[pa.Table]:
        for table in scan(topic_files.storage, Plan(settings, tuple(scans)), query):
            is_wanted = is_among(table[OFFSET].to_numpy(), offsets)
            wanted = table if is_wanted.false_count == 0 else table.filter(is_wanted)
            if copy_as == "tombstone":
                keys = wanted.select(list(settings.key))
                yield as_tombstones(key_table(keys, settings.columns, settings.key))
            elif copy_as == "retraction":
                yield restore(wanted, schema).append_column(RETRACTS_FIELD, wanted[OFFSET])
            else:
                yield restore(wanted, schema)

    stager = Stager(topic_files, 0)
    # A compacted topic takes no explicit partition, and its keys lead back to this one anyway.
    stager.add(copies(), None if settings.is_compacted else scans[0].file.partition)
    return stager.files()


def withdraw(
    topic_files: TopicFiles, plan: Plan, query: Query, among: Among | None, spared: Among | None
) -> list[DataFile]:
    """Stage a retraction, or on a compacted topic a tombstone, for each record that is found."""
    offsets = find(topic_files.storage, plan, query, among, spared)
    copy_as: CopyAs = "tombstone" if topic_files.settings.is_compacted else "retraction"
    return copy(topic_files, [file_scan.file for file_scan in plan.scans], offsets, copy_as)


def duplicate(topic_files: TopicFiles, file: DataFile) -> DataFile:
    """Stage a staged file's records again, under a new name that is just as old."""
    storage = topic_files.storage

    def attempt() -> DataFile:
        name = paths.file_name(paths.begun_micros(file.name) or 0, storage.runtime.token())
        key, compression = (
            topic_files.key_for(file.partition, name),
            topic_files.settings.compression,
        )
        with topic_files.open(file) as parquet, storage.backend.create(key) as sink:
            groups = map(
                partial(parquet.read_row_group, use_threads=False), range(parquet.num_row_groups)
            )
            first = next(groups)
            with parquet_writer(sink, first.schema, name, compression, first) as writer:
                for group in chain([first], groups):
                    write_groups(writer, group, ROW_GROUP_BYTES, ROW_GROUP_ROWS)
            return replace(file, name=name, size=sink.tell())

    storage.check_writable()
    return storage.retry(attempt)


def _in_bulk(tables: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
    waiting: list[pa.Table] = []
    rows = 0
    for table in tables:
        waiting.append(table)
        if (rows := rows + table.num_rows) >= _MATCHED_ROWS:
            yield concat(waiting, schema)
            waiting, rows = [], 0
    if waiting:
        yield concat(waiting, schema)
