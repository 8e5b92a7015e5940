"""The same steps and the same questions, put to txstore and to Kafka."""

import time
import uuid
from contextlib import ExitStack, closing

import confluent_kafka as ck
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

import txstore
from tests.kafka.scripts import PARTITIONS, TOPICS

ISOLATIONS = ("read_committed", "read_uncommitted")
PATIENCE_SECONDS = 60
GROUP = "workers"


class StoreSide:
    def __init__(self, folder, timeout_seconds=600):
        self.store = txstore.Store(folder, create=True)
        self._timeout_seconds = timeout_seconds
        for topic in TOPICS:
            self.store.create_topic(topic, partitions=len(PARTITIONS) // len(TOPICS))
        self._plain = self.store.producer()
        self._producers, self._open, self._moved, self._committed = {}, {}, {}, {}

    def do(self, step):
        """Return "ok", "fenced" or "aborted"."""
        try:
            self._do(step)
        except txstore.ProducerFencedError:
            return "fenced"
        except txstore.TransactionAbortedError:
            return "aborted"
        return "ok"

    def transaction(self, producer):
        if producer not in self._open:
            self._open[producer] = self._producers[producer].transaction()
            self._moved[producer] = {}
        return self._open[producer]

    def _do(self, step):
        if step.action == "start":
            self._producers[step.producer] = self.store.producer(
                step.producer[0], transaction_timeout=self._timeout_seconds
            )
            return
        writer = self.transaction(step.producer) if step.producer else self._plain
        for topic, partition, value in step.records:
            writer.send(topic, {"value": b"%d" % value}, partition=partition)
        if step.action == "offsets":
            source, end = "{}/{}".format(*step.position[0]), step.position[1]
            start = (self._committed | self._moved[step.producer]).get(source)
            writer.send_offsets(GROUP, {source: (start, end)})
            self._moved[step.producer][source] = end
        if step.action == "commit":
            self._open.pop(step.producer).commit()
            self._committed |= self._moved[step.producer]
        elif step.action == "abort":
            self._open.pop(step.producer).abort()
        elif step.action != "send":
            writer.flush()

    def bounds(self):
        """Return each partition's last stable offset and end."""
        return {
            (topic, row["partition"]): (row["last_stable_offset"], row["end_offset"])
            for topic in TOPICS
            for row in self.store.describe(topic).to_pylist()
        }

    def records(self, isolation):
        """Return each partition's (offset, value) pairs."""
        found = {partition: [] for partition in PARTITIONS}
        for topic in TOPICS:
            for row in self.store.read_arrow(topic, isolation=isolation, metadata=True).to_pylist():
                found[topic, row["_partition"]].append((row["_offset"], int(row["value"])))
        return found

    def offsets(self):
        held = self.store.offsets(GROUP)
        return {partition: held.get("{}/{}".format(*partition)) for partition in PARTITIONS}


class KafkaSide(ExitStack):
    """Topics, ids and a group of its own on a broker that others share."""

    def __init__(self, address, timeout_seconds=600):
        super().__init__()
        self._prefix = uuid.uuid4().hex
        self._timeout_seconds = timeout_seconds
        self._settings = {
            "bootstrap.servers": address,
            "log_level": 0,
            "enable.metrics.push": False,
            "socket.nagle.disable": True,
            "retry.backoff.ms": 20,
        }
        self._admin = AdminClient(self._settings)
        size = len(PARTITIONS) // len(TOPICS)
        topics = [NewTopic(self._name(topic), size, 1) for topic in TOPICS]
        for creation in self._admin.create_topics(topics).values():
            creation.result(PATIENCE_SECONDS)
        self._await_leaders()
        self._consumers = {isolation: self._consumer(isolation) for isolation in ISOLATIONS}
        self._producers = {None: self._producer({"enable.idempotence": True})}
        self._open, self._fenced = set(), set()
        self.callback(self._producers.clear)

    def do(self, step):
        """Return "ok", "fenced" or "aborted"."""
        try:
            self._do(step)
        except ck.KafkaException as failure:
            error, producer = failure.args[0], self._producers[step.producer]
            if error.code() == ck.KafkaError._FATAL:
                error = _fatal_error(producer)
            if error.code() == ck.KafkaError._FENCED:
                self._fenced.add(step.producer)
                return "fenced"
            # After a commit that failed fatally, the client reports only that it never ended.
            if error.code() == ck.KafkaError._CONFLICT and step.producer in self._fenced:
                return "fenced"
            if error.txn_requires_abort():
                return "aborted"
            raise
        return "ok"

    def transaction(self, producer):
        if producer not in self._open:
            self._producers[producer].begin_transaction()
            self._open.add(producer)
        return self._producers[producer]

    def _do(self, step):
        if step.action == "start":
            settings = {
                "transactional.id": self._name(step.producer[0]),
                "transaction.timeout.ms": round(1000 * self._timeout_seconds),
            }
            self._producers[step.producer] = self._producer(settings)
            self._producers[step.producer].init_transactions(PATIENCE_SECONDS)
            return
        producer = self.transaction(step.producer) if step.producer else self._producers[None]
        for topic, partition, value in step.records:
            producer.produce(self._name(topic), b"%d" % value, partition=partition)
        if step.action == "offsets":
            group = self._consumers["read_committed"].consumer_group_metadata()
            positions = [self._at(*step.position)]
            producer.send_offsets_to_transaction(positions, group, PATIENCE_SECONDS)
        elif step.action in ("commit", "abort"):
            self._open.remove(step.producer)
            getattr(producer, f"{step.action}_transaction")(PATIENCE_SECONDS)
        elif step.action != "send":
            if producer.flush(PATIENCE_SECONDS):
                raise TimeoutError("Kafka did not take the records.")
            producer.poll(0)  # Raises a fatal error that came with the last reply.

    def bounds(self):
        """Return each partition's last stable offset and end."""
        wanted = {self._at(partition): OffsetSpec.latest() for partition in PARTITIONS}
        answers = [
            self._admin.list_offsets(wanted, isolation_level=level)
            for level in (ck.IsolationLevel.READ_COMMITTED, ck.IsolationLevel.READ_UNCOMMITTED)
        ]
        return {
            at: tuple(each[self._at(at)].result(PATIENCE_SECONDS).offset for each in answers)
            for at in PARTITIONS
        }

    def records(self, isolation):
        """Return each partition's (offset, value) pairs, as a consumer gets them."""
        consumer = self._consumers[isolation]
        consumer.assign([self._at(partition, 0) for partition in PARTITIONS])
        found, unfinished = {partition: [] for partition in PARTITIONS}, set(PARTITIONS)
        while unfinished:
            if (message := consumer.poll(PATIENCE_SECONDS)) is None:
                raise TimeoutError(f"Kafka's consumer never reached the end of {unfinished}.")
            at = (message.topic().removeprefix(self._name("")), message.partition())
            if message.error() is None:
                found[at].append((message.offset(), int(message.value())))
            elif message.error().code() == ck.KafkaError._PARTITION_EOF:
                unfinished.discard(at)
            else:
                raise ck.KafkaException(message.error())
        consumer.unassign()
        return found

    def offsets(self):
        wanted = [self._at(partition) for partition in PARTITIONS]
        held = self._consumers["read_committed"].committed(wanted, PATIENCE_SECONDS)
        return {
            at: None if each.offset == ck.OFFSET_INVALID else each.offset
            for at, each in zip(PARTITIONS, held, strict=True)
        }

    def _await_leaders(self):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                self.bounds()
            except ck.KafkaException:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
            else:
                return

    def _producer(self, settings):
        producer = ck.Producer(self._settings | {"linger.ms": 0} | settings)
        # Otherwise the first record for a topic may wait a second for its metadata.
        for topic in TOPICS:
            producer.list_topics(self._name(topic), PATIENCE_SECONDS)
        return producer

    def _consumer(self, isolation):
        settings = {
            "group.id": self._name(GROUP),
            "isolation.level": isolation,
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "fetch.wait.max.ms": 20,
        }
        return self.enter_context(closing(ck.Consumer(self._settings | settings)))

    def _at(self, partition, offset=ck.OFFSET_INVALID):
        return ck.TopicPartition(self._name(partition[0]), partition[1], offset)

    def _name(self, name):
        return f"{self._prefix}-{name}"


def _fatal_error(producer):
    """Some calls say only that an error was fatal. This one says which error it was."""
    try:
        producer.begin_transaction()
    except ck.KafkaException as failure:
        return failure.args[0]
    raise RuntimeError("A Kafka producer went on after a fatal error.")
