"""The arguments that commands share, and how their text becomes values."""

import argparse
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Annotated

import pyarrow as pa
import typer

from txstore.errors import TxStoreError
from txstore.formats.spelling import Binary
from txstore.protocol.columns import Column
from txstore.records.schema import arrow_schema, columns_from
from txstore.spark import jobs
from txstore.store import Store

Url = Annotated[str, typer.Argument(metavar="STORE", help="A folder, or s3://bucket/prefix.")]
Topic = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic's name.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, one object on each line.")]
Yes = Annotated[bool, typer.Option("--yes", help="Confirm that this cannot be undone.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")]
StorageOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--storage-option",
        "-o",
        metavar="NAME=VALUE",
        help="An s3fs option, such as endpoint_url=URL. The AWS_* variables work too.",
    ),
]
Columns = Annotated[
    list[str] | None,
    typer.Option(
        "--column", "-c", metavar="NAME:TYPE", help="A column, such as cents:int64. Repeatable."
    ),
]
Key = Annotated[
    list[str] | None,
    typer.Option("--key", metavar="COLUMN", help="A column of the key, which picks the partition."),
]
BinaryAs = Annotated[Binary, typer.Option("--binary", help="How binary values are written.")]

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_TYPES = (
    "boolean, int8, int16, int32, int64, float32, float64, decimal(P,S), string, binary, date, "
    "timestamp or timestamp_ntz"
)


def open_store(
    url: str, options: list[str] | None, *, read_only: bool = False, create: bool = False
) -> Store:
    """Open the store that the arguments name."""
    try:
        pairs = [jobs.pair(text) for text in options or ()]
    except argparse.ArgumentTypeError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--storage-option") from None
    parsed = jobs.storage_options(argparse.Namespace(storage_option=pairs))
    return Store(url, create=create, read_only=read_only, storage_options=parsed or None)


def age(text: str, option: str) -> timedelta:
    """Return an age such as 90m or 7d. A bare number is refused: a wrong unit deletes data."""
    if not (match := re.fullmatch(r"([0-9]{1,7})([smhdw])", text)):
        advice = f"{text!r} is no age. Give a number and s, m, h, d or w, as in 7d."
        raise typer.BadParameter(advice, param_hint=option)
    return timedelta(**{_UNITS[match[2]]: int(match[1])})


def moment(text: str, option: str) -> datetime:
    """Return an ISO 8601 time. One without a zone is local."""
    try:
        if re.match(r"\d{4}-", text):
            return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        pass
    advice = f"{text!r} is no time. Write it like 2026-12-25T09:14:02Z."
    raise typer.BadParameter(advice, param_hint=option)


def column_types(specs: Iterable[str] | None) -> dict[str, pa.DataType]:
    """Return the types of some NAME:TYPE arguments."""
    types = {}
    for spec in specs or ():
        name, _, kind = spec.rpartition(":")
        try:
            (field,) = arrow_schema((Column(1, name, kind.lower().replace(" ", "")),))
        except (TxStoreError, ValueError, TypeError, OverflowError):
            field = None
        if field is None or not name or name in types:
            advice = f"{spec!r} is not a new NAME:TYPE. The types are {_TYPES}."
            raise typer.BadParameter(advice, param_hint="--column")
        types[name] = field.type
    return types


def type_names(schema: pa.Schema) -> dict[str, str]:
    """Return each column's type as --column spells it."""
    return {
        column.name: str(field.type) if column.children else column.type
        for column, field in zip(columns_from(schema), schema, strict=True)
    }


def confirm(yes: bool, what: str) -> None:
    """Refuse what cannot be undone unless --yes was given."""
    if not yes:
        raise typer.BadParameter(f"{what} cannot be undone, so it needs --yes.")
