"""Comparing what Spark reads with what Arrow reads."""

import re

from tests.records.extremes import exactly


def rows_of(table):
    """Return a table's rows in a form that can be sorted, and in which NaN equals NaN."""
    return sorted(zip(*exactly(table).values(), strict=True))


def agreed(spark, reader, topic, **options):
    """Return Arrow's answer to a read, having checked that Spark gives the same."""
    expected = reader.read_arrow(topic, **options)
    found = reader.read(spark, topic, **options).toArrow()
    assert found.schema.names == expected.schema.names
    assert rows_of(found) == rows_of(expected), options
    return expected


def has_anti_join(frame):
    plan = frame._jdf.queryExecution().executedPlan().toString()
    return bool(re.search(r"BroadcastHashJoin.*LeftAnti", plan))


def commit(producer, topic, data, **options):
    with producer.transaction() as txn:
        txn.write(topic, data, **options)
    return txn.receipt


def flushed(producer, topic, data, **options):
    txn = producer.transaction()
    txn.write(topic, data, **options)
    txn.flush()
    return txn
