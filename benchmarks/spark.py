"""Spark writing and scanning a topic, against plain Parquet and delta-spark."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks import spark_rows
from benchmarks.harness import Measures, Run, Trial, check, scratch, timed
from benchmarks.records import Digest
from benchmarks.results import Findings, Row, at_most
from benchmarks.spark_rows import PARTITIONS, ROWS_ARE, TOPIC, digest, totals
from tests.support.tools import spark_jars
from txstore import Store

PARTITION_BY, OWN_WRITER = "`write.partitionBy(…).parquet`", "Spark's own writer with Kafka's hash"
DELTA, PARQUET = "delta-spark", "plain Parquet of the committed rows"
UNLIMITED = "txstore, with no limit on a batch's bytes"
PRUNED, JOINED = "txstore", "txstore, `prune=False`"
COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"

_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_SPARKS_HASH = "hash(account)"
# This one has Kafka's seed, and takes only text.
_MURMUR2 = "org.apache.commons.codec.digest.MurmurHash2"
_KAFKAS_HASH = f"int(java_method('{_MURMUR2}', 'hash32', account)) & {2**31 - 1}"
_CLEAN_TOPIC = "clean"


def run_spark_write(run: Run) -> Findings:
    _require_delta()
    count = run.size(10_000_000, 20_000)
    with spark_rows.session() as spark:

        def trials(rows: int) -> dict[str, Trial]:
            source = spark_rows.rows(spark, 0, rows).cache()
            given = (source, digest(source))
            return {
                "txstore": partial(_write_topic, *given),
                UNLIMITED: partial(_write_topic, *given, batch_bytes=2**31 - 1),
                PARTITION_BY: partial(_write_table, *given, "parquet", _SPARKS_HASH),
                OWN_WRITER: partial(_write_table, *given, "parquet", _KAFKAS_HASH),
                DELTA: partial(_write_table, *given, "delta", _SPARKS_HASH),
            }

        samples = run.interleave(trials(count), rounds=10, warm_up=trials(count // 5))
    work = f"Spark writing {count:,} rows to {PARTITIONS} keyed partitions"
    ours, unlimited, plain, own, delta = (samples.series(name, "s") for name in samples.rounds)
    files = max(samples.of("txstore", "files"))
    sizes = [samples.series(name, "MB") for name in ("txstore", PARTITION_BY)]
    shortfalls = [f"{files} files"] if files > 32 else []
    return Findings(
        [
            Row(work, ours, plain, "no", at_most(0.85, "≤ 0.85, in at most 32 files"), shortfalls),
            Row("The bytes of that write", *sizes, "no", at_most(1.05, "≤ 1.05")),
            Row(work, ours, delta, "no", at_most(0.7, "≤ 0.7")),
            Row(work, ours, own, "no"),
            Row(f"{work}, with no limit on a batch's bytes", unlimited, plain, "no"),
        ],
        [samples.figure(name, "files") for name in ("txstore", PARTITION_BY)],
        f"{ROWS_ARE} The source is cached, and each write is to a new table. The peers do not "
        "shuffle, and partition by Spark's own hash of the key unless they are said to use "
        f"Kafka's. The limit on a batch's bytes is `{_BATCH_BYTES}`.",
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


def _write_topic(source: DataFrame, expected: Digest, batch_bytes: int | None = None) -> Measures:
    spark = source.sparkSession
    with scratch() as folder:
        store = spark_rows.create_topic(folder, spark)
        if batch_bytes:
            spark.conf.set(_BATCH_BYTES, batch_bytes)
        seconds, _ = timed(partial(spark_rows.write, store, source))
        spark.conf.unset(_BATCH_BYTES)
        check("the topic", digest(Store(folder).read(spark, TOPIC)), expected)
        return {"s": seconds} | _sizes(_data_files(folder))


def _write_table(source: DataFrame, expected: Digest, kind: str, hashed: str) -> Measures:
    spark = source.sparkSession
    with scratch() as folder:
        table = folder / "table"
        keyed = source.withColumn("part", F.pmod(F.expr(hashed), PARTITIONS))
        seconds, _ = timed(lambda: keyed.write.partitionBy("part").format(kind).save(str(table)))
        check(f"the {kind} table", digest(spark.read.format(kind).load(str(table))), expected)
        return {"s": seconds} | _sizes(set(table.glob("part=*/*.parquet")))


def _sizes(files: set[Path]) -> Measures:
    return {"files": len(files), "MB": sum(file.stat().st_size for file in files) / 1e6}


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
