"""A Spark task may write far more than it can buffer, and a file for each buffer would be small.

So such a task keeps one file of each partition open, and adds every buffer to it as a row group.
The records cannot be written again after a failure, which is left to Spark's retry of the task.
"""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial

import pyarrow as pa

from txstore.protocol.columns import Statistics
from txstore.protocol.topic import DataFile
from txstore.protocol.upkeep.merging import TARGET_BYTES, TARGET_ROWS
from txstore.records.statistics import statistics_after
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.files.staging import Stager, joined, tombstones_in
from txstore.storage.parquet import ROW_GROUP_BYTES, ROW_GROUP_ROWS, parquet_writer, write_groups
from txstore.storage.runtime import Task, parallel

OPEN_FILES = 32
"""On a bucket each holds up to a part in memory. Further partitions get a file for each buffer."""


def stage_large(
    topic_files: TopicFiles,
    tables: Iterable[pa.Table],
    partition: int | None,
    keyless_partition: int,
) -> tuple[list[DataFile], bool]:
    """Do as a `Stager` does, in fewer files. Return them, and whether tombstones were ignored."""
    topic_files.storage.check_writable()
    stager = _LargeStager(topic_files, keyless_partition)
    try:
        stager.add(tables, partition)
        return stager.files(), stager.has_ignored_tombstones
    except BaseException as error:
        stager.abandon(error)
        raise


class _LargeStager(Stager):
    """It is given all its records in one call, and takes none back."""

    def __init__(self, topic_files: TopicFiles, keyless_partition: int) -> None:
        super().__init__(topic_files, keyless_partition)
        self._series: dict[int, _FileSeries] = {}
        self._writing: Task[object] | None = None

    def files(self) -> list[DataFile]:
        if not self._series:
            return super().files()
        self._write_full_buffer()
        self._wait()
        runtime, all_series = self._topic_files.storage.runtime, self._series.values()
        parallel(runtime, [series.close for series in all_series])
        return [file for series in all_series for file in series.files]

    def _write_full_buffer(self) -> None:
        writes = []
        for partition, tables in self._buffer_by_partition():
            if partition not in self._series:
                stays_open = len(self._series) < OPEN_FILES
                self._series[partition] = _FileSeries(self._topic_files, partition, stays_open)
            writes.append(partial(self._series[partition].write, joined(tables)))
        self._pieces, self._buffered_bytes = [], 0
        self._wait()
        runtime = self._topic_files.storage.runtime
        self._writing = runtime.spawn(partial(parallel, runtime, writes))

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def abandon(self, error: BaseException) -> None:
        """Drop the files that are open. The error that led here matters more than any other."""
        with suppress(Exception):
            self._wait()
        for series in self._series.values():
            series.abandon(error)


class _FileSeries:
    """One partition's files in order, the last of which may be open."""

    def __init__(self, topic_files: TopicFiles, partition: int, stays_open: bool) -> None:
        self.files: list[DataFile] = []
        self._topic_files = topic_files
        self._partition = partition
        self._stays_open = stays_open
        self._open: _OpenFile | None = None

    def write(self, table: pa.Table) -> None:
        # Only tables with tombstones have their column.
        if self._open and self._open.schema != table.schema:
            self.close()
        self._open = self._open or _OpenFile(self._topic_files, self._partition, table)
        self._open.write(table)
        if self._open.is_full or not self._stays_open:
            self.close()

    def close(self) -> None:
        if self._open:
            self.files.append(self._open.close())
            self._open = None

    def abandon(self, error: BaseException) -> None:
        if self._open:
            self._open.abandon(error)


class _OpenFile:
    def __init__(self, topic_files: TopicFiles, partition: int, first: pa.Table) -> None:
        self.schema = first.schema
        self._settings = settings = topic_files.settings
        self._partition, self._name = partition, topic_files.new_name()
        self._rows = self._tombstones = self._size = 0
        self._statistics: Statistics = {}
        key = topic_files.key_for(partition, self._name)
        with ExitStack() as stack:
            self._sink = stack.enter_context(topic_files.storage.backend.create(key))
            stack.callback(self._note_size)
            self._writer = stack.enter_context(
                parquet_writer(self._sink, self.schema, self._name, settings.compression, first)
            )
            self._stack = stack.pop_all()

    @property
    def is_full(self) -> bool:
        return self._size >= TARGET_BYTES or self._rows >= TARGET_ROWS

    def write(self, table: pa.Table) -> None:
        write_groups(self._writer, table, ROW_GROUP_BYTES, ROW_GROUP_ROWS)
        columns = self._settings.columns
        self._statistics = statistics_after(self._statistics, self._rows, table, columns)
        self._rows += table.num_rows
        self._tombstones += tombstones_in(table)
        self._note_size()

    def close(self) -> DataFile:
        self._stack.close()
        # The offsets count from 0 until the append gives the file its place in the partition.
        return DataFile(
            partition=self._partition,
            name=self._name,
            size=self._size,
            rows=self._rows,
            start=0,
            end=self._rows,
            statistics=self._statistics,
            tombstones=self._tombstones,
            columns_version=self._settings.columns_version,
        )

    def abandon(self, error: BaseException) -> None:
        with suppress(Exception):
            self._stack.__exit__(type(error), error, error.__traceback__)

    def _note_size(self) -> None:
        self._size = self._sink.tell()
