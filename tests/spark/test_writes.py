"""Executors write each row of a DataFrame once, in order, or the write is refused."""

import pickle
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from pyspark.sql import functions as F
from pyspark.sql import types as T

import txstore
from tests.records.extremes import exactly, extremes
from tests.spark.agreement import agreed, commit, rows_of
from tests.support.versions import needs_variants

NUMBERS = pa.schema([("id", pa.int64())])


def ids(store, topic, **options):
    return store.read_arrow(topic, **options)["id"].to_pylist()


def file_count(store, topic):
    return sum(store.describe(topic)["files"].to_pylist())


@pytest.mark.quick
@pytest.mark.oldest
def test_every_type_survives_both_ways_before_and_after_a_merge(spark, store):
    table = extremes()
    producer = store.producer("writer")
    store.create_topic("from_arrow", table.schema)
    commit(producer, "from_arrow", table.slice(0, 2))
    commit(producer, "from_arrow", table.slice(2))
    frame = store.read(spark, "from_arrow", metadata=True)
    store.create_topic("from_spark", store.read(spark, "from_arrow").schema)
    commit(producer, "from_spark", frame.orderBy("row"))
    commit(producer, "from_arrow", frame)

    assert exactly(store.read_arrow("from_spark")) == exactly(table)
    twice = rows_of(pa.concat_tables([table] * 2))
    assert rows_of(agreed(spark, store, "from_arrow")) == twice
    store.compact("from_arrow")
    assert file_count(store, "from_arrow") == 1
    assert rows_of(agreed(spark, store, "from_arrow")) == twice


def test_rows_keep_the_order_of_their_tasks(spark, store):
    store.create_topic("numbers", NUMBERS, partitions=2)

    commit(store.producer("writer"), "numbers", spark.range(50, numPartitions=5), partition=1)

    assert ids(store, "numbers", partitions=[1]) == [*range(50)]


def test_tasks_without_keys_each_write_one_file_and_share_the_partitions(spark, store):
    store.create_topic("numbers", NUMBERS, partitions=4)

    commit(store.producer("writer"), "numbers", spark.range(40, numPartitions=4))

    description = store.describe("numbers")
    assert description["files"].to_pylist() == [1] * 4
    assert description["records"].to_pylist() == [10] * 4


@pytest.mark.parametrize(("cleanup", "adaptive"), [("delete", "true"), ("compact", "false")])
def test_many_tasks_share_files_and_keep_their_order(spark, store, monkeypatch, cleanup, adaptive):
    monkeypatch.setattr("txstore.spark_engine.writer.DIRECT_FILES", 8)
    for topic in ("shuffled", "reference"):
        store.create_topic(topic, NUMBERS, key="id", partitions=4, cleanup=cleanup)
    session = spark.newSession()
    session.conf.set("spark.sql.adaptive.enabled", adaptive)
    session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "30")
    producer = store.producer("writer")

    commit(producer, "shuffled", session.range(1000, numPartitions=10))

    commit(producer, "reference", pa.table({"id": range(1000)}))
    assert ids(store, "shuffled") == ids(store, "reference")
    # Two tasks write for themselves, and the other eight together.
    assert file_count(store, "shuffled") == 3 * 4
    assert len(list(Path(store.url, "topics/shuffled").glob("[0-9]/*"))) == 3 * 4


def test_a_dataframe_is_computed_once(spark, store):
    store.create_topic("numbers", NUMBERS, key="id", partitions=2)
    calls = spark.sparkContext.accumulator(0)

    def count(batches):
        for batch in batches:
            calls.add(batch.num_rows)
            yield batch

    counted = spark.range(20, numPartitions=2).mapInArrow(count, "id long")
    commit(store.producer("writer"), "numbers", counted.repartition("id"))

    assert (calls.value, sorted(ids(store, "numbers"))) == (20, [*range(20)])


def test_keys_go_to_the_same_partitions_from_spark_and_from_another_process(spark, store):
    table = extremes()
    keys = {"text": "string", "wide": "int64", "several": ["float64", "timestamp", "decimal_38_0"]}
    for topic, key in keys.items():
        store.create_topic(topic, table.schema, key=key, partitions=97)
    program = (
        "import pickle, sys\n"
        "store, table, topics = pickle.load(sys.stdin.buffer)\n"
        "with store.producer('python').transaction() as txn:\n"
        "    for topic in topics: txn.write(topic, table)"
    )
    subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps((store, table, [*keys])), check=True
    )
    frame = store.read(spark, "text").coalesce(1)

    with store.producer("spark").transaction() as txn:
        for topic in keys:
            txn.write(topic, frame)

    for topic in keys:
        placed = store.read_arrow(topic, columns=["row", "_partition"])
        pairs = placed.group_by(["row", "_partition"]).aggregate([([], "count_all")])
        assert pairs["count_all"].to_pylist() == [2] * table.num_rows


@pytest.mark.jars
def test_keys_go_to_the_partitions_that_kafkas_own_hash_picks(spark, store):
    store.create_topic("words", [("word", pa.string())], key="word", partitions=7)
    commit(store.producer("writer"), "words", spark.range(30).selectExpr("'é' || id AS word"))
    kafka = spark._jvm.org.apache.kafka.common.utils.Utils

    placed = store.read_arrow("words", metadata=True).to_pylist()

    assert len(placed) == 30
    for row in placed:
        assert row["_partition"] == kafka.toPositive(kafka.murmur2(row["word"].encode())) % 7


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["id", "1 AS extra"], 'column "extra" is not in the schema'),
        (["id", "id AS ID"], 'column "id" is given twice'),
        (["string(id) AS id"], 'column "id" is int64, but string was given'),
        (["'x' AS note"], 'column "id" is null or missing'),
        pytest.param(
            ["id", "parse_json('1') AS note"],
            'column "note" has the type variant',
            marks=needs_variants,
        ),
        (["id", "array(1) AS note"], 'column "note" is string, but list'),
        (["id AS _offset"], 'no column of topic "t"'),
        (["id", "map() AS note"], 'column "note" has the type map<void,void>'),
    ],
)
def test_a_schema_that_cannot_fit_is_refused_before_any_task_runs(spark, store, columns, message):
    store.create_topic("t", [pa.field("id", pa.int64(), nullable=False), ("note", pa.string())])
    exploding = spark.range(1).where("raise_error('ran') IS NULL")

    with pytest.raises(txstore.SchemaError, match=message):
        commit(store.producer("writer"), "t", exploding.selectExpr(*columns))


def test_a_value_refused_in_a_task_leaves_the_transaction_as_it_was(spark, store):
    store.create_topic("small", [("id", pa.int8()), ("note", pa.string())])

    with store.producer("writer").transaction() as txn:
        txn.write("small", spark.range(2, numPartitions=1).withColumn("NOTE", F.lit(None)))
        with pytest.raises(txstore.SchemaError, match=r'^column "id" is int8, which cannot hold'):
            txn.write("small", spark.range(100, 140, numPartitions=2))
        txn.write("small", spark.range(0, numPartitions=1))
        txn.send("small", {"id": 2})

    assert ids(store, "small") == [0, 1, 2]


def test_untyped_literals_take_the_types_of_their_columns(spark, store):
    store.create_topic(
        "t", [("tags", pa.list_(pa.string())), ("inner", pa.struct([("n", pa.int8())]))]
    )
    frame = spark.sql("SELECT array() AS tags, named_struct('n', NULL) AS inner")

    commit(store.producer("writer"), "t", frame)

    assert store.read_arrow("t").to_pylist() == [{"tags": [], "inner": {"n": None}}]


def test_a_storage_failure_in_a_task_is_a_storage_error(spark, store):
    store.create_topic("numbers", NUMBERS)
    Path(store.url, "topics/numbers/0").write_text("in the way of the partition's folder")

    with pytest.raises(txstore.StorageError, match="topics/numbers/0"):
        commit(store.producer("writer"), "numbers", spark.range(3, numPartitions=1))


def test_a_streaming_dataframe_is_refused(spark, store):
    store.create_topic("numbers", NUMBERS)
    stream = spark.readStream.format("rate").load().selectExpr("value AS id")

    with pytest.raises(txstore.InvalidStateError, match="exactly_once"):
        commit(store.producer("writer"), "numbers", stream)


def test_spark_schemas_make_and_extend_topics(spark, store):
    price = T.StructField("price", T.DecimalType(9, 2), nullable=False)
    store.create_topic("t", T.StructType([price, T.StructField("code", T.VarcharType(3))]))
    store.alter_topic("t", add_columns=[T.StructField("at", T.TimestampType())])

    assert store.schema("t") == pa.schema(
        [
            pa.field("price", pa.decimal128(9, 2), nullable=False),
            ("code", pa.string()),
            ("at", pa.timestamp("us", "UTC")),
        ]
    )
    with pytest.raises(txstore.SchemaError, match='"wait" has the type interval'):
        store.create_topic("u", [T.StructField("wait", T.DayTimeIntervalType())])
    with pytest.raises(txstore.SchemaError, match=r"a DataFrame's \.schema"):
        store.create_topic("u", spark.range(1))


def test_a_task_that_outgrows_its_buffer_writes_one_file_for_each_partition(spark, store):
    store.create_topic("wide", [("id", pa.int64()), ("note", pa.string())], key="id", partitions=2)
    frame = spark.range(80_000, numPartitions=1).selectExpr("id", "repeat('x', 1000) AS note")

    commit(store.producer("writer"), "wide", frame)

    assert (file_count(store, "wide"), store.verify()) == (2, [])
    assert sorted(ids(store, "wide", columns=["id"], filters=[("id", ">=", 79_998)])) == [
        79_998,
        79_999,
    ]
    assert store.read(spark, "wide").agg(F.sum("id")).first()[0] == sum(range(80_000))
