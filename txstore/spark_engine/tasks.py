"""This is the executors' half of writing a DataFrame. `writer` is the driver's half.

A task yields *outputs*, which are rows of `OUTPUT_COLUMNS`. Each is either the list of files that
the task staged, or records for one partition that are shuffled to another task to be staged.
A *block* is a run of neighbouring tasks whose shuffled records end up in the same files.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import TypeAlias

import msgspec
import pyarrow as pa
from pyspark import TaskContext

from txstore.errors import InvalidStateError
from txstore.protocol.topic import DataFile, Settings
from txstore.records.casts import conform, tables_of
from txstore.records.partitioner import split
from txstore.records.rejects import Rejected
from txstore.records.sizes import slices
from txstore.spark_engine.failures import reported_to_driver
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.files.large_files import stage_large
from txstore.storage.files.staging import Stager, compaction_key

OUTPUT_COLUMNS = "block int, partition int, task int, sequence long, content binary"
"""Sorting by the first four columns puts each partition's records back in their original order."""
_OUTPUT = pa.schema(
    [
        ("block", pa.int32()),
        ("partition", pa.int32()),
        ("task", pa.int32()),
        ("sequence", pa.int64()),
        ("content", pa.binary()),
    ]
)
_FILE_LIST = -1
"""The partition of an output that lists files."""
_OUTPUT_BYTES = 4 * 2**20
_BLOCK_TASKS = 64
"""How many neighbouring tasks share their files after a shuffle."""

Records: TypeAlias = pa.RecordBatch | pa.Table | Rejected


class Report(msgspec.Struct, frozen=True):
    """What a task tells the driver about the records that it staged."""

    files: list[DataFile]
    has_ignored_tombstones: bool
    rejected: list[DataFile] = []
    """The files of the rejects topic that hold the rows which did not fit."""


@dataclass(frozen=True)
class Destination:
    """Where one write goes. It is pickled to reach the tasks."""

    topic_files: TopicFiles
    partition: int | None
    keyless_partition: int = 0
    """With no key and no partition, task 0 writes to this partition, task 1 to the next."""
    rejects: TopicFiles | None = None
    """The topic for the rows that do not fit. Without one, such a row fails the write."""

    @property
    def settings(self) -> Settings:
        """The topic's settings when the write was planned."""
        return self.topic_files.settings

    def stager(self, task: int) -> Stager:
        """Return a stager for the records of one task."""
        return Stager(self.topic_files, self.keyless_partition + task)

    def stage(self, batches: Iterable[Records], task: int) -> Report:
        """Write one task's batches to files in bounded memory, and report those in order."""
        sieve = _Sieve(self, task)
        report = self.stage_tables(sieve.tables(batches), self.partition, task)
        return msgspec.structs.replace(report, rejected=sieve.rejected_files())

    def fit(self, records: pa.RecordBatch | pa.Table) -> pa.Table:
        """Return records with the topic's file schema, or refuse them."""
        settings = self.settings
        table = records if isinstance(records, pa.Table) else pa.Table.from_batches([records])
        return conform(table, settings.columns, compaction_key(settings))

    def stage_tables(self, tables: Iterable[pa.Table], partition: int | None, task: int) -> Report:
        """Write tables that have the topic's file schema already, and report their files."""
        keyless_partition = self.keyless_partition + task
        return Report(*stage_large(self.topic_files, tables, partition, keyless_partition))


class _Sieve:
    """Fits one task's records to their topic, and stages the rejected rows if there is a place."""

    def __init__(self, destination: Destination, task: int) -> None:
        self._destination = destination
        place = destination.rejects
        self._rejects = Stager(place, destination.keyless_partition + task) if place else None

    def tables(self, batches: Iterable[Records]) -> Iterator[pa.Table]:
        settings, stager = self._destination.settings, self._rejects
        if stager is None:
            return map(self._destination.fit, batches)

        def reject(rows: Rejected) -> None:
            stager.add([rows.table(settings.name, stager.settings.columns)])

        return tables_of(iter(batches), settings.columns, compaction_key(settings), reject)

    def rejected_files(self) -> list[DataFile]:
        return self._rejects.files() if self._rejects else []


def stage_or_forward(
    destination: Destination,
    names: list[str],
    direct_tasks: int | None,
    batches: Iterable[pa.RecordBatch],
) -> Iterator[pa.RecordBatch]:
    """Write a task's records if it is among the first tasks, or else pass them to a shuffle."""
    with reported_to_driver():
        task = _task_number()
        named = (batch.rename_columns(names) for batch in batches)
        if direct_tasks is None or task < direct_tasks:
            yield _file_list_output(task, destination.stage(named, task))
            return
        block = task // max(_BLOCK_TASKS, destination.settings.partitions)
        sieve = _Sieve(destination, task)
        parts = _split_by_partition(destination.settings, sieve.tables(named))
        for sequence, (partition, table) in enumerate(parts):
            yield _output(block, partition, task, sequence, _encode(table))
        # Rejected rows have no key, so they need no shuffle.
        if rejected := sieve.rejected_files():
            yield _file_list_output(task, Report([], False, rejected))


def stage_forwarded(
    destination: Destination, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Write the records in sorted outputs, and pass the lists of files on unchanged."""
    outputs = (batch.slice(row, 1) for batch in batches for row in range(batch.num_rows))
    with reported_to_driver():
        for (_, partition), group in groupby(outputs, key=_block_and_partition):
            if partition == _FILE_LIST:
                yield from group
                continue
            first = next(group)
            tables = map(_decode, chain([first], group))  # noqa: B031
            # A compacted topic takes no explicit partition, and its keys lead to this one anyway.
            chosen = None if destination.settings.is_compacted else partition
            yield _file_list_output(
                first["task"][0].as_py(), destination.stage_tables(tables, chosen, 0)
            )


def report_in(content: bytes) -> Report:
    """Return the report in an output that lists files."""
    return msgspec.json.decode(content, type=Report)


def _split_by_partition(
    settings: Settings, tables: Iterable[pa.Table]
) -> Iterator[tuple[int, pa.Table]]:
    for table in tables:
        for piece in slices(table, _OUTPUT_BYTES):
            yield from split(piece, settings.key, settings.partitions)


def _task_number() -> int:
    if (context := TaskContext.get()) is None:
        raise InvalidStateError("Records can only be staged inside a Spark task.")
    return context.partitionId()


def _block_and_partition(output: pa.RecordBatch) -> tuple[int, int]:
    return output["block"][0].as_py(), output["partition"][0].as_py()


def _file_list_output(task: int, report: Report) -> pa.RecordBatch:
    return _output(0, _FILE_LIST, task, 0, msgspec.json.encode(report))


def _output(*values: object) -> pa.RecordBatch:
    return pa.record_batch([[value] for value in values], schema=_OUTPUT)


def _encode(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _decode(output: pa.RecordBatch) -> pa.Table:
    return pa.ipc.open_stream(output["content"][0].as_py()).read_all()
