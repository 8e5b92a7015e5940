"""Parquet files that carry their own name and checksums, so that damage is noticed."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq

from txstore.storage import checksums
from txstore.storage.envelope import damaged
from txstore.storage.streams import output_stream

ROW_GROUP_BYTES = 16 * 2**20
ROW_GROUP_ROWS = 2**20
TINY_ROWS = 8
"""For so few rows, dictionaries and statistics take longer to write than the values."""
_NAME_KEY = "txstore.name"


@contextmanager
def parquet_writer(
    sink: pa.NativeFile, schema: pa.Schema, name: str, compression: str
) -> Iterator[pq.ParquetWriter]:
    """Write a Parquet file that is to be stored under this name."""
    signer = checksums.Signer(sink.write)
    with (
        output_stream(signer.write) as stream,
        _unsigned_writer(stream, schema, name, compression) as writer,
    ):
        yield writer
        signer.expect_footer()
    signer.finish()


def rows_within(table: pa.Table, limit_bytes: int) -> int:
    """Return about how many of a table's rows fit in so many bytes, and at least one."""
    return max(1, int(table.num_rows * limit_bytes // max(table.nbytes, 1)))


def encode_parquet(table: pa.Table, name: str, compression: str) -> memoryview:
    """Return a whole file."""
    sink = pa.BufferOutputStream()
    is_small = table.get_total_buffer_size() <= ROW_GROUP_BYTES
    group_rows = ROW_GROUP_ROWS if is_small else rows_within(table, ROW_GROUP_BYTES)
    is_tiny = table.num_rows <= TINY_ROWS
    with _unsigned_writer(sink, table.schema, name, compression, is_tiny=is_tiny) as writer:
        writer.write_table(table, min(group_rows, ROW_GROUP_ROWS))
    data = memoryview(sink.getvalue()).cast("B")
    checksums.sign(data)
    return data


@contextmanager
def parquet_reader(source: pa.NativeFile, name: str, where: str) -> Iterator[pq.ParquetFile]:
    """Read a file. Whatever is wrong with its bytes is reported as damage to it."""
    try:
        with source:
            file = pq.ParquetFile(checksums.checked(source, where), page_checksum_verification=True)
            if (file.metadata.metadata or {}).get(_NAME_KEY.encode()) != name.encode():
                raise damaged(where, "it is not the file that was written under this name")
            yield file
    except pa.ArrowMemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(where, str(error).strip()) from error


def decode_parquet(data: bytes, name: str, where: str) -> pa.Table:
    """Return the rows of a whole file."""
    with parquet_reader(pa.BufferReader(data), name, where) as file:
        return file.read(use_threads=False)


@contextmanager
def _unsigned_writer(
    sink: pa.NativeFile, schema: pa.Schema, name: str, compression: str, *, is_tiny: bool = False
) -> Iterator[pq.ParquetWriter]:
    ordered = [] if is_tiny else [field.name for field in schema if _is_ordered(field.type)]
    with pq.ParquetWriter(
        sink,
        schema,
        compression=compression,
        use_dictionary=not is_tiny,
        write_statistics=ordered or False,
        write_page_checksum=True,
    ) as writer:
        yield writer
        writer.add_key_value_metadata({_NAME_KEY: name, checksums.KEY: checksums.BLANK})


def _is_ordered(kind: pa.DataType) -> bool:
    # Parquet's bounds leave NaN out while Spark sorts it last, so Spark would skip rows that match.
    return not (pa.types.is_floating(kind) or pa.types.is_nested(kind) or pa.types.is_binary(kind))
