"""Other engines read every row of a file, and find its columns by their names.

That is wrong for a data file with hidden records, and for one whose columns have changed since it
was written. This module writes the cleaned copy that a shared table lists in its place.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import pyarrow as pa

from txstore.protocol import paths
from txstore.protocol.columns import Statistics
from txstore.records.schema import file_schema
from txstore.records.statistics import statistics_after
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.parquet import ROW_GROUP_BYTES, ROW_GROUP_ROWS, parquet_writer, write_groups


class CleanedCopy(NamedTuple):
    """A copy that has been written."""

    name: str
    size: int
    rows: int
    statistics: Statistics


def write_cleaned_copy(
    topic_files: TopicFiles, read: Callable[[], Iterator[pa.Table]]
) -> CleanedCopy | None:
    """Write some records that have the topic's columns, or return None if there are none."""
    storage, settings = topic_files.storage, topic_files.settings
    schema = file_schema(settings.columns)

    def attempt() -> CleanedCopy | None:
        tables = (table for table in read() if table.num_rows)
        if (first := next(tables, None)) is None:
            return None
        name, rows, statistics = topic_files.new_name(), 0, Statistics()
        key = paths.key_in(topic_files.folder, paths.cleaned_copy_path(name))
        with storage.backend.create(key) as sink:
            with parquet_writer(sink, schema, name, settings.compression) as writer:
                for records in chain([first], tables):
                    table = pa.Table.from_arrays(records.columns, schema=schema)
                    write_groups(writer, table, ROW_GROUP_BYTES, ROW_GROUP_ROWS)
                    statistics = statistics_after(statistics, rows, table, settings.columns)
                    rows += table.num_rows
            size = sink.tell()
        return CleanedCopy(name, size, rows, statistics)

    storage.check_writable()
    return storage.retry(attempt)
