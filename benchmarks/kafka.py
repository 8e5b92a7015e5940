"""The same stream into one Kafka broker on this machine."""

import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.harness import Measures, Run, WrongResultError, check
from benchmarks.records import CODEC, SCHEMA, Digest, batches, digest_all
from benchmarks.results import Findings, Row, at_least
from benchmarks.throughput import (
    PACING,
    RATE,
    TOPIC,
    in_transactions,
    intervals,
    rate_of,
    stream_locally,
)
from tests.support.kafka import kafka_broker

BATCHES, SENDS, KAFKA = "txstore, batches", "txstore, `send`", "Kafka transactions"
TIMEOUT_SECONDS = 120

_BROKER = {
    "log.segment.delete.delay.ms": 0,
    "socket.receive.buffer.bytes": 4 * 2**20,
    "socket.send.buffer.bytes": 4 * 2**20,
    # A transaction begun right behind another is told to come back, by default after 20 ms.
    "add.partitions.to.txn.retry.backoff.ms": 1,
}
_PRODUCER = {
    "compression.type": CODEC,
    "batch.size": 1_000_000,
    "linger.ms": 10,
    # As much as txstore holds. Without a bound, 100 ms of calls would queue a far longer commit.
    "queue.buffering.max.kbytes": 64 * 1024,
    "socket.nagle.disable": True,
    "retry.backoff.ms": 1,
    "log_level": 3,
}


def run_kafka(run: Run) -> Findings:
    data = list(batches(run.size(300_000, 10_000)))
    expected = digest_all(data)
    dicts = [batch.to_pylist() for batch in data]
    encoded = [[msgspec.msgpack.encode(record) for record in batch] for batch in dicts]
    sends = partial(in_transactions, items=dicts, put=_send_each)
    with kafka_broker(_BROKER) as address:
        samples = run.interleave(
            {
                BATCHES: partial(stream_locally, partial(in_transactions, items=data), expected),
                SENDS: partial(stream_locally, sends, expected),
                KAFKA: partial(_stream_to_kafka, address, encoded, expected),
            },
            rounds=6,
        )
    kafka = samples.series(KAFKA, RATE)
    return Findings(
        [
            Row(work, samples.series(name, RATE), kafka, "no", target)
            for work, name, target in [
                ("Arrow batches of 1 KB records", BATCHES, at_least(3, "≥ 3\u00d7")),
                ("`send`, one record at a time", SENDS, at_least(1, "≥ 1\u00d7")),
            ]
        ],
        [samples.figure(name, "time between commits", "ms") for name in samples.rounds],
        f"{expected.rows:,} records. {PACING} Kafka is one broker with one replica, on the same "
        "cores and disk. confluent-kafka sends Snappy batches of up to 1 MB, lingering 10 ms, and "
        "waits for each commit because it has no other way. Its records are serialised before "
        "the clock starts, while `send` is given dicts.",
    )


def _send_each(transaction: Any, records: Sequence[dict[str, Any]]) -> None:
    for record in records:
        transaction.send(TOPIC, record)


def _stream_to_kafka(address: str, data: Sequence[list[bytes]], expected: Digest) -> Measures:
    topic, connection = uuid.uuid4().hex, {"bootstrap.servers": address}
    admin = AdminClient(connection | {"log_level": 3})
    admin.create_topics([NewTopic(topic, 1, 1)])[topic].result()
    producer = Producer(connection | _PRODUCER | {"transactional.id": topic})
    producer.init_transactions(TIMEOUT_SECONDS)
    producer.list_topics(topic, TIMEOUT_SECONDS)
    # An aborted record has the client find the partition's leader before the clock starts.
    producer.begin_transaction()
    producer.produce(topic, data[0][0])
    producer.flush(TIMEOUT_SECONDS)
    producer.abort_transaction(TIMEOUT_SECONDS)

    start, commits = time.perf_counter(), 0
    for interval in intervals(data):
        producer.begin_transaction()
        for batch in interval:
            _produce_each(producer, topic, batch)
        producer.commit_transaction(TIMEOUT_SECONDS)
        commits += 1
    seconds = time.perf_counter() - start

    check("Kafka's topic", digest_all(_consume(address, topic, expected.rows)), expected)
    admin.delete_topics([topic])[topic].result()
    # The broker deletes in the background, which must not be charged to the next contender.
    time.sleep(0.5)
    return rate_of(expected, seconds, commits)


def _produce_each(producer: Producer, topic: str, values: list[bytes]) -> None:
    for value in values:
        while True:
            try:
                producer.produce(topic, value)
                break
            except BufferError:
                producer.poll(0.001)
    producer.poll(0)


def _consume(address: str, topic: str, rows: int) -> Iterator[pa.Table]:
    """Yield a topic's committed records, up to the first end at which there are enough."""
    settings = {
        "bootstrap.servers": address,
        "group.id": topic,
        "isolation.level": "read_committed",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "fetch.queue.backoff.ms": 10,
        "log_level": 3,
    }
    with closing(Consumer(settings)) as consumer:
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        deadline = time.monotonic() + TIMEOUT_SECONDS
        # The last marker is written after its commit returns, so an early end may not be the end.
        while time.monotonic() < deadline:
            messages = consumer.consume(10_000, 0.1)
            errors = [error for message in messages if (error := message.error())]
            if any(error.code() != KafkaError._PARTITION_EOF for error in errors):
                raise WrongResultError(f"Kafka's topic could not be read: {errors}")
            values = [message.value() for message in messages if not message.error()]
            yield pa.Table.from_pylist(list(map(msgspec.msgpack.decode, values)), SCHEMA)
            rows -= len(values)
            if errors and rows <= 0:
                return
