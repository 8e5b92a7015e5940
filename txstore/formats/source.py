"""A file or a pipe of records, read strictly and in bounded memory.

Spark's and Arrow's readers mend what they do not understand: a bad byte, a stray quote, a second
object on a line. The standard library's refuse it, and know the line.
"""

import bz2
import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa

from txstore.errors import SchemaError
from txstore.formats.conversion import table_of
from txstore.formats.inference import Evidence
from txstore.formats.options import FileOptions, Format
from txstore.formats.parquet import Parquet
from txstore.formats.text import Delimited, JsonLines
from txstore.records.casts import conform
from txstore.records.names import Names
from txstore.records.schema import columns_from

_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open}


@dataclass(frozen=True)
class Shape:
    """What a file that fits its topic holds."""

    records: int
    columns: tuple[str, ...]
    """As the file names them. A CSV column that is empty, header and all, is ""."""
    rows_above: int = 0
    """How many rows of CSV that are not blank come before the first record."""
    has_quoted_line_ends: bool = False
    line_ends: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Source:
    """An open file. Each method reads it from where the stream stands to its end."""

    stream: IO[bytes]
    name: str
    options: FileOptions

    @property
    def format(self) -> Format:
        """The format that it is read in."""
        return self.options.format_of(self.name)

    def survey(self, given: Mapping[str, pa.DataType]) -> Evidence:
        """Return what its values say of their types, other than those `given`."""
        evidence = Evidence(self.name, self.options.spelling_of(self.name), self.format == "json")
        with self._opened() as file:
            if isinstance(file, Parquet):
                evidence.declare(file.schema)
                return evidence
            for name in filter(None, file.names):
                evidence.child(name)
            for block in file.blocks():
                evidence.add_block(block, given)
        return evidence

    def check(self, schema: pa.Schema) -> Shape:
        """Refuse the file unless a topic with this schema would take all of it."""
        columns = columns_from(schema)
        with self._opened() as file:
            records = 0
            for table in self._tables(file, schema):
                conform(table, columns)
                records += table.num_rows
            if not isinstance(file, Delimited):
                return Shape(records, tuple(file.names))
            line_ends = (file.has_quoted_line_ends, frozenset(file.line_ends))
            return Shape(records, tuple(file.names), file.rows_above, *line_ends)

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the records for a topic with this schema."""
        with self._opened() as file:
            yield from self._tables(file, schema)

    def _tables(
        self, file: Delimited | JsonLines | Parquet, schema: pa.Schema
    ) -> Iterator[pa.Table]:
        if isinstance(file, Parquet):
            self._check_columns(file.names, schema)
            yield from file.tables()
            return
        spelling, blocks = self.options.spelling_of(self.name), file.blocks()
        # A title that was taken for the header is best told from the rows below it.
        first = [*islice(blocks, 1)]
        # JSON leaves nulls out as a matter of course.
        if isinstance(file, Delimited):
            self._check_columns(file.names, schema)
        for block in chain(first, blocks):
            yield table_of(block, schema, spelling, is_json=self.format == "json")

    def _check_columns(self, names: list[str], schema: pa.Schema) -> None:
        held = Names(schema.names).positions(filter(None, names))
        lacking = [name for name in schema.names if name not in held]
        if lacking and not self.options.allow_missing_columns:
            raise SchemaError(
                f"it has {len(held)} of the topic's {len(schema)} columns, and lacks "
                f'"{lacking[0]}". To load nulls there, give --allow-missing-columns.'
            )

    @contextmanager
    def _opened(self) -> Iterator[Delimited | JsonLines | Parquet]:
        options, unpack = self.options, _UNPACKERS.get(PurePath(self.name).suffix)
        stream = unpack(self.stream) if unpack else self.stream
        codec = "utf-8-sig" if options.codec == "utf-8" else options.codec
        text = io.TextIOWrapper(stream, codec, newline="")
        try:
            if self.format == "parquet":
                yield Parquet(stream)
            elif self.format == "json":
                yield JsonLines(text, options.skip_lines)
            else:
                yield Delimited(text, options.separator_of(self.name), options)
        except SchemaError as error:
            raise SchemaError(f"{self.name}: {error}") from None
        except UnicodeError:
            raise SchemaError(
                f"{self.name}: it is not {options.codec} text. Give its --encoding, such as "
                "windows-1252 or utf-16, or its --format."
            ) from None
        except (pa.ArrowException, OSError, EOFError, zlib.error) as error:
            raise SchemaError(f"{self.name}: it is not readable {self.format}: {error}") from error
        finally:
            # Otherwise the wrapper would close the caller's stream.
            if not stream.closed:
                text.detach()
