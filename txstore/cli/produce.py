"""Writing a file to a topic."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pyarrow as pa
import typer

from txstore.cli.options import (
    BinaryAs,
    Columns,
    Json,
    Key,
    StorageOptions,
    Topic,
    Url,
    column_types,
    open_store,
    type_names,
)
from txstore.cli.output import Report, notice, outcome, progress
from txstore.errors import NotFoundError
from txstore.formats.source import Format, Source
from txstore.formats.spelling import Spelling
from txstore.protocol.names import topic_folder
from txstore.records.names import Names, fold_case
from txstore.records.schema import check_key, columns_from


def _reading(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="The file", **more)


def produce(
    url: Url,
    topic: Topic,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Or - for standard input.")] = "-",
    create: Annotated[
        bool, typer.Option("--create", help="Make the store and the topic if they are missing.")
    ] = False,
    columns: Columns = None,
    key: Key = None,
    partitions: Annotated[int | None, typer.Option(min=1, help="For --create.")] = None,
    partition: Annotated[int | None, typer.Option(help="Write to this partition only.")] = None,
    once: Annotated[
        str | None, typer.Option(metavar="KEY", help="Write nothing if the id has committed KEY.")
    ] = None,
    id_: Annotated[
        str | None, typer.Option("--id", help="The transactional id. Default: produce-TOPIC.")
    ] = None,
    format_: Annotated[Format | None, _reading(None, "By its name, or csv.", "--format")] = None,
    encoding: Annotated[str, _reading("NAME", "Such as cp1252 or utf-16.")] = "utf-8",
    delimiter: Annotated[str | None, _reading("CHAR", "Or tab. Default: the header's.")] = None,
    skip_lines: Annotated[int, _reading("N", "How many lines precede the header.", min=0)] = 0,
    names: Annotated[str | None, _reading("A,B,C", "The columns, if there is no header.")] = None,
    null: Annotated[list[str] | None, _reading("TEXT", "A word for no value, such as NA.")] = None,
    decimal: Annotated[Literal[".", ","] | None, _reading(None, "The decimal mark.")] = None,
    thousands: Annotated[str | None, _reading("CHAR", "The mark between thousands.")] = None,
    date_format: Annotated[list[str] | None, _reading("PATTERN", "Such as %d/%m/%Y.")] = None,
    timezone: Annotated[str | None, _reading("ZONE", "That of times without one.")] = None,
    binary: BinaryAs = "text",
    options: StorageOptions = None,
    as_json: Json = False,
) -> None:
    """Write CSV, JSON Lines or Parquet to a topic, all in one transaction."""
    if not create and (columns or key or partitions):
        raise typer.BadParameter("--column, --key and --partitions are for --create.")
    if file == "-" and sys.stdin.isatty():
        raise typer.BadParameter("Name a file, or pipe one in.")
    if thousands is not None and (thousands == (decimal or ".") or not _is_mark(thousands)):
        raise typer.BadParameter("--thousands takes one mark, other than that of --decimal.")
    delimiter = "\t" if delimiter in ("tab", r"\t") else delimiter
    if delimiter is not None and not _is_mark(delimiter):
        raise typer.BadParameter("--delimiter takes one mark, or tab.")
    formats, nulls = tuple(date_format or ()), frozenset(null or ())
    if any("%y" not in pattern.lower() for pattern in formats):
        raise typer.BadParameter("A --date-format needs the year, %Y.")
    spelling = Spelling(decimal, thousands, formats, _zone(timezone), nulls, binary)
    header = [name.strip() for name in names.split(",")] if names else None
    topic_folder(topic)

    with ExitStack() as stack:
        stream = sys.stdin.buffer if file == "-" else stack.enter_context(open(file, "rb"))
        name = "standard input" if file == "-" else file
        source = Source(
            stream, name, format_, _codec(encoding), delimiter, skip_lines, header, spelling
        )
        report = stack.enter_context(progress())
        if source.chosen_format == "parquet":
            source = source.rereadable(stack)
        if create and not _exists(url, options, topic):
            source = source.rereadable(stack)
            report("Choosing types", 0, None)
            _create(url, options, topic, source, column_types(columns), key, partitions, report)
        store = open_store(url, options)
        tables = _followed(source, store.schema(topic), report)
        with (
            store.producer(f"produce-{topic}" if id_ is None else id_) as producer,
            producer.transaction(once=once, tags={"file": ascii(name)[1:-1][-1000:]}) as txn,
        ):
            txn.write(topic, tables, partition=partition)
            receipt = txn.commit()

    count = receipt.records.get(topic, 0)
    message = f'Committed {count:,} record{"" if count == 1 else "s"} to "{topic}".'
    if receipt.already_committed:
        message = f'"{once}" was committed before, so nothing was written.'
    outcome(message, as_json, **asdict(receipt))


def _exists(url: str, options: list[str] | None, topic: str) -> bool:
    try:
        open_store(url, options, read_only=True).schema(topic)
    except NotFoundError:
        return False
    return True


def _create(
    url: str,
    options: list[str] | None,
    topic: str,
    source: Source,
    given: dict[str, pa.DataType],
    key: list[str] | None,
    partitions: int | None,
    report: Report,
) -> None:
    schema = source.infer(given)
    keys = [Names(schema.names).resolve(name) for name in key or ()]
    check_key(columns_from(schema), keys)
    # A topic's types are final, so it is made only if the whole file is known to fit them.
    report("Checking values", 0, None)
    source.check(schema)
    store = open_store(url, options, create=True)
    store.create_topic(topic, schema, key=keys, partitions=partitions or 1, exist_ok=True)
    types = ", ".join(f"{name}:{kind}" for name, kind in type_names(schema).items())
    notice(f'Created the topic "{topic}" with {types}.')


def _followed(source: Source, schema: pa.Schema, report: Report) -> Iterator[pa.Table]:
    """Yield the file's tables, showing progress, and say which columns it never had."""
    size = source.size()
    count, absent = 0, {fold_case(name): name for name in schema.names}
    for table in source.tables(schema):
        count += table.num_rows
        for name in table.schema.names:
            absent.pop(fold_case(name), None)
        report(f"{count:,} records", source.stream.tell() if size else count, size)
        yield table
    if count and absent:
        notice(f"{source.name} lacks these columns, which are null: {', '.join(absent.values())}.")


def _is_mark(text: str) -> bool:
    return len(text) == 1 and not text.isalnum() and text not in '"\r\n+-'


def _codec(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise typer.BadParameter(f"{name!r} is no encoding.", param_hint="--encoding") from None
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def _zone(name: str | None) -> ZoneInfo | None:
    try:
        return None if name is None else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        advice = f"{name!r} is no time zone. Give one like UTC or Europe/Paris."
        raise typer.BadParameter(advice, param_hint="--timezone") from None
