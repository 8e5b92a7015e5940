"""A Spark Connect program. It has a process of its own, where no classic session can stand in."""

import sys
from pathlib import Path

from pyspark.sql import SparkSession

import txstore
import txstore.spark
from tests.streaming.rig import commit, forget, run, stream_of

if __name__ == "__main__":
    remote, url, folder = sys.argv[1:]
    spark, store = SparkSession.builder.remote(remote).getOrCreate(), txstore.Store(url)
    txstore.spark.register(spark)

    def copy(txn, batch):
        txn.write("left", batch)

    def through_function():
        writer = stream_of(spark, url).writeStream.queryName("function")
        function = txstore.spark.exactly_once(store, "function", copy)
        run(writer.foreachBatch(function), Path(folder, "function"))

    commit(store, "in", 1, 2)
    through_function()
    forget(Path(folder, "function"), "commits/0")
    commit(store, "in", 3)
    sink = stream_of(spark, url).writeStream.format("txstore")
    sink = sink.options(topic="right", transactionalId="sink").trigger(processingTime="1 second")
    running = sink.option("checkpointLocation", f"{folder}/sink").start(url)
    through_function()
    running.processAllAvailable()
    running.stop()
    print(spark.read.format("txstore").option("topic", "right").load(url).count())
    spark.stop()
