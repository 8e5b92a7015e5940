"""CSV and JSON Lines as numbered rows of raw values."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO, TypeVar

from txstore.errors import SchemaError
from txstore.formats.options import FileOptions
from txstore.records.names import fold_case
from txstore.records.values import MAX_VALUE_BYTES, describe

BLANKS = " \t"
BLOCK_ROWS = 16_384
BLOCK_CHARACTERS = 2**21

_MOST_CELL_CHARACTERS = MAX_VALUE_BYTES // 16
_SEPARATORS = {";": "';'", "\t": "tab", "|": "'|'", ",": "','"}
_NO_NAME = re.compile(r'[-+]?\d[\d.,:/ TZ+-]*|(# |["{]).*')
_TOTALS = frozenset(
    word + mark for word in ("total", "totals", "grand total", "sum") for mark in ("", ":")
)
_FIGURE = re.compile(r"\W*\d[\d\W]*")
_ABOVE = "If the header is further down, give --skip-lines."
_Row = TypeVar("_Row")


class Block(NamedTuple):
    """Some rows by column, with the line on which each row begins."""

    lines: Sequence[int]
    columns: dict[str, Sequence[Any]]


class JsonDecimal(Decimal):
    """A JSON number with a point or an exponent. It keeps its digits, and how they were written."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


class Delimited:
    """A CSV file, read as far as its header."""

    def __init__(self, text: TextIO, separator: str, options: FileOptions) -> None:
        csv.field_size_limit(_MOST_CELL_CHARACTERS)
        self._text, self._separator, self._options = text, separator, options
        skipped = islice(text, options.skip_lines)
        self.rows_above = sum(bool(line.strip(f'{BLANKS}{separator}"\r\n')) for line in skipped)
        self.has_quoted_line_ends = False
        self.line_ends: set[str] = set()
        """Those that have ended a row so far."""
        self._last_line = ""
        self._rows = self._read()
        header = options.names.split(",") if options.names else self._read_header()
        self.names = [name.strip() for name in header]
        for name, count in Counter(map(fold_case, filter(None, self.names))).items():
            if count > 1:
                raise SchemaError(f'the header has "{name}" {count} times. Rename the others.')

    def blocks(self) -> Iterator[Block]:
        """Yield the rows that have anything in them."""
        for lines, rows in _gathered(self._records()):
            columns = zip(self.names, zip(*rows, strict=True), strict=True)
            yield Block(lines, {name: cells for name, cells in columns if name})

    def _records(self) -> Iterator[tuple[int, list[str], int]]:
        names = self.names
        unnamed = [at for at, name in enumerate(names) if not name]
        for line, row, size in _without_totals(self._rows):
            if len(row) != len(names):
                raise SchemaError(
                    f"line {line} has {len(row)} values, but the header has {len(names)}: "
                    f"{describe(self._separator.join(names))}. A value that holds the separator "
                    f"must be in quotes. {_ABOVE}"
                )
            if unnamed and (filled := [at for at in unnamed if row[at].strip()]):
                raise SchemaError(
                    f"line {line} has a value in column {filled[0] + 1}, which has no name in the "
                    f"header. Give it one. {_ABOVE}"
                )
            if row[0].strip(" \ufeff") == names[0] and self._repeats_header(row):
                raise SchemaError(f"line {line} repeats the header. Remove it.")
            yield line, row, size

    def _repeats_header(self, row: list[str]) -> bool:
        return len(row) > 1 and [cell.strip(" \ufeff") for cell in row] == self.names

    def _read(self) -> Iterator[tuple[int, list[str], int]]:
        trim, first = self._options.trim, self._options.skip_lines + 1
        rows = csv.reader(
            self._lines(), delimiter=self._separator, strict=True, skipinitialspace=trim
        )
        line = first
        try:
            for row in rows:
                if (whole := "".join(row)).strip(BLANKS):
                    yield line, row, len(whole) + len(row)
                self.has_quoted_line_ends |= first + rows.line_num > line + 1
                if (last := self._last_line).endswith(("\r", "\n")):
                    self.line_ends.add("\r\n" if last.endswith("\r\n") else last[-1])
                line = first + rows.line_num
        except csv.Error as error:
            raise SchemaError(
                f"the quotes of the record at line {line} are wrong ({error}). Check --separator, "
                'close each quote, and write one inside a value as "".'
            ) from None

    def _lines(self) -> Iterator[str]:
        for line in self._text:
            self._last_line = line
            yield line

    def _read_header(self) -> list[str]:
        line, row, _ = next(self._rows, (0, [], 0))
        self.rows_above += 1
        if not row:
            raise SchemaError("it is empty, without even a header. Check what made it.")
        if "\0" in "".join(row) or row[0].startswith(("\ufeff", "ï»¿", "ÿþ", "þÿ")):
            raise SchemaError(f"it is not {self._options.codec} text. Give its --encoding.")
        for name in row:
            if _NO_NAME.fullmatch(name.strip()) and not name.startswith(" "):
                raise SchemaError(
                    f"line {line} has {describe(name)} where a column's name should be. If there "
                    f"is no header, give --names; if it is no CSV, --format. {_ABOVE}"
                )
        for other, spelled in _SEPARATORS.items():
            if len(row) == 1 and other in row[0] and other != self._separator:
                raise SchemaError(
                    f"line {line} is the one value {describe(row[0])}. If that is the header, "
                    f"give --separator {spelled}. {_ABOVE}"
                )
        if len(row) > 1 and all(name.startswith(" ") for name in row[1:]):
            raise SchemaError("it has a space after each separator. Give --trim.")
        return row


class JsonLines:
    """A file with an object on each line."""

    def __init__(self, text: TextIO, skip_lines: int) -> None:
        self._lines = islice(enumerate(text, 1), skip_lines, None)
        self.names: dict[str, None] = {}
        """The keys that were met so far."""

    def blocks(self) -> Iterator[Block]:
        """Yield the objects."""
        for lines, records in _gathered(self._records()):
            names = dict.fromkeys(chain.from_iterable(records))
            self.names |= names
            yield Block(lines, {name: [each.get(name) for each in records] for name in names})
        if not self.names:
            raise SchemaError("it is empty. Check what made it.")

    def _records(self) -> Iterator[tuple[int, dict[str, Any], int]]:
        decoder = json.JSONDecoder(parse_float=JsonDecimal, object_pairs_hook=_object)
        for line, content in self._lines:
            if not content.strip(f"{BLANKS}\r\n"):
                continue
            try:
                if not isinstance(record := decoder.decode(content), dict):
                    raise ValueError("it is not an object")
            except (ValueError, ArithmeticError, RecursionError) as error:
                advice = "Give its --encoding" if "\0" in content else "Put one object on a line"
                raise SchemaError(
                    f"line {line} is not a JSON record ({getattr(error, 'msg', error)}): "
                    f"{describe(content.strip())}. {advice}."
                ) from None
            yield line, record, len(content)


def _without_totals(
    rows: Iterable[tuple[int, list[str], int]],
) -> Iterator[tuple[int, list[str], int]]:
    """Refuse a spreadsheet's last row of sums, which would count every amount twice."""
    count = labelled = 0
    for line, row, size in rows:
        count += 1
        labelled += row[0].strip().lower() in _TOTALS
        yield line, row, size
    # Where other rows have such a label too, it is one of the column's values.
    if count > 1 and labelled == 1 and row[0].strip().lower() in _TOTALS:
        figures = [cell for cell in row[1:] if cell.strip()]
        if figures and all(map(_FIGURE.fullmatch, figures)):
            raise SchemaError(
                f"line {line}, the last, looks like a row of totals. Remove it, or move it up if "
                "it is a record."
            )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    held = dict(pairs)
    if len(held) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f'"{name}" is in one object twice')
    return held


def _gathered(rows: Iterable[tuple[int, _Row, int]]) -> Iterator[tuple[list[int], list[_Row]]]:
    """Gather rows, each with its line and its size, into blocks of bounded size."""
    lines, held, total = list[int](), list[_Row](), 0
    for line, row, size in rows:
        lines.append(line)
        held.append(row)
        if (total := total + size) > BLOCK_CHARACTERS or len(held) == BLOCK_ROWS:
            yield lines, held
            lines, held, total = [], [], 0
    if held:
        yield lines, held
