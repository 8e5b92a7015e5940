"""Mirror a Kafka topic's committed records into txstore, exactly once.

Each record keeps its partition, its order, and its key, value, headers and timestamp.

    spark-submit spark_jobs/from_kafka.py --store ./lake --brokers kafka:9092 --kafka-topic orders
"""

import argparse
import sys
import time
from contextlib import closing

from txstore import Store
from txstore.client.arguments import check_count, check_seconds
from txstore.spark import jobs
from txstore.spark.kafka import KafkaTopic
from txstore.spark.kafka_mirror import Mirror


def make_room(store: Store, topic: str, partitions: int) -> None:
    """Give the copy at least as many partitions as the original."""
    if topic not in store.topics():
        store.create_topic(topic, partitions=partitions, exist_ok=True)
    elif store.describe(topic).num_rows < partitions:
        store.alter_topic(topic, partitions=partitions)


def mirror(arguments: argparse.Namespace) -> None:
    """Copy what Kafka holds now, or go on for ever."""
    pause_seconds = check_seconds(arguments.interval, "--interval")
    most = check_count(arguments.max_records, "--max-records", least=1)
    options = jobs.storage_options(arguments)
    store = Store(arguments.store, create=arguments.create, storage_options=options)
    topic = arguments.topic or arguments.kafka_topic
    client = {**dict(arguments.kafka_option), "bootstrap.servers": arguments.brokers}
    with closing(KafkaTopic(jobs.session("from_kafka"), arguments.kafka_topic, client)) as source:
        # Asked first, so that a mistyped command fences nobody.
        extent = source.extent()
        make_room(store, topic, len(extent.spans))
        name, timeout = arguments.id or f"from-kafka.{topic}", arguments.transaction_timeout
        with store.producer(name, transaction_timeout=timeout) as producer:
            copier = Mirror(producer, source, topic, most=most, skip_lost=arguments.skip_lost)
            total = copier.copy(extent)
            while arguments.follow:
                time.sleep(pause_seconds)
                partitions, extent = len(extent.spans), source.extent()
                if len(extent.spans) > partitions:
                    make_room(store, topic, len(extent.spans))
                copier.copy(extent)
    print(f'Copied {total:,} records to "{topic}".')


def main(argv: list[str] | None = None) -> int:
    """Run the job, and return its exit code."""
    parser = jobs.parser(__doc__)
    add = parser.add_argument
    add("--brokers", required=True, metavar="HOST:PORT,…", help="Kafka's bootstrap servers")
    add("--kafka-topic", required=True, metavar="TOPIC")
    add(
        "--kafka-option",
        action="append",
        default=[],
        type=jobs.pair,
        metavar="NAME=VALUE",
        help="an option of Kafka's client, such as security.protocol=SSL; repeatable",
    )
    add("--topic", help="the copy, made if it is missing (default: the same name)")
    add("--create", action="store_true", help="create the store if it is missing")
    add("--id", help="the transactional id (default: from-kafka.TOPIC)")
    add("--max-records", type=int, default=1_000_000, metavar="N", help="in one transaction")
    add("--transaction-timeout", type=float, default=60, metavar="SECONDS")
    add("--follow", action="store_true", help="wait for more records instead of ending")
    add("--interval", type=float, default=1, metavar="SECONDS", help="between looks at Kafka")
    add("--skip-lost", action="store_true", help="go on past records that Kafka has dropped")
    return jobs.run(parser, mirror, argv)


if __name__ == "__main__":
    sys.exit(main())
