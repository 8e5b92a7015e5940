"""Choosing a new topic's types from every value in a file, so that none of them is changed."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import time
from decimal import Decimal
from typing import Any

import pyarrow as pa

from txstore.errors import SchemaError
from txstore.formats.conversion import refused
from txstore.formats.spelling import TRUTHS, Spelling
from txstore.formats.text import Block
from txstore.records.names import OWN_COLUMNS, fold_case
from txstore.records.schema import MAX_DECIMAL_DIGITS, MAX_DEPTH

MOST_DECIMAL_PLACES = 9
"""A number with more was most likely printed from a float."""

_CODE = re.compile(r"0\d+|\+\d{7,}|\d+[eE]\d+|\d{39,}")
_NO_VALUE = re.compile(r"na|n/a|#n/a|nan|null|none|nil|\\n|-+|–|—|\?|\.|#[a-z/0]+[!?]", re.I)  # noqa: RUF001
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_LIKE_A_TIME = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?[-/]\d\d?[-/]\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})(,?[ T]\d\d?:\d\d.*)?",
    re.I,
)
_LIKE_A_NUMBER = re.compile(
    r"[-+−(]?[$€£¥]?\s?[-−]?(\d+|\d{1,3}(?P<mark>[,.'’\s])\d{3}((?P=mark)\d{3}){0,3}"  # noqa: RUF001
    r"|\d\d?(,\d\d)+,\d{3})([.,]\d+)?\s?[$€£%]?[-)]?"
)
_ADDRESS = re.compile(r"\d{1,3}(\.\d{1,3}){3}")


def infer_schema(
    blocks: Iterable[Block],
    names: Iterable[str],
    given: Mapping[str, pa.DataType],
    spelling: Spelling,
    *,
    is_json: bool,
) -> pa.Schema:
    """Return the schema of some rows. The `given` columns have their types already."""
    fixed = {fold_case(name): kind for name, kind in given.items()}
    root = _Evidence("", spelling, is_json)
    for name in names:
        root.child(name)
    for block in blocks:
        for name, values in block.columns.items():
            column = root.child(name)
            if fold_case(name) in fixed:
                continue
            pairs: Iterable[tuple[Any, int]] = zip(values, block.lines, strict=True)
            if not is_json:
                pairs = reversed(dict(zip(values[::-1], block.lines[::-1], strict=True)).items())
            for value, line in pairs:
                column.add(value, line)
    for name in given:
        root.child(name)
    return pa.schema(
        (column.name, fixed[folded] if folded in fixed else column.choose())
        for folded, column in root.children.items()
        if column.name not in OWN_COLUMNS
    )


class _Evidence:
    """The kinds of value met in one column, each with its first line and an example."""

    def __init__(self, name: str, spelling: Spelling, is_json: bool, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise SchemaError(f'"{name}" is nested more than {MAX_DEPTH} deep. Flatten it.')
        self.name = name
        self.children: dict[str, _Evidence] = {}
        self._spelling = spelling
        self._is_json = is_json
        self._depth = depth
        self._seen: dict[str, tuple[int, Any]] = {}
        self._places = 0
        self._digits = 0

    def child(self, name: str) -> "_Evidence":
        if (folded := fold_case(name)) not in self.children:
            self.children[folded] = _Evidence(name, self._spelling, self._is_json, self._depth + 1)
        return self.children[folded]

    def add(self, value: Any, line: int) -> None:
        if isinstance(value, dict):
            kind = "struct"
            for name, each in value.items():
                self.child(name).add(each, line)
        elif isinstance(value, list):
            kind = "list"
            for each in value:
                self.child(self.name).add(each, line)
        elif isinstance(value, str):
            if value in self._spelling.nulls or "text" in self._seen:
                return
            kind = self._kind_of_text(value) if self._is_json else self._kind_of_cell(value.strip())
        elif isinstance(value, bool | None):
            kind = "" if value is None else "boolean"
        else:
            kind = "float" if isinstance(value, float) else self._kind_of_number(value)
        if kind and (kind not in self._seen or line < self._seen[kind][0]):
            self._seen[kind] = line, value

    def choose(self) -> pa.DataType:
        kinds = set(self._seen)
        if self._is_json:
            self._check_one_json_type()
        if kinds == {"struct"}:
            fields = [(each.name, each.choose()) for each in self.children.values()]
            return pa.struct(fields) if fields else pa.map_(pa.string(), pa.string())
        if kinds == {"list"}:
            return pa.list_(self.child(self.name).choose())
        values = kinds - {"no value"}
        if values and values <= {"whole", "wide", "fraction", "float", "like a number"}:
            return self._checked(self._number_type(values), pa.decimal128(38, 9))
        if values and values <= {"date", "time", "instant", "like a time"}:
            zone = "UTC" if "instant" in values or self._spelling.zone else None
            kind = pa.date32() if values == {"date"} else pa.timestamp("us", zone)
            return self._checked(kind, kind)
        return self._checked(pa.bool_(), pa.bool_()) if values == {"boolean"} else pa.string()

    def _checked(self, kind: pa.DataType, probe: pa.DataType) -> pa.DataType:
        """Refuse a column that only just fails to have a type, since a topic's types are final."""
        for doubt in ("like a number", "like a time", "no value"):
            if doubt in self._seen:
                line, value = self._seen[doubt]
                try:
                    self._spelling.reader(probe)(value)
                except ValueError as error:
                    advice = f'{error} To keep it as text, give --column "{self.name}:string".'
                    raise refused(line, self.name, value, advice) from None
        return kind

    def _check_one_json_type(self) -> None:
        types = {
            Decimal if type(value) in (int, float) else type(value): (line, value)
            for line, value in self._seen.values()
        }
        if len(types) > 1:
            (first, _), (line, value) = sorted(types.values(), key=lambda seen: seen[0])[:2]
            advice = f"is of another JSON type than on line {first}. Give its type with --column."
            raise refused(line, self.name, value, advice)

    def _number_type(self, kinds: set[str]) -> pa.DataType:
        if kinds == {"whole"}:
            return pa.int64()
        if "float" in kinds or self._digits + self._places > MAX_DECIMAL_DIGITS:
            return pa.float64()
        return pa.decimal128(MAX_DECIMAL_DIGITS, self._places)

    def _kind_of_number(self, number: int | Decimal) -> str:
        _, digits, exponent = Decimal(number).as_tuple()
        self._digits = max(self._digits, len(digits) + int(exponent))
        if isinstance(number, int):
            return "whole" if -(2**63) <= number < 2**63 else "wide"
        self._places = max(self._places, -int(exponent))
        return "fraction" if 0 <= -int(exponent) <= MOST_DECIMAL_PLACES else "float"

    def _kind_of_cell(self, text: str) -> str:
        if not text or text in self._spelling.nulls:
            return ""
        if text.lower() in TRUTHS:
            return "boolean"
        if self._spelling.date_formats and (kind := self._kind_of_time(text)):
            return kind
        if _CODE.fullmatch(text):
            return "text"
        with suppress(ValueError):
            return self._kind_of_number(self._spelling.number(text))
        if _LIKE_A_NUMBER.fullmatch(text) and not _ADDRESS.fullmatch(text):
            return "like a number"
        return self._kind_of_text(text)

    def _kind_of_text(self, text: str) -> str:
        if kind := self._kind_of_time(text):
            return kind
        if _LIKE_A_TIME.fullmatch(text):
            return "like a time"
        return "no value" if not text or _NO_VALUE.fullmatch(text) else "text"

    def _kind_of_time(self, text: str) -> str | None:
        try:
            value = self._spelling.time(text)
        except ValueError:
            return None
        if value.tzinfo:
            return "instant"
        return "date" if value.time() == time() and ":" not in text else "time"
