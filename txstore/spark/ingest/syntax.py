"""A strict pass over a text file.

Spark's readers mend what they do not understand: a bad byte, a stray quote, a second object on a
line. The standard library's refuse it, and know the line.
"""

import csv
import json
from collections import Counter
from typing import IO, NamedTuple

from txstore.errors import SchemaError
from txstore.records.names import fold_case
from txstore.spark.ingest.sources import Source

BLANKS = " \t"
_OTHER_SEPARATORS = {";": "';'", "\t": "'\\t'", "|": "'|'", ",": "','"}
_LONGEST_VALUE = 2**31 - 1


class Shape(NamedTuple):
    """What a well-formed file holds."""

    records: int
    header: tuple[str, ...] = ()
    has_quoted_line_ends: bool = False
    has_windows_line_ends: bool = False


def check_syntax(source: Source) -> Shape:
    """Read a CSV or JSON Lines file to its end, and refuse it unless it is well formed."""
    try:
        with source.open() as text:
            return _check_csv(source, text) if source.format == "csv" else _check_json(source, text)
    except UnicodeError as error:
        raise source.refusal(
            f"it is not {source.encoding} text ({error}). Give its --encoding, such as "
            "windows-1252 or utf-16."
        ) from error
    except (OSError, EOFError) as error:
        raise source.refusal(f"it cannot be read: {error}.") from error


def _check_csv(source: Source, text: IO[str]) -> Shape:
    csv.field_size_limit(_LONGEST_VALUE)
    trim = source.spelling.trim
    rows = csv.reader(text, delimiter=source.separator, strict=True, skipinitialspace=trim)
    header: tuple[str, ...] = ()
    records = seen = 0
    try:
        for row in rows:
            seen += 1
            if not "".join(row).strip(BLANKS):
                continue
            if not header:
                header = _check_header(source, row)
            elif len(row) == len(header):
                records += 1
            else:
                raise source.refusal(
                    f"line {rows.line_num} has {len(row)} values, but the header has "
                    f"{len(header)}: {source.separator.join(header)!r:.80}. The first line must "
                    "name the columns, and a value that holds the separator must be in quotes."
                )
    except csv.Error as error:
        raise source.refusal(
            f"the quotes are wrong at line {rows.line_num} ({error}). Check --separator, close "
            'each quote, and write one inside a value as "".'
        ) from error
    if not header:
        raise source.refusal("it is empty, without even a header. Export it again.")
    line_ends = getattr(text, "newlines", None) or ()
    return Shape(records, header, rows.line_num != seen, "\r\n" in line_ends)


def _check_header(source: Source, row: list[str]) -> tuple[str, ...]:
    if "\0" in "".join(row):
        raise source.refusal("its header holds NULs. Give its --encoding, such as utf-16le.")
    if row[0].startswith(("\ufeff", "ï»¿")):
        raise source.refusal("its byte-order mark is of another encoding. Try utf-8 or utf-16.")
    for other, quoted in _OTHER_SEPARATORS.items():
        if len(row) == 1 and other in row[0] and source.spelling.separator != source.separator:
            raise source.refusal(
                f"its first line is the one value {row[0]!r:.80}. If that is the header, give "
                f"--separator {quoted}; if it is a title, remove it."
            )
    if len(row) > 1 and all(name.startswith(" ") for name in row[1:]):
        raise source.refusal("it has a space after each separator. Give --trim.")
    names = tuple(name.strip() for name in row)
    if "" in names:
        raise source.refusal(
            f"column {names.index('') + 1} of the header has no name. Name or remove it, and "
            "remove any title above the header."
        )
    folded = Counter(map(fold_case, names))
    if repeated := [name for name in names if folded[fold_case(name)] > 1]:
        raise source.refusal(f'the header has the column "{repeated[0]}" twice. Rename one.')
    return names


def _check_json(source: Source, text: IO[str]) -> Shape:
    decode = json.JSONDecoder(object_pairs_hook=_check_object, parse_int=str).decode
    records = 0
    for number, line in enumerate(text, 1):
        if not line.strip(BLANKS + "\r\n"):
            continue
        try:
            if not isinstance(record := decode(line), dict):
                raise SchemaError("it is not an object")
            if "\\ud" in line or "\\uD" in line:
                # Spark would turn half of a surrogate pair into a question mark.
                json.dumps(record, ensure_ascii=False).encode()
        except (ValueError, RecursionError, SchemaError) as error:
            raise source.refusal(
                f"line {number} is not a JSON record ({getattr(error, 'msg', error)}): "
                f"{line.strip()!r:.80}. Write one whole object on each line."
            ) from error
        records += 1
    if not records:
        raise source.refusal("it is empty. Export it again.")
    return Shape(records)


def _check_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(result := dict(pairs)) < len(pairs):
        raise SchemaError("an object has the same key twice")
    return result
