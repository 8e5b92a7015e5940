"""A file or a pipe of records, read in bounded memory."""

import gzip
import io
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import IO, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from txstore.errors import SchemaError
from txstore.formats.conversion import table_of
from txstore.formats.inference import infer_schema
from txstore.formats.spelling import Spelling
from txstore.formats.text import BLOCK_ROWS, Block, Delimited, json_blocks
from txstore.records.casts import conform
from txstore.records.names import OWN_COLUMNS, Names
from txstore.records.schema import columns_from
from txstore.storage.staging import TOMBSTONE

Format = Literal["csv", "jsonl", "parquet"]

_SUFFIXES: dict[str, Format] = {
    ".json": "jsonl",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_PARQUET_BATCH_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Source:
    """An open file. Its name is for messages, and gives the format if that is None."""

    stream: IO[bytes]
    name: str
    format: Format | None = None
    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    skip_lines: int = 0
    names: Sequence[str] | None = None
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def chosen_format(self) -> Format:
        """The format that it is read in."""
        suffix = PurePath(self.name.lower().removesuffix(".gz")).suffix
        return self.format or _SUFFIXES.get(suffix, "csv")

    def rereadable(self, stack: ExitStack) -> "Source":
        """Return a source that can seek: this one, or a pipe's copy on disk."""
        if self.stream.seekable():
            return self
        copy = stack.enter_context(tempfile.TemporaryFile(prefix="txstore-"))  # noqa: SIM115
        shutil.copyfileobj(self.stream, copy)
        copy.seek(0)
        return replace(self, stream=copy)

    def infer(self, given: Mapping[str, pa.DataType]) -> pa.Schema:
        """Return a schema that holds every value unchanged, and rewind."""
        start = self.stream.tell()
        with self._opened() as stream:
            if self.chosen_format == "parquet":
                held = pq.ParquetFile(stream).schema_arrow
                types = {each.name: each.type for each in held if each.name not in OWN_COLUMNS}
                types = {n: pa.string() if pa.types.is_null(t) else t for n, t in types.items()}
                schema = pa.schema(types | dict(given))
            else:
                with self._rows(stream) as (names, blocks, spelling):
                    is_json = self.chosen_format == "jsonl"
                    schema = infer_schema(blocks, names, given, spelling, is_json=is_json)
        self.stream.seek(start)
        return schema

    def check(self, schema: pa.Schema) -> None:
        """Refuse the file unless a topic with this schema would take all of it, and rewind."""
        start, columns = self.stream.tell(), columns_from(schema)
        for table in self.tables(schema):
            conform(table, columns)
        self.stream.seek(start)

    def size(self) -> int | None:
        """Return how many bytes it has, unless it is a pipe."""
        return os.fstat(self.stream.fileno()).st_size if self.stream.seekable() else None

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the records for a topic with this schema."""
        with self._opened() as stream:
            if self.chosen_format == "parquet":
                yield from _parquet_tables(stream)
                return
            with self._rows(stream) as (names, blocks, spelling):
                Names(schema.names).positions(names)
                for block in blocks:
                    yield table_of(block, schema, spelling, is_json=self.chosen_format == "jsonl")

    @contextmanager
    def _rows(self, stream: IO[bytes]) -> Iterator[tuple[list[str], Iterator[Block], Spelling]]:
        text = io.TextIOWrapper(stream, self.encoding, newline="")
        try:
            if self.chosen_format == "jsonl":
                yield [], json_blocks(text, self.skip_lines), self.spelling
                return
            file = Delimited(text, self.delimiter, self.skip_lines, self.names)
            # Semicolons come from where the comma is the decimal mark, and 1.234 is over 1,000.
            decimal = self.spelling.decimal or (None if file.delimiter == ";" else ".")
            yield file.names, file.blocks(), replace(self.spelling, decimal=decimal)
        finally:
            if not stream.closed:
                text.detach()

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            if self.name.lower().endswith(".gz"):
                yield gzip.GzipFile(fileobj=self.stream, mode="rb")  # type: ignore[misc]
            else:
                yield self.stream
        except SchemaError as error:
            raise SchemaError(f"{self.name}: {error}") from None
        except UnicodeError:
            raise SchemaError(
                f"{self.name} is not {self.encoding.removesuffix('-sig')} text. Give its "
                "--encoding, such as cp1252 or utf-16, or the right --format."
            ) from None
        except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
            raise SchemaError(
                f"{self.name} cannot be read as {self.chosen_format}: {error}"
            ) from error


def _parquet_tables(stream: IO[bytes]) -> Iterator[pa.Table]:
    file = pq.ParquetFile(
        stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    for at in range(file.num_row_groups):
        group = file.metadata.row_group(at)
        fitting = group.num_rows * _PARQUET_BATCH_BYTES // max(group.total_byte_size, 1)
        rows = max(1, min(fitting, BLOCK_ROWS))
        for batch in file.iter_batches(rows, row_groups=[at], use_threads=False):
            if TOMBSTONE in batch.schema.names and pc.any(batch[TOMBSTONE]).as_py():
                raise SchemaError("It has tombstones. Use Transaction.delete for those.")
            yield pa.Table.from_batches([batch])
