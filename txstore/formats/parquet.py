"""A user's Parquet file as blocks."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from txstore.formats.blocks import Block, Parsers
from txstore.formats.footers import Footer
from txstore.formats.options import LoadOptions
from txstore.formats.stored import StoredColumn, Storing, leaves_of, topic_type
from txstore.records.names import fold_case

MAGIC = b"PAR1"
_BLOCK_BYTES = 8 * 2**20
_BLOCK_ROWS = 2**15


class Parquet:
    """A Parquet file, read as far as its footer."""

    def __init__(self, stream: IO[bytes], options: LoadOptions) -> None:
        self._stream, self._options = stream, options
        self._file = self._open("us")
        metadata, stored = self._file.metadata, self._file.schema_arrow
        footer = Footer(metadata.metadata)
        is_int96 = (leaf.physical_type == "INT96" for leaf in self._file.schema)
        self._storings: dict[str, Storing] = {}
        self._notes: list[str] = []
        self.types: dict[str, pa.DataType] = {}
        """The type that a new topic would give each column."""
        self.doubts: dict[str, str] = {}
        """For a column whose stored type misleads, what it really is."""
        for field in stored:
            leaves = leaves_of(field.type)
            storing = Storing(
                footer, tuple(islice(is_int96, len(leaves))), options.round_nanoseconds
            )
            if footer.is_unnamed_index(field.name) and not options.mentions(field.name):
                # Whole numbers are what filtering leaves. Dates or words were put there on purpose.
                if not pa.types.is_integer(field.type):
                    self._notes.append(
                        f"its unnamed pandas index is left out. Give --rename {field.name}=NEW to "
                        "keep it, or --drop."
                    )
                continue
            if field.name in self.types:
                raise pa.ArrowInvalid(f'it has two columns named "{field.name}"')
            self._storings[field.name] = storing
            self.types[field.name] = topic_type(field.type, iter(storing.is_int96))
            if meaning := footer.counted_unit(field):
                self.doubts[field.name] = meaning
            if any(map(pa.types.is_duration, leaves)) and options.name_for(field.name):
                self._notes.append(f'the durations in "{field.name}" are loaded as microseconds.')
        self._index_storing = Storing(footer, (False,), round_nanoseconds=False)
        self._ranges: dict[str, range] = {}
        for name, index in footer.named_ranges().items():
            if fold_case(name) in map(fold_case, stored.names):
                continue
            if len(index) != metadata.num_rows:
                # Some tool has sliced or joined the rows, and copied the footer as it was.
                self._notes.append(f'its pandas index "{name}" is for other rows, and is left out.')
                continue
            self._ranges[name], self.types[name] = index, pa.int64()
        # Spark has only microseconds, so its own files need not be read a second time.
        may_be_finer = not footer.is_from_spark
        self._finer = [n for n, how in self._storings.items() if may_be_finer and any(how.is_int96)]

    def parsers(self, start: int, stop: int | None) -> Parsers:
        """Yield the blocks of the row groups whose place in the file is from `start` to `stop`."""
        metadata = self._file.metadata
        finer_file = self._open("ns") if self._finer else None
        offset = first_row = rows_before_piece = 0
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if offset < start:
                rows_before_piece += group.num_rows
            elif (stop is None or offset < stop) and group.num_rows:
                row = first_row
                for batch, finer in self._batches(number, finer_file):
                    yield partial(self._block, batch, finer, row, rows_before_piece)
                    row += batch.num_rows
            first_row += group.num_rows
            if start or stop is not None:
                columns = map(group.column, range(group.num_columns))
                offset += sum(column.total_compressed_size for column in columns)
        if not (start or first_row):
            yield self.header

    def header(self) -> Block:
        """Return a block of no rows, which has the file's columns."""
        schema = self._file.schema_arrow
        empty = pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)
        return self._block(empty, None, 0, 0)

    def _open(self, int96_unit: str) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._stream,
            buffer_size=2**20,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )

    def _batches(self, number: int, finer_file: pq.ParquetFile | None) -> Iterator[tuple[Any, Any]]:
        group = self._file.metadata.row_group(number)
        fitting = group.num_rows * _BLOCK_BYTES // max(group.total_byte_size, 1)
        rows = max(1, min(fitting, _BLOCK_ROWS))
        batches = self._file.iter_batches(rows, [number], use_threads=False)
        if finer_file is None:
            return zip(batches, repeat(None))
        finer = finer_file.iter_batches(rows, [number], self._finer, use_threads=False)
        return zip(batches, finer, strict=True)

    def _block(
        self, batch: pa.RecordBatch, finer: pa.RecordBatch | None, row: int, rows_before_piece: int
    ) -> Block:
        columns = {}
        for name, storing in self._storings.items():
            twin = finer[name] if finer is not None and name in self._finer else None
            columns[name] = StoredColumn(batch[name], storing, twin)
        rows = np.arange(row, row + batch.num_rows)
        for name, index in self._ranges.items():
            values = pa.array(index.start + rows * index.step)
            columns[name] = StoredColumn(values, self._index_storing)
        return Block(
            rows + 1 - rows_before_piece,
            columns,
            last_line=row + batch.num_rows - rows_before_piece,
            notes=list(self._notes),
            optional=frozenset(self._ranges),
        )
