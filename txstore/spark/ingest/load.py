"""From one topic's files to DataFrames that have its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from txstore.errors import InvalidStateError, SchemaError
from txstore.records.names import OWN_COLUMNS, Names, fold_case
from txstore.records.schema import check_key, columns_from
from txstore.spark.failures import raised_as_in_task
from txstore.spark.ingest.frames import Opened, naming, open_sources
from txstore.spark.ingest.inference import infer_schema
from txstore.spark.ingest.sources import Source
from txstore.spark.ingest.text import converted
from txstore.spark.types import arrow_schema, spark_schema


class Part(NamedTuple):
    """Neighbouring files that one Spark job reads."""

    sources: Sequence[Source]
    frame: DataFrame

    def check(self) -> None:
        """Read every value, and write nothing."""
        with naming(self.sources), raised_as_in_task():
            self.frame.write.format("noop").mode("overwrite").save()


@dataclass(frozen=True)
class Load:
    """One topic's files, ready to be written."""

    schema: pa.Schema
    parts: Sequence[Part]
    key: Sequence[str] = ()


def for_existing_topic(
    session: SparkSession, sources: Sequence[Source], schema: pa.Schema, *, may_lack: bool
) -> Load:
    """Prepare files for a topic. Unless they `may_lack` some, tables need all of its columns."""
    wanted = spark_schema(schema)
    files = open_sources(session, sources, wanted)
    return Load(schema, _parts(files, wanted, may_lack=may_lack))


def for_new_topic(
    session: SparkSession,
    sources: Sequence[Source],
    key: Sequence[str],
    types: Mapping[str, str],
    *,
    may_lack: bool,
) -> Load:
    """Work out a topic's columns, and check every value, so that a refusal leaves no topic."""
    files = open_sources(session, sources, None)
    if all(file.frame.isEmpty() and file.source.format == "csv" for file in files):
        raise sources[0].refusal("it has no records to tell the types by. Create the topic first.")
    given = {fold_case(name): T.DataType.fromDDL(kind) for name, kind in types.items()}
    found = infer_schema(files, given)
    with naming(sources):
        schema = arrow_schema([each for each in found if each.name not in OWN_COLUMNS])
        key = [Names(schema.names).resolve(name) for name in key]
        check_key(columns_from(schema), key)
    parts = _parts(files, spark_schema(schema), may_lack=may_lack)
    for part in parts:
        part.check()
    return Load(schema, parts, key)


def check_named(option: str, names: Sequence[str], known: Sequence[str]) -> None:
    """Refuse an option for a topic or column that is not being loaded, which must be a slip."""
    for name in names:
        if name not in known:
            raise InvalidStateError(f'{option} names "{name}", which is not among {list(known)}.')


def _parts(files: Sequence[Opened], wanted: T.StructType, *, may_lack: bool) -> list[Part]:
    typed = [(file.source, _typed(file, wanted, may_lack=may_lack)) for file in files]
    parts = []
    # A union of different types would cast them, and not always exactly.
    for _, group in groupby(typed, key=lambda pair: pair[1].schema):
        sources, frames = zip(*group, strict=True)
        parts.append(Part(sources, reduce(lambda left, right: left.union(right), frames)))
    return parts


def _typed(file: Opened, wanted: T.StructType, *, may_lack: bool) -> DataFrame:
    source, held = file.source, file.frame.schema
    with naming([source]):
        positions = Names(wanted.names).positions(file.schema.names)
        lacking = [name for name in wanted.names if name not in positions]
        # JSON leaves nulls out as a matter of course.
        if lacking and not may_lack and source.format != "json":
            raise SchemaError(
                f"it has {len(positions)} of the topic's {len(wanted)} columns, and lacks "
                f'"{lacking[0]}". To load nulls there, give --allow-missing-columns.'
            )
        if source.format == "parquet":
            return file.frame.toDF(*file.schema.names)
        columns = [
            converted(file.frame[f"c{at}"], held[at].dataType, wanted[name].dataType, name, source)
            for name, at in positions.items()
        ]
        return file.frame.select(*columns).toDF(*positions)
