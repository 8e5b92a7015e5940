"""Mirroring a real broker."""

import random
import time
import uuid
from datetime import UTC, datetime

import confluent_kafka
import pytest
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic

from spark_jobs import from_kafka
from tests.jobs.killing import launcher

pytestmark = pytest.mark.jars


class Source:
    """A new Kafka topic of two partitions, and the committed records that it has been sent."""

    def __init__(self, address):
        self.name = f"orders-{uuid.uuid4().hex}"
        self.arguments = ["--brokers", address, "--kafka-topic", self.name, "--topic", "copy"]
        self.admin = AdminClient({"bootstrap.servers": address})
        self.sent = []
        self._address = address
        self.create()

    def create(self):
        # The records' timestamps are years old, which Kafka's default retention would not bear.
        topic = NewTopic(self.name, 2, config={"retention.ms": "-1"})
        self.admin.create_topics([topic])[self.name].result()
        self.wait_for_partitions(2)

    def wait_for_partitions(self, count):
        """The broker learns of a change to a topic only after it has been acknowledged."""
        while True:
            topic = self.admin.list_topics().topics.get(self.name)
            if (len(topic.partitions) if topic else 0) == count:
                return
            time.sleep(0.02)

    def send(self, count, partitions=(0, 1), outcome="commit"):
        producer = confluent_kafka.Producer(
            {
                "bootstrap.servers": self._address,
                "transactional.id": uuid.uuid4().hex,
                "transaction.timeout.ms": 600_000,
            }
        )
        producer.init_transactions()
        producer.begin_transaction()
        for number in range(len(self.sent), len(self.sent) + count):
            partition, seconds = partitions[number % len(partitions)], 1_700_000_000 + number
            key, value = b"\xff%d" % number if number % 3 else None, b"v" if number % 5 else None
            headers = [("h", b"%d" % number), ("h", None)] if number % 4 else None
            producer.produce(
                self.name,
                value,
                key,
                partition=partition,
                timestamp=1000 * seconds,
                headers=headers,
            )
            if outcome == "commit":
                pairs = headers and [{"key": name, "value": at} for name, at in headers]
                self.sent.append(
                    (partition, key, value, pairs, datetime.fromtimestamp(seconds, UTC))
                )
        producer.flush()
        if outcome != "open":
            getattr(producer, f"{outcome}_transaction")()
        return producer

    def wait_until_stable(self):
        """Kafka writes a transaction's markers after it has acknowledged the outcome."""
        partitions = self.admin.list_topics(self.name).topics[self.name].partitions
        latest = confluent_kafka.admin.OffsetSpec.latest()
        asked = {confluent_kafka.TopicPartition(self.name, index): latest for index in partitions}

        def ends(level):
            found = self.admin.list_offsets(asked, isolation_level=level)
            return {at.partition: future.result().offset for at, future in found.items()}

        while len({str(sorted(ends(at).items())) for at in confluent_kafka.IsolationLevel}) > 1:
            time.sleep(0.02)


def copied(store):
    columns = ["_partition", "key", "value", "headers", "timestamp"]
    return [tuple(row.values()) for row in store.read_arrow("copy", columns=columns).to_pylist()]


def by_partition(records):
    return sorted(records, key=lambda record: record[0])


def test_mirror_survives_kills_and_copies_only_what_is_committed(store, kafka, spark, tmp_path):
    chance, source = random.Random(7), Source(kafka)
    arguments = ["--store", store.url, *source.arguments, "--transaction-timeout", "5"]
    source.send(30)
    source.send(10, outcome="abort")
    source.send(400)
    source.wait_until_stable()
    undecided = source.send(10, outcome="open")

    def opened(name):
        rows = store.transactions().to_pylist()
        return sum(row["transaction_number"] for row in rows if row["transactional_id"] == name)

    with launcher(tmp_path) as start:
        each = [*arguments, "--follow", "--max-records", 20, "--id"]
        copies = {name: start("from_kafka", *each, name, submit=True) for name in ("one", "two")}
        for name, job in copies.items():
            target = opened(name) + 2
            job.until(lambda name=name, target=target: opened(name) >= target)
            time.sleep(chance.uniform(0, 0.02))
            job.kill()
    assert from_kafka.main([*arguments, "--id", "one"]) == 0
    store.fence("two")
    assert copied(store) == by_partition(source.sent)

    undecided.abort_transaction()
    source.admin.create_partitions([NewPartitions(source.name, 3)])[source.name].result()
    source.wait_for_partitions(3)
    source.send(3, partitions=[2])
    source.wait_until_stable()
    assert from_kafka.main(arguments) == 0
    assert copied(store) == by_partition(source.sent)


def test_records_that_kafka_has_lost_are_noticed(store, kafka, spark, capsys):
    source = Source(kafka)
    arguments = ["--store", store.url, *source.arguments]
    assert from_kafka.main(arguments) == 0
    source.send(5, partitions=[0])
    source.wait_until_stable()
    for future in source.admin.delete_records(
        [confluent_kafka.TopicPartition(source.name, 0, 3)]
    ).values():
        future.result()

    assert from_kafka.main(arguments) == 1
    assert "dropped offsets 0 to 2" in capsys.readouterr().err
    assert from_kafka.main([*arguments, "--skip-lost"]) == 0
    assert copied(store) == source.sent[3:]

    source.admin.delete_topics([source.name])[source.name].result()
    source.wait_for_partitions(0)
    assert from_kafka.main(arguments) == 1
    assert "Kafka has no topic" in capsys.readouterr().err
    source.create()
    source.send(20, partitions=[0])
    assert from_kafka.main(arguments) == 1
    assert "was created again" in capsys.readouterr().err
    assert copied(store) == source.sent[3:5]
