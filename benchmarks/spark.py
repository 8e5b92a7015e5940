"""Spark writing and scanning a topic, against plain Parquet and delta-spark."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks import spark_rows
from benchmarks.harness import Measures, Run, check, scratch, timed
from benchmarks.records import Digest
from benchmarks.results import Findings, Row, at_most
from benchmarks.spark_rows import PARTITIONS, ROWS_ARE, TOPIC, digest, totals
from tests.support.tools import spark_jars
from txstore import Store

PARTITION_BY, UNSORTED = "`write.partitionBy(…).parquet`", "`partitionBy` with 8 open writers"
DELTA, PARQUET = "delta-spark", "plain Parquet of the committed rows"
UNSORTED_DELTA = "delta-spark with 8 open writers"
PRUNED, JOINED = "txstore", "txstore, `prune=False`"
COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"

_OPEN_WRITERS = "spark.sql.maxConcurrentOutputFileWriters"
_CLEAN_TOPIC = "clean"


def run_spark_write(run: Run) -> Findings:
    _require_delta()
    count = run.size(10_000_000, 20_000)
    with spark_rows.session() as spark:
        source = spark_rows.rows(spark, 0, count).cache()
        expected = digest(source)
        samples = run.interleave(
            {
                "txstore": partial(_write_topic, source, expected),
                PARTITION_BY: partial(_write_table, source, expected, "parquet", 0),
                UNSORTED: partial(_write_table, source, expected, "parquet", PARTITIONS),
                DELTA: partial(_write_table, source, expected, "delta", 0),
                UNSORTED_DELTA: partial(_write_table, source, expected, "delta", PARTITIONS),
            },
            rounds=10,
        )
    work = f"Spark writing {count:,} rows to {PARTITIONS} keyed partitions"
    ours, parquet = samples.series("txstore", "s"), at_most(0.9, "≤ 0.9 of the time")
    delta = at_most(0.7, "≤ 0.7")
    targets = {PARTITION_BY: parquet, UNSORTED: parquet, DELTA: delta, UNSORTED_DELTA: delta}
    return Findings(
        [Row(work, ours, samples.series(name, "s"), "no", goal) for name, goal in targets.items()],
        [samples.figure(name, "files") for name in samples.rounds],
        f"{ROWS_ARE} The source is cached, and each write is to a new table. The peers partition "
        "by Spark's own hash of the key, without a shuffle. Each is timed as it comes, "
        f"when it sorts each task's rows, and with `{_OPEN_WRITERS}` raised, when it does not.",
    )


def run_spark_read(run: Run) -> Findings:
    _require_delta()
    count, size = run.size((20, 300_000), (10, 1000))
    with spark_rows.session() as spark, scratch() as folder:
        store = _build_topics(spark, folder, count, size)
        source = spark_rows.rows(spark, 0, count * size)
        kept = source.where(f"(id div {size}) % 10 != 4")
        shutil.copytree(folder / "parquet", folder / "delta")
        spark.sql(f"CONVERT TO DELTA parquet.`{str(folder / 'delta').replace('`', '``')}`")
        committed_reads = {
            PRUNED: lambda: store.read(spark, TOPIC),
            JOINED: lambda: store.read(spark, TOPIC, prune=False),
            PARQUET: lambda: spark.read.schema(source.schema).parquet(str(folder / "parquet")),
            DELTA: lambda: spark.read.format("delta").load(str(folder / "delta")),
            COMMITTED: lambda: store.read(spark, _CLEAN_TOPIC),
            UNCOMMITTED: lambda: store.read(spark, _CLEAN_TOPIC, isolation="read_uncommitted"),
        }
        expected_digest, expected_totals = digest(kept), totals(kept)
        for name, read in committed_reads.items():
            check(name, digest(read()), expected_digest)

        def trial(name: str, read: Callable[[], DataFrame]) -> Measures:
            seconds, found = timed(lambda: totals(read()))
            check(name, found, expected_totals)
            return {"s": seconds}

        trials = {name: partial(trial, name, read) for name, read in committed_reads.items()}
        samples = run.interleave(trials, rounds=18)
    work = "Spark read_committed scan, a tenth aborted"
    comparisons = [
        (work, PRUNED, PARQUET, at_most(1.05, "≤ 1.05 of the time")),
        (work, PRUNED, DELTA, at_most(1, "≤ 1.0")),
        (
            "Spark read_committed, nothing aborted",
            COMMITTED,
            UNCOMMITTED,
            at_most(1.02, "≤ 1.02 of the time"),
        ),
        (f"{work}, `prune=False`", JOINED, PARQUET, None),
    ]
    return Findings(
        [
            Row(label, samples.series(ours, "s"), samples.series(peer, "s"), "only reads", target)
            for label, ours, peer, target in comparisons
        ],
        [],
        f"{ROWS_ARE} {count} transactions of {size:,} rows go to {PARTITIONS} keyed partitions, "
        "and every tenth is aborted. The peers scan copies of the very files that hold the "
        "committed rows, from the page cache. The time covers planning and a light aggregate of "
        "every column, whose answer is checked each round; the checksum is taken once. The store "
        "stays open, Delta keeps its log cached, and plain Parquet is given the schema. txstore "
        "skips files that are wholly aborted; `prune=False` leaves them to the anti-join.",
    )


def _require_delta() -> None:
    if spark_jars() is None:
        raise RuntimeError("Spark's JARs for Delta are not installed: run `make tools`.")


def _write_topic(source: DataFrame, expected: Digest) -> Measures:
    with scratch() as folder:
        store = spark_rows.create_topic(folder, source.sparkSession)
        seconds, _ = timed(partial(spark_rows.write, store, source))
        check("the topic", digest(Store(folder).read(source.sparkSession, TOPIC)), expected)
        return {"s": seconds, "files": len(_data_files(folder))}


def _write_table(source: DataFrame, expected: Digest, kind: str, open_writers: int) -> Measures:
    spark = source.sparkSession
    spark.conf.set(_OPEN_WRITERS, open_writers)
    with scratch() as folder:
        table = folder / "table"
        keyed = source.withColumn("part", F.pmod(F.hash("account"), PARTITIONS))
        seconds, _ = timed(lambda: keyed.write.partitionBy("part").format(kind).save(str(table)))
        check(f"the {kind} table", digest(spark.read.format(kind).load(str(table))), expected)
        return {"s": seconds, "files": len(list(table.glob("part=*/*.parquet")))}


def _build_topics(spark: SparkSession, folder: Path, count: int, size: int) -> Store:
    """Write a topic with aborts and one without, and copy the first's committed files."""
    spark_rows.create_topic(folder / "store", spark, _CLEAN_TOPIC)
    store = spark_rows.create_topic(folder / "store", spark)
    (folder / "parquet").mkdir()
    with store.producer("bench") as producer:
        for number in range(count):
            before = _data_files(folder / "store")
            table = spark_rows.rows(spark, number * size, size).toArrow()
            transaction = producer.transaction()
            transaction.write(TOPIC, table)
            if number % 10 == 4:
                transaction.flush()
                transaction.abort()
                continue
            transaction.write(_CLEAN_TOPIC, table)
            transaction.commit()
            for file in _data_files(folder / "store") - before:
                shutil.copy(file, folder / "parquet" / f"{file.parent.name}-{file.name}")
    everything = store.read(spark, TOPIC, isolation="read_uncommitted").count()
    check("rows, with the aborted", everything, count * size)
    return store


def _data_files(folder: Path) -> set[Path]:
    return set(folder.glob(f"topics/{TOPIC}/[0-9]*/*.parquet"))
