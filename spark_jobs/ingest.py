"""Load CSV, JSON Lines or Parquet files into topics, all in one transaction.

    spark-submit spark_jobs/ingest.py --store lake flights=flights.csv weather=weather.csv

The store and the topics are created as needed. If any file is refused, nothing is loaded.
"""

import argparse
import sys
from collections.abc import Sequence

from pyspark.sql import SparkSession

from txstore import Store
from txstore.spark import jobs
from txstore.spark.ingest import load
from txstore.spark.ingest.frames import naming
from txstore.spark.ingest.sources import Source, Spelling, find_sources


def parser() -> argparse.ArgumentParser:
    """Return the job's arguments."""
    result = jobs.parser(__doc__)
    result.add_argument(
        "inputs", nargs="+", type=jobs.pair, metavar="TOPIC=PATH", help="a file or a folder of them"
    )

    def pairs(group: argparse._ArgumentGroup, name: str, metavar: str, text: str) -> None:
        group.add_argument(
            name, action="append", default=[], type=jobs.pair, metavar=metavar, help=text
        )

    group = result.add_argument_group("the transaction")
    group.add_argument("--id", default="ingest", help="the transactional id (default: ingest)")
    group.add_argument("--once", metavar="KEY", help="do nothing if this id has committed KEY")
    pairs(group, "--tag", "NAME=VALUE", "kept in the journal; repeatable")
    group = result.add_argument_group("topics that do not exist yet")
    pairs(group, "--key", "TOPIC=COLUMN", "the key; repeat it for a key of several columns")
    group.add_argument(
        "--partitions",
        action="append",
        default=[],
        type=_count,
        metavar="TOPIC=N",
        help="default: 1",
    )
    pairs(group, "--type", "COLUMN=TYPE", "a Spark type, such as string or decimal(12,2)")
    group = result.add_argument_group("the files")
    add = group.add_argument
    add("--format", choices=["csv", "json", "parquet"], help="default: by the file's name")
    add("--separator", help="one character, or \\t (default: a comma, and a tab for .tsv)")
    add("--encoding", default="utf-8", help="default: utf-8")
    add("--null", action="append", default=[], metavar="TEXT", help="CSV's null, such as NA")
    add("--trim", action="store_true", help="drop the spaces around CSV's unquoted values")
    add("--decimal-comma", action="store_true", help="numbers are written like 12,5")
    add("--date-format", metavar="PATTERN", help="Spark's, such as dd/MM/yyyy")
    add("--allow-missing-columns", action="store_true", help="load nulls for columns a file lacks")
    return result


def ingest(arguments: argparse.Namespace) -> None:
    """Load the files, and say what was done."""
    options = jobs.storage_options(arguments)
    store = Store(arguments.store, create=True, storage_options=options)
    repeat = f'"{arguments.id}" has already committed "{arguments.once}". Nothing was loaded.'
    # Asked first, so that a retry neither fences a newer run nor needs the files any more.
    if arguments.once is not None and store.committed(arguments.id, once=arguments.once):
        print(repeat)
        return
    sources = _sources(arguments)
    partitions = dict(arguments.partitions)
    load.check_named("--partitions", list(partitions), list(sources))
    load.check_named("--key", [topic for topic, _ in arguments.key], list(sources))
    spark = jobs.session("ingest")
    # Without this, Spark takes only UTF, ASCII and Latin-1.
    spark.conf.set("spark.sql.legacy.javaCharsets", "true")
    existing = store.topics()
    loads = {
        topic: _prepare(spark, store if topic in existing else None, topic, files, arguments)
        for topic, files in sources.items()
    }
    columns = [name for each in loads.values() for name in each.schema.names]
    load.check_named("--type", [name for name, _ in arguments.type], columns)
    with (
        store.producer(arguments.id) as producer,
        producer.transaction(once=arguments.once, tags=dict(arguments.tag)) as txn,
    ):
        # New topics come last: their files are known to be good, and the others' not yet.
        for topic in sorted(loads, key=lambda topic: topic not in existing):
            each = loads[topic]
            if topic not in existing:
                count = partitions.get(topic, 1)
                store.create_topic(topic, each.schema, key=each.key, partitions=count)
                fields = ", ".join(f"{field.name} {field.type}" for field in each.schema)
                print(f'Created topic "{topic}": {fields}')
            for part in each.parts:
                with naming(part.sources):
                    txn.write(topic, part.frame)
        receipt = txn.commit()
    if receipt.already_committed:
        print(repeat)
        return
    for topic in loads:
        print(f"{topic}: {receipt.records.get(topic, 0):,} records")
    if receipt.number is not None:
        print(f'Committed transaction {receipt.number} of "{arguments.id}".')


def _count(text: str) -> tuple[str, int]:
    topic, count = jobs.pair(text)
    if not count.isdecimal() or int(count) < 1:
        raise argparse.ArgumentTypeError(f"{count!r} is not a number of partitions")
    return topic, int(count)


def _sources(arguments: argparse.Namespace) -> dict[str, list[Source]]:
    spelling = Spelling(
        format=arguments.format,
        separator="\t" if arguments.separator == "\\t" else arguments.separator,
        encoding=arguments.encoding,
        nulls=tuple(arguments.null),
        trim=arguments.trim,
        decimal_comma=arguments.decimal_comma,
        date_format=arguments.date_format,
    )
    sources: dict[str, list[Source]] = {}
    for topic, path in arguments.inputs:
        for source in find_sources(path, spelling, jobs.storage_options(arguments)):
            if source in sources.setdefault(topic, []):
                raise source.refusal(f'it is given twice for topic "{topic}". Name it once.')
            sources[topic].append(source)
    return sources


def _prepare(
    spark: SparkSession,
    holder: Store | None,
    topic: str,
    files: Sequence[Source],
    arguments: argparse.Namespace,
) -> load.Load:
    may_lack = arguments.allow_missing_columns
    if holder:
        return load.for_existing_topic(spark, files, holder.schema(topic), may_lack=may_lack)
    key = [column for name, column in arguments.key if name == topic]
    return load.for_new_topic(spark, files, key, dict(arguments.type), may_lack=may_lack)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the job, and return its exit code."""
    return jobs.run(parser(), ingest, argv)


if __name__ == "__main__":
    sys.exit(main())
