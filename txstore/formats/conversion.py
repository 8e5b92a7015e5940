"""From rows of raw values to tables of a topic's types."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import pyarrow as pa

from txstore.errors import SchemaError
from txstore.formats.spelling import Spelling, nearest_float
from txstore.formats.text import Block
from txstore.records.names import OWN_COLUMNS, Names
from txstore.records.python_arrays import array_of
from txstore.records.values import describe
from txstore.storage.staging import TOMBSTONE

_Reader = Callable[[Any], Any]
_REFUSALS = (ValueError, OverflowError, SchemaError)


def table_of(block: Block, schema: pa.Schema, spelling: Spelling, *, is_json: bool) -> pa.Table:
    """Return a block's columns in the schema's types, or name the first line that does not fit."""
    for line, mark in zip(block.lines, block.columns.get(TOMBSTONE, ()), strict=False):
        if str(mark).lower() == "true":
            raise SchemaError(f"Line {line} is a tombstone. Use Transaction.delete for those.")
    arrays = {}
    for name, values in _by_schema_name(block, schema).items():
        field = schema.field(name)
        read = _json_reader(field.type, spelling) if is_json else _cell_reader(field, spelling)
        try:
            if is_json:
                arrays[name] = array_of([read(value) for value in values], field)
            else:
                # Most columns repeat themselves, so each text is read once.
                cells = pa.array(values, pa.large_string()).dictionary_encode()
                distinct = [read(text) for text in cells.dictionary.to_pylist()]
                arrays[name] = array_of(distinct, field).take(cells.indices)
        except _REFUSALS:
            _refuse_first(block.lines, values, field, read)
            raise
    if not arrays:
        raise SchemaError(f"Line {block.lines[0]} has none of the topic's columns.")
    return pa.table(arrays)


def _by_schema_name(block: Block, schema: pa.Schema) -> dict[str, Sequence[Any]]:
    """Match names without regard to case, in which JSON's lines may differ from each other."""
    names, columns = Names(schema.names), dict[str, Sequence[Any]]()
    for given, values in block.columns.items():
        if given in OWN_COLUMNS:
            continue
        name = names.resolve(given)
        if name not in columns:
            columns[name] = values
            continue
        pairs = list(zip(columns[name], values, strict=True))
        for line, pair in zip(block.lines, pairs, strict=True):
            if None not in pair:
                raise SchemaError(f'Line {line} has "{name}" twice. Keep one of the two.')
        columns[name] = [second if first is None else first for first, second in pairs]
    return columns


def _refuse_first(lines: list[int], values: Sequence[Any], field: pa.Field, read: _Reader) -> None:
    for line, value in zip(lines, values, strict=True):
        try:
            array_of([read(value)], field)
        except SchemaError as error:
            raise SchemaError(f"Line {line}: {error}") from None
        except (ValueError, OverflowError) as error:
            raise refused(line, field.name, value, error) from None


def refused(line: int, name: str, value: object, cause: object) -> SchemaError:
    """Return the error for one value."""
    shown = value if isinstance(value, Decimal) else describe(value)
    return SchemaError(f'Line {line}, column "{name}": {shown} {cause}')


def _cell_reader(field: pa.Field, spelling: Spelling) -> _Reader:
    is_text = pa.types.is_string(field.type) or pa.types.is_binary(field.type)
    if pa.types.is_nested(field.type):
        nested = _json_reader(field.type, spelling)

        def read(text: str) -> Any:
            try:
                value = json.loads(text, parse_float=Decimal)
            except ValueError:
                raise ValueError("is not JSON, in which a nested value is written.") from None
            return nested(value)
    else:
        read = spelling.reader(field.type)
    if is_text and not field.nullable:
        return read
    nulls = {"", *spelling.nulls}
    return lambda text: None if (text if is_text else text.strip()) in nulls else read(text)


def _json_reader(kind: pa.DataType, spelling: Spelling) -> _Reader:
    """Return a function that reads what JSON has no type for. The library judges the rest."""
    if pa.types.is_map(kind):
        key, item = _json_reader(kind.key_type, spelling), _json_reader(kind.item_type, spelling)
        return _of(dict, lambda held: [(key(at), item(value)) for at, value in held.items()])
    if pa.types.is_list(kind):
        item = _json_reader(kind.value_type, spelling)
        return _of(list, lambda held: [item(value) for value in held])
    if pa.types.is_struct(kind):
        names = Names(kind.names)
        readers = {field.name: _json_reader(field.type, spelling) for field in kind}
        return _of(
            dict, lambda held: {at: readers[names.resolve(at)](each) for at, each in held.items()}
        )
    read = replace(spelling, decimal=spelling.decimal or ".").reader(kind)
    is_float = pa.types.is_floating(kind)

    def flat(value: Any) -> Any:
        if type(value) is str:
            return None if value in spelling.nulls else read(value)
        return nearest_float(value, kind) if is_float and type(value) is Decimal else value

    return flat


def _of(container: type, read: _Reader) -> _Reader:
    return lambda value: read(value) if isinstance(value, container) else value
