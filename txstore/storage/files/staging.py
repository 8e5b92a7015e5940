"""A producer's records must be in files before a manifest can publish them.

Staging is that first half of a write: records are buffered, split by partition, and uploaded in
the background. No reader sees a staged file, and vacuum deletes one that is never published.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from txstore.errors import InvalidStateError
from txstore.protocol.appends import check_partition
from txstore.protocol.topic import DataFile, Settings
from txstore.records.partitioner import split
from txstore.records.sizes import slices
from txstore.records.statistics import statistics_of
from txstore.records.system_columns import PARTITION, RETRACTS, TOMBSTONE
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.files.retraction_tally import RetractionTally
from txstore.storage.parquet import encode_parquet
from txstore.storage.runtime import Task

BUFFER_BYTES = 32 * 2**20
"""Records wait in memory up to this much, and as much again may be on its way to storage."""
BUFFER_TABLES = 4096
"""The buffer is also written when it has this many tables, however small they are."""
SMALL_BYTES = 64 * 2**10
"""For a table this small, a call into Arrow costs more than copying all of its bytes."""
_NEVER_SHARED = (pa.string(), pa.binary())

_Piece = tuple[int | None, pa.Table]
"""Buffered records and their partition, which is None if `split` is to decide it for each row."""

_logger = logging.getLogger("txstore")


def check_destination(settings: Settings, partition: int | None) -> None:
    """Refuse a partition that a writer may not choose."""
    if partition is None:
        return
    check_partition(settings, partition)
    if settings.is_compacted:
        raise InvalidStateError(
            f'Topic "{settings.name}" is compacted, so the key alone decides a record\'s '
            "partition. Leave partition= out."
        )


def compaction_key(settings: Settings) -> tuple[str, ...]:
    """Return the columns that every record and tombstone must have: none, unless compacted."""
    return settings.compared_columns if settings.is_compacted else ()


def warn_of_ignored_tombstones(settings: Settings) -> None:
    """Tell the user that rows which were marked as tombstones delete nothing in this topic."""
    _logger.warning(
        'Topic "%s" is not compacted, so rows where %s is true are written as ordinary records. '
        "Filter them out, or drop that column.",
        settings.name,
        TOMBSTONE,
    )


class KeyCounts:
    """The number of partitions among which one transaction divides each topic's keys.

    A topic may gain partitions meanwhile. The transaction keeps to the count that it began with, so
    that its records of one key share a partition, whose offsets tell which of them is the last.
    """

    def __init__(self) -> None:
        self._by_topic_id: dict[str, int] = {}

    def count_for(self, settings: Settings) -> int:
        """Return a topic's count, which the first call fixes. Threads need no lock for it."""
        return self._by_topic_id.setdefault(settings.id, settings.partitions)


class Stager:
    """Turns one writer's records for one topic into files, in order and in bounded memory."""

    def __init__(
        self, topic_files: TopicFiles, keyless_partition: int, key_counts: KeyCounts | None = None
    ) -> None:
        """Records with no key and no partition go to `keyless_partition`, modulo the count."""
        self._topic_files = topic_files
        self._keyless_partition = keyless_partition
        self._key_counts = key_counts or KeyCounts()
        self._pieces: list[_Piece] = []
        self._buffered_bytes = 0
        self._writes: list[tuple[int, _Write]] = []
        self._finished_writes = 0
        self.early_writes = 0
        """How many of its files were begun before the current flush or commit."""
        self.has_ignored_tombstones = False
        """Whether rows marked as tombstones became records, because the topic is not compacted."""

    @property
    def settings(self) -> Settings:
        """The topic's settings, under which the next records are staged."""
        return self._topic_files.settings

    def add(self, tables: Iterable[pa.Table], partition: int | None = None) -> None:
        """Take all of some tables or, if one is refused, none.

        They must have been fitted to the topic's columns and to its `compaction_key`.
        """
        check_destination(self.settings, partition)
        if partition is None and not self.settings.key:
            partition = self._keyless_partition % self.settings.partitions
        self._add(tables, partition)

    def add_routed(self, table: pa.Table, partitions: Sequence[int | None]) -> None:
        """Take a table with a partition for each row, which `check_destination` has allowed."""
        if len(set(partitions)) == 1:
            self.add([table], partitions[0])
            return
        chosen = pa.array(partitions, pa.int32())
        if not self.settings.key:
            chosen = chosen.fill_null(self._keyless_partition % self.settings.partitions)
        self._add([table.append_column(PARTITION, chosen)], None)

    def add_files(self, files: Iterable[DataFile]) -> None:
        """Take files that an engine has written, after the records taken so far."""
        self.start_writing()
        self._writes += [(file.partition, _Write.done(file)) for file in files]
        self.early_writes = len(self._writes)

    def use_settings(self, settings: Settings) -> None:
        """Write the buffer, and stage later records under newer settings.

        If the topic was deleted and created again after records were staged, the old settings
        stay, so that the append is refused and those records never reach the new topic.
        """
        if not self.start_writing() or settings.id == self.settings.id:
            self._topic_files = replace(self._topic_files, settings=settings)
        self.early_writes = len(self._writes)

    def start_writing(self) -> set[int]:
        """Start writing what is buffered, and return all the partitions that have records."""
        started = []
        for partition, tables in self._buffer_by_partition():
            name = self._topic_files.new_name()
            write = partial(_write_file, self._topic_files, partition, name, tables)
            started.append(
                (partition, _Write(write, self._topic_files.storage.runtime.spawn(write)))
            )
        # Python raises KeyboardInterrupt at function calls. Put none between these two lines, or
        # Ctrl-C could leave records both in a write and in the buffer, to be written twice.
        self._writes += started
        self._pieces, self._buffered_bytes = [], 0
        return {partition for partition, _ in self._writes}

    def files(self) -> list[DataFile]:
        """Wait until every record is in a file, and return the files in order."""
        self.start_writing()
        self.early_writes = len(self._writes)
        return [write.result() for _, write in self._writes]

    def early_files(self) -> list[DataFile]:
        """Wait for the files that `early_writes` counts, and return them."""
        return [write.result() for _, write in self._writes[: self.early_writes]]

    def savepoint(self) -> Callable[[], None]:
        """Return a function that takes back whatever is added from now on."""
        # `start_writing` replaces the list and never empties it, so this one can be restored.
        pieces, piece_count = self._pieces, len(self._pieces)
        buffered_bytes, write_count = self._buffered_bytes, len(self._writes)

        def roll_back() -> None:
            # The files that were started meanwhile are left for vacuum, and any earlier records
            # that went into them return to the buffer.
            self._pieces, self._buffered_bytes = pieces[:piece_count], buffered_bytes
            del self._writes[write_count:]
            self._finished_writes = min(self._finished_writes, write_count)
            self.early_writes = min(self.early_writes, write_count)

        return roll_back

    def _add(self, tables: Iterable[pa.Table], partition: int | None) -> None:
        roll_back = self.savepoint()
        try:
            for table in tables:
                self._buffer(table, partition)
        except BaseException:
            roll_back()
            raise

    def _buffer(self, table: pa.Table, partition: int | None) -> None:
        if not self.settings.is_compacted and TOMBSTONE in table.schema.names:
            table, self.has_ignored_tombstones = table.drop_columns(TOMBSTONE), True
        for piece in slices(table, BUFFER_BYTES):
            # Measuring the rows takes longer than the rest of a small write, so buffers that are
            # small stand for them.
            if (size := piece.get_total_buffer_size()) > SMALL_BYTES:
                size = piece.nbytes
            self._pieces.append((partition, _detached(piece, size)))
            self._buffered_bytes += size
            if self._buffered_bytes >= 0.9 * BUFFER_BYTES or len(self._pieces) >= BUFFER_TABLES:
                self._write_full_buffer()

    def _write_full_buffer(self) -> None:
        # Waiting for the previous buffer's writes keeps at most two buffers in memory.
        earlier = len(self._writes)
        self.start_writing()
        self.early_writes = len(self._writes)
        for _, write in self._writes[self._finished_writes : earlier]:
            write.result()
        self._finished_writes = earlier

    def _buffer_by_partition(self) -> list[tuple[int, list[pa.Table]]]:
        parts: dict[int, list[pa.Table]] = {}
        for partition, table in self._partitioned():
            parts.setdefault(partition, []).append(table)
        return sorted(parts.items())

    def _partitioned(self) -> Iterator[tuple[int, pa.Table]]:
        for partition, pieces in groupby(self._pieces, key=lambda piece: piece[0]):
            table = joined([table for _, table in pieces])
            if partition is None:
                count = self._key_counts.count_for(self.settings)
                yield from split(table, self.settings.key, count)
            else:
                yield partition, table


def _write_file(
    topic_files: TopicFiles, partition: int, name: str, tables: list[pa.Table]
) -> DataFile:
    table, settings = joined(tables), topic_files.settings
    data = encode_parquet(table, name, settings.compression)
    topic_files.storage.put(topic_files.key_for(partition, name), data)
    statistics = statistics_of(table, settings.columns)
    rows = table.num_rows
    # The offsets count from 0 until the append gives the file its place in the partition.
    file = DataFile(partition, name, len(data), rows, 0, rows, statistics, tombstones_in(table))
    if settings.columns_version:
        file = structs.replace(file, columns_version=settings.columns_version)
    if RETRACTS not in table.schema.names:
        return file
    # A correction stages retractions apart from other records, so their own offsets go unlisted.
    tally = RetractionTally()
    tally.add(table, np.arange(rows))
    return structs.replace(file, retractions=tally.summary(rows))


class _Write:
    """Holds its records until they are in a file, so that a failed write can be tried again."""

    def __init__(self, work: Callable[[], DataFile], task: Task[DataFile] | None = None) -> None:
        self._work = work
        self._task = task

    @classmethod
    def done(cls, file: DataFile) -> "_Write":
        """Return the write of a file that exists already."""
        return cls(lambda: file)

    def result(self) -> DataFile:
        """Wait for the file. After a failure, the next call writes it again in this thread."""
        task, self._task = self._task, None
        file = task.result() if task else self._work()
        # Replacing the work frees the records that it refers to.
        self._work = lambda: file
        return file


def as_tombstones(keys: pa.Table) -> pa.Table:
    """Mark rows as deleting their keys. In any other row the mark is null or absent."""
    return keys.append_column(TOMBSTONE, pa.repeat(True, keys.num_rows))


def tombstones_in(table: pa.Table) -> int:
    """Return how many of a table's rows are tombstones."""
    return int(pc.sum(table[TOMBSTONE]).as_py() or 0) if TOMBSTONE in table.schema.names else 0


def _detached(table: pa.Table, size_bytes: int) -> pa.Table:
    """Return the same rows in memory that the caller cannot change before they are written.

    Arrow shares the memory of numpy's arrays of numbers and times, and cannot say which of its
    buffers those are. It builds text and bytes afresh, so they are spared the cost of a copy.
    """
    if size_bytes <= SMALL_BYTES:
        return pa.Table.from_batches([pa.concat_batches(table.to_batches())])
    columns = [
        column if column.type in _NEVER_SHARED else pa.concat_arrays(column.chunks)
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def joined(tables: list[pa.Table]) -> pa.Table:
    """Join buffered tables. Tombstones have one more column, and a topic may gain others."""
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="default")
