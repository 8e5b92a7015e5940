"""Files as DataFrames. The values of a text file are still text."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from txstore.errors import SchemaError, TxStoreError
from txstore.records.names import fold_case
from txstore.spark.files import EXACT_READING
from txstore.spark.hadoop import hadoop_path
from txstore.spark.ingest.sources import Source
from txstore.spark.ingest.syntax import BLANKS, Shape, check_syntax
from txstore.spark.jars import needing_jars
from txstore.spark.jobs import one_line
from txstore.storage.urls import open_backend

# Spark takes a quoted empty value for the null marker unless that is something else.
_NO_MARKER = "\0txstore\0"


class Opened(NamedTuple):
    """A file's records, in columns named c0, c1 and so on."""

    source: Source
    frame: DataFrame
    schema: T.StructType
    """The columns' names, and their types as far as the format tells."""


def open_sources(
    session: SparkSession, sources: Sequence[Source], topic: T.StructType | None
) -> list[Opened]:
    """Check some files and open them. `topic` is the schema that they are meant for, if known."""
    shapes = _shapes(session, [source for source in sources if source.format != "parquet"])
    opened = []
    for source in sources:
        with naming([source]), needing_jars(session):
            if source.format == "parquet":
                frame = _load(session.read, source)
                opened.append(Opened(source, _numbered(frame), frame.schema))
                continue
            shape = shapes[source.url]
            is_csv = source.format == "csv"
            each = _csv(session, source, shape) if is_csv else _json(session, source, topic)
            if (count := each.frame.count()) != shape.records:
                raise SchemaError(
                    f"it has {shape.records} records, but Spark reads {count}. Check its quotes "
                    "and line ends, and that nothing is still writing to it."
                )
            opened.append(each)
    return opened


@contextmanager
def naming(sources: Sequence[Source]) -> Iterator[None]:
    """Put a file's name into whatever goes wrong while some are read."""
    first, *others = (source.url for source in sources)
    name = f"{first} or one of the {len(others)} files after it" if others else first
    try:
        yield
    except SchemaError as error:
        if str(error).startswith((first, *others)):
            raise
        raise SchemaError(f"{name}: {error}") from error
    except (PySparkException, Py4JJavaError) as error:
        raise SchemaError(f"{name}: Spark failed to read it: {one_line(error)}") from error


def _shapes(session: SparkSession, sources: Sequence[Source]) -> dict[str, Shape]:
    """Check each file in a task of its own, so that no record passes through the driver."""

    def check(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for at in (at for batch in batches for at in batch["id"].to_pylist()):
            try:
                outcome: Shape | TxStoreError = check_syntax(sources[at])
            except TxStoreError as error:
                outcome = error
            yield pa.record_batch({"outcome": [pickle.dumps(outcome)]})

    if not sources:
        return {}
    tasks = session.range(len(sources), numPartitions=len(sources))
    outcomes = [pickle.loads(row[0]) for row in tasks.mapInArrow(check, "outcome binary").collect()]
    for outcome in outcomes:
        if isinstance(outcome, TxStoreError):
            raise outcome
    return {source.url: shape for source, shape in zip(sources, outcomes, strict=True)}


def _csv(session: SparkSession, source: Source, shape: Shape) -> Opened:
    names = [f"c{at}" for at in range(len(shape.header))]
    # Only a file whose every line is a record, in an encoding like ASCII, can be split.
    is_whole = shape.has_quoted_line_ends or "\n".encode(source.encoding) != b"\n"
    reader = session.read.schema(", ".join(f"{name} string" for name in names)).options(
        header=True,
        sep=source.separator.replace("\\", "\\\\"),
        encoding=_java_name(source.encoding),
        escape='"',
        nullValue=_NO_MARKER,
        multiLine=is_whole,
        maxColumns=2 * len(names) + 20480,
        ignoreLeadingWhiteSpace=source.spelling.trim,
        ignoreTrailingWhiteSpace=source.spelling.trim,
    )
    if is_whole and shape.has_windows_line_ends:
        reader = reader.option("lineSep", "\r\n")
    rows = _load(reader, source).where(F.btrim(F.concat_ws("", *names), F.lit(BLANKS)) != "")
    if nulls := list(source.spelling.nulls):
        rows = rows.select(*(F.when(~rows[name].isin(nulls), rows[name]) for name in names))
    schema = T.StructType([T.StructField(name, T.StringType()) for name in shape.header])
    return Opened(source, _numbered(rows), schema)


def _json(session: SparkSession, source: Source, topic: T.StructType | None) -> Opened:
    def reader() -> DataFrameReader:
        failing = session.read.option("mode", "FAILFAST")
        if source.encoding == "utf-8":
            return failing
        return failing.options(encoding=_java_name(source.encoding), lineSep="\n")

    found = _load(reader(), source).schema
    # Numbers are read as text too, because Spark would round them to fit.
    rows = _load(reader().schema(_text_struct(found, topic)), source)
    return Opened(source, _numbered(rows), found)


def _text_struct(found: T.StructType, wanted: T.DataType | None) -> T.StructType:
    fields = wanted.fields if isinstance(wanted, T.StructType) else []
    kinds = {fold_case(field.name): field.dataType for field in fields}
    return T.StructType(
        [
            T.StructField(field.name, _text_type(field.dataType, kinds.get(fold_case(field.name))))
            for field in found
        ]
    )


def _text_type(found: T.DataType, wanted: T.DataType | None) -> T.DataType:
    """Return a type of the same structure whose every leaf is a string."""
    if isinstance(wanted, T.MapType):
        return T.MapType(T.StringType(), _text_type(wanted.valueType, wanted.valueType))
    if isinstance(found, T.StructType):
        return _text_struct(found, wanted)
    if isinstance(found, T.ArrayType):
        item = wanted.elementType if isinstance(wanted, T.ArrayType) else None
        return T.ArrayType(_text_type(found.elementType, item))
    return T.StringType()


def _load(reader: DataFrameReader, source: Source) -> DataFrame:
    place = hadoop_path(open_backend(source.url, source.storage_options))
    return reader.options(**EXACT_READING, **place.options).format(source.format).load(place.path)


def _numbered(frame: DataFrame) -> DataFrame:
    return frame.toDF(*(f"c{at}" for at in range(len(frame.columns))))


def _java_name(encoding: str) -> str:
    return encoding.replace("-le", "le").replace("-be", "be").replace("iso8859", "iso-8859")
