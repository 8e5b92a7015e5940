"""CSV and JSON Lines as numbered rows of raw values."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple

from txstore.errors import SchemaError
from txstore.records.names import fold_case
from txstore.records.values import MAX_VALUE_BYTES, describe

BLOCK_ROWS = 16_384
BLOCK_CHARACTERS = 2**21
DELIMITERS = (",", ";", "\t", "|")

_MOST_CELL_CHARACTERS = MAX_VALUE_BYTES // 16
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*")
_ABOVE = "If the header is further down, give --skip-lines."


class Block(NamedTuple):
    """Some rows by column, with the line on which each row begins."""

    lines: list[int]
    columns: dict[str, Sequence[Any]]


class Delimited:
    """A CSV file, read as far as its header."""

    def __init__(
        self, text: Iterable[str], delimiter: str | None, skip: int, names: Sequence[str] | None
    ) -> None:
        csv.field_size_limit(_MOST_CELL_CHARACTERS)
        lines, self._skipped = islice(text, skip, None), skip
        first = next(lines, "")
        while first and ((declared := _DECLARED_DELIMITER.fullmatch(first)) or first.isspace()):
            delimiter = delimiter or (declared[1] if declared else None)
            first, self._skipped = next(lines, ""), self._skipped + 1
        if "\0" in first:
            raise SchemaError("It is not UTF-8 text. Give --encoding, or the right --format.")
        self.delimiter = delimiter or _delimiter_of(first)
        self._rows = self._read(chain([first], lines))
        self._header = list(names) if names else self._read_header()
        self.names = [name for name in self._header if name]
        for name, count in Counter(map(fold_case, self.names)).items():
            if count > 1:
                raise SchemaError(f'The header has "{name}" {count} times. Rename the others.')

    def blocks(self) -> Iterator[Block]:
        """Yield the rows that have anything in them."""
        header, width = self._header, len(self._header)
        unnamed = [at for at, name in enumerate(header) if not name]
        lines, rows, size = list[int](), list[list[str]](), 0
        for line, row, characters in self._rows:
            if len(row) < width or (len(row) > width and "".join(row[width:]).strip()):
                raise SchemaError(
                    f"Line {line} has {len(row)} fields, but the header has {width}. Check its "
                    f"quotes and --delimiter. {_ABOVE}"
                )
            if unnamed and (filled := [at for at in unnamed if row[at].strip()]):
                raise SchemaError(
                    f"Line {line} has a value in field {filled[0] + 1}, which has no name in the "
                    f"header. Give it one. {_ABOVE}"
                )
            if row[0].strip(" \ufeff") == header[0] and self._repeats_header(row):
                raise SchemaError(f"Line {line} repeats the header. Remove it.")
            lines.append(line)
            rows.append(row)
            if (size := size + characters) > BLOCK_CHARACTERS or len(rows) == BLOCK_ROWS:
                yield self._block(lines, rows)
                lines, rows, size = [], [], 0
        if rows:
            yield self._block(lines, rows)

    def _repeats_header(self, row: list[str]) -> bool:
        cells = [cell.strip(" \ufeff") for cell in row[: len(self._header)]]
        return len(cells) > 1 and cells == self._header

    def _block(self, lines: list[int], rows: list[list[str]]) -> Block:
        columns = zip(self._header, zip(*rows, strict=False), strict=False)
        return Block(lines, {name: cells for name, cells in columns if name})

    def _read(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], int]]:
        reader = csv.reader(lines, delimiter=self.delimiter, strict=True)
        line = self._skipped + 1
        try:
            for row in reader:
                if (whole := "".join(row)) and not whole.isspace():
                    yield line, row, len(whole) + len(row)
                line = self._skipped + reader.line_num + 1
        except csv.Error as error:
            raise SchemaError(
                f"The record at line {line} is not valid CSV: {error}. Check its quotes."
            ) from None

    def _read_header(self) -> list[str]:
        line, row, _ = next(self._rows, (0, [], 0))
        header = [name.strip().lstrip("\ufeff") for name in row]
        if not header:
            raise SchemaError("It is empty, without even a header. Check what made it.")
        for name in header:
            if _VALUE.fullmatch(name) or name.startswith(("# ", '"', "{")):
                raise SchemaError(
                    f"Line {line} has {describe(name)} where a column's name should be. If there "
                    f"is no header, give --names; if it is no CSV, --format. {_ABOVE}"
                )
        while not header[-1]:
            header.pop()
        return header


def _delimiter_of(header: str) -> str:
    unquoted = re.sub(r'"[^"]*"', "", header)
    found = [each for each in DELIMITERS if each in unquoted]
    if len(found) > 1:
        raise SchemaError(
            f"Its first line has both {found[0]!r} and {found[1]!r}. Give --delimiter. {_ABOVE}"
        )
    return found[0] if found else ","


def json_blocks(text: Iterable[str], skip: int) -> Iterator[Block]:
    """Yield the objects of JSON Lines. A fraction stays a `Decimal`, and so keeps its digits."""
    decoder = json.JSONDecoder(parse_float=Decimal, object_pairs_hook=_object)
    lines, records, size = list[int](), list[dict[str, Any]](), 0
    for line, content in islice(enumerate(text, 1), skip, None):
        if content.isspace():
            continue
        try:
            record = decoder.decode(content)
        except (ValueError, ArithmeticError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            raise SchemaError(
                f"Line {line} is not valid JSON: {cause}. Give one object on each line."
            ) from None
        if not isinstance(record, dict):
            raise SchemaError(f"Line {line} is not a JSON object. Give one object on each line.")
        lines.append(line)
        records.append(record)
        if (size := size + len(content)) > BLOCK_CHARACTERS or len(records) == BLOCK_ROWS:
            yield _json_block(lines, records)
            lines, records, size = [], [], 0
    if records:
        yield _json_block(lines, records)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    held = dict(pairs)
    if len(held) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'"{name}" is in one object twice')
    return held


def _json_block(lines: list[int], records: list[dict[str, Any]]) -> Block:
    names = dict.fromkeys(chain.from_iterable(records))
    return Block(lines, {name: [record.get(name) for record in records] for name in names})
