"""The session, the rows and the checksum that the Spark benchmarks share."""

from contextlib import AbstractContextManager
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.records import CODEC, Digest
from tests.support.spark import spark_session
from txstore import Store

TOPIC = "events"
PARTITIONS = 8
COLUMNS = ("id", "account", "cents", "created", "reference")
ROWS_ARE = "Rows are about 70 bytes, in five columns, and Spark runs locally on every core."


def session(*, delta: bool = True) -> AbstractContextManager[SparkSession]:
    settings = {
        "spark.driver.memory": "4g",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.parquet.compression.codec": CODEC,
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    }
    return spark_session("local[*]", settings, jars=delta)


def rows(spark: SparkSession, first_id: int, count: int) -> DataFrame:
    """Return the rows with some consecutive ids, which are the same whenever they are computed."""
    return spark.range(first_id, first_id + count).selectExpr(
        "id",
        "concat('acct-', 1000000 + pmod(xxhash64(id, 1), 1000000)) AS account",
        "pmod(xxhash64(id, 2), 1000000) AS cents",
        "timestamp_micros(1750000000000000 + 1000 * id + pmod(xxhash64(id, 3), 1000)) AS created",
        "concat(hex(xxhash64(id, 4)), hex(xxhash64(id, 5))) AS reference",
    )


def create_topic(folder: Path, spark: SparkSession, topic: str = TOPIC) -> Store:
    store, schema = Store(folder, create=True), rows(spark, 0, 1).schema
    store.create_topic(topic, schema, partitions=PARTITIONS, key="account", compression=CODEC)
    return store


def write(store: Store, frame: DataFrame) -> None:
    with store.producer("bench") as producer, producer.transaction() as transaction:
        transaction.write(TOPIC, frame)


def digest(frame: DataFrame) -> Digest:
    """Count rows, and sum a hash of all the fields of each."""
    return Digest(*frame.agg(F.count("*"), F.sum(F.hash(*COLUMNS))).collect()[0])


def totals(frame: DataFrame) -> tuple[int, ...]:
    """Decode every column, and do as little else as will give an answer that can be checked."""
    sums = [
        "count(*)",
        "sum(id)",
        "sum(octet_length(account))",
        "sum(cents)",
        "max(unix_micros(created))",
        "sum(octet_length(reference))",
    ]
    return tuple(frame.selectExpr(*sums).collect()[0])
