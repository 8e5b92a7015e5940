"""The public interface of a store, with every call and its answer written to a history.

Every record has an id that no other has. Every topic has a column named after its creation, so a
read tells which of several topics of one name it saw.
"""

from datetime import UTC, datetime, timedelta

import pyarrow as pa

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NOTE = pa.field("note", pa.string())
"""The column that a topic may gain. It repeats the id of each record whose id ends in "+"."""
LSN = pa.field("lsn", pa.int64())
"""The column that a topic with `sequence_by` has for it."""
SOURCE = "outside"


def micros(time):
    return None if time is None else (time - EPOCH) // timedelta(microseconds=1)


def rows_of(table):
    """Return a read's result: the topic's life, and [partition, offset, key, id, stamp] rows."""
    names, absent = table.schema.names, [None] * table.num_rows
    stamps = table["_committed_at"].cast("int64") if "_committed_at" in names else None
    notes = table["note"].to_pylist() if "note" in names else absent
    ids = [
        id_ if note == (id_ if id_ and id_.endswith("+") else None) else f"{id_} with note {note}"
        for id_, note in zip(table["id"].to_pylist(), notes, strict=True)
    ]
    columns = [table[name].to_pylist() for name in ("_partition", "_offset", "key")]
    columns += [ids, absent if stamps is None else stamps.to_pylist()]
    life = next(name for name in names if name.startswith("life "))
    result = {"life": life, "rows": [list(row) for row in zip(*columns, strict=True)]}
    return result | ({"values": table[LSN.name].to_pylist()} if LSN.name in names else {})


def _receipt(receipt):
    spans = [
        [topic, partition, *span]
        for topic, held in receipt.offsets.items()
        for partition, span in held.items()
    ]
    stamp = micros(receipt.committed_at)
    return {"repeat": receipt.already_committed, "stamp": stamp, "spans": spans}


def _window(starts):
    return sorted(map(list, (starts or {}).items()))


class RecordedStore:
    def __init__(self, store, recorder):
        self.store = store
        self.recorder = recorder
        self.call = recorder.call

    def create_topic(self, topic, **options):
        life = f"life {self.recorder.new_name()}"
        schema = pa.schema([("key", pa.string()), ("id", pa.string()), (life, pa.int8())])
        schema = schema.append(LSN) if "sequence_by" in options else schema
        self.call(
            "create_topic",
            lambda: self.store.create_topic(topic, schema, key="key", **options),
            topic=topic,
            compacted=options.get("cleanup") == "compact",
            sequenced="sequence_by" in options,
            retention=any(options.get(at) is not None for at in ("retention", "retention_bytes")),
            drops_pairs=options.get("correction_retention") is not None,
        )

    def alter_topic(self, topic, **options):
        self.call("alter_topic", lambda: self.store.alter_topic(topic, **options), topic=topic)

    def delete_topic(self, topic):
        self.call("delete_topic", lambda: self.store.delete_topic(topic), topic=topic)

    def has_note(self, topic):
        return "note" in self.call("schema", lambda: self.store.schema(topic), topic=topic).names

    def producer(self, id_, **options):
        name = self.recorder.new_name()
        producer = self.call(
            "start",
            lambda: self.store.producer(id_, **options),
            lambda started: {"epoch": started.epoch, "group": started.transaction_group},
            producer=name,
            id=id_,
            group=options.get("transaction_group"),
        )
        return RecordedProducer(self, name, producer)

    def plain_producer(self):
        return RecordedPlainProducer(self)

    def consumer(self, topic, group, order="offset", **options):
        consumer = self.call(
            "subscribe",
            lambda: self.store.consumer(topic, group, order=order, **options),
            topic=topic,
            order=order,
        )
        return RecordedConsumer(self, consumer, order)

    def read(self, topic, isolation="read_committed", starts=None, *, final=False, **options):
        """`starts` keeps a long run's reads short. `final` says that all else has stopped."""
        table = self.call(
            "read",
            lambda: self.store.read_arrow(
                topic, isolation=isolation, start=starts, metadata=True, **options
            ),
            rows_of,
            topic=topic,
            isolation=isolation,
            starts=_window(starts),
            final=final,
        )
        return table["id"].to_pylist(), table

    def snapshot(self, *, as_of=None, like=None):
        """`like` is another snapshot, whose token is used."""
        name, token = self.recorder.new_name(), like and like.snapshot.token
        snapshot = self.call(
            "snapshot",
            lambda: self.store.snapshot(as_of=as_of, token=token),
            snapshot=name,
            as_of=micros(as_of),
            like=like and like.name,
        )
        return RecordedSnapshot(self, name, snapshot)

    def offset(self, group):
        """Return the outside source's offset, which is the name of the transaction that set it."""
        return self.call(
            "offset", lambda: self.store.offsets(group).get(SOURCE), lambda at: at, group=group
        )

    def committed(self, id_, once):
        return self.call(
            "committed", lambda: self.store.committed(id_, once=once), bool, id=id_, once=once
        )

    def fence(self, id_):
        self.call("fence", lambda: self.store.fence(id_), id=id_)

    def upgrade(self):
        self.call("upgrade", self.store.upgrade)

    def recover(self):
        self.call("recover", self.store.recover)

    def compact(self, topic=None):
        return self.call("compact", lambda: self.store.compact(topic), topic=topic)

    def erase(self, topic, key):
        filters = [("key", "=", key)]
        self.call("erase", lambda: self.store.erase(topic, filters=filters), topic=topic, key=key)

    def vacuum(self, seconds=0, topic=None):
        options = {"older_than": timedelta(seconds=seconds), "topic": topic, "force": True}
        self.call("vacuum", lambda: self.store.vacuum(**options), seconds=seconds, topic=topic)

    def verify(self):
        self.call("verify", self.store.verify, lambda problems: list(map(str, problems)))

    def describe(self, topic, *, final=False):
        def shown(table):
            names = ("partition", "last_stable_offset", "end_offset")
            return [[row[name] for name in names] for row in table.to_pylist()]

        return self.call(
            "describe", lambda: self.store.describe(topic), shown, topic=topic, final=final
        )

    def journal(self, *, final=False):
        """Record [id, step, state, transaction, stamp] for each row of the journal."""

        def shown(table):
            columns = [table[name].to_pylist() for name in ("transactional_id", "step", "state")]
            columns.append([dict(tags).get("name") for tags in table["tags"].to_pylist()])
            columns.append(table["committed_at"].cast("int64").to_pylist())
            return [list(row) for row in zip(*columns, strict=True)]

        self.call("journal", self.store.history, shown, final=final)


class RecordedSnapshot:
    def __init__(self, client, name, snapshot):
        self.name = name
        self.snapshot = snapshot
        self._client = client

    def read(self, topic, starts=None, **options):
        """With `sequence_by`, this also records what `latest` makes of the same records."""
        latest = {}

        def read():
            table = self.snapshot.read_arrow(topic, start=starts, metadata=True, **options)
            if LSN.name in table.schema.names:
                winners = self.snapshot.read_arrow(topic, start=starts, latest=True, **options)
                latest["latest"] = sorted(winners["id"].to_pylist())
            return table

        table = self._client.call(
            "read",
            read,
            lambda table: rows_of(table) | latest,
            topic=topic,
            isolation="snapshot",
            starts=_window(starts),
            snapshot=self.name,
        )
        return table["id"].to_pylist(), table


class _Batch:
    """Records that are to take effect together, under one name."""

    def __init__(self, client, writer, **args):
        self.name = client.recorder.new_name()
        self._client = client
        self._writer = writer
        self._count = 0
        self._begun = client.recorder.invoke("begin", transaction=self.name, **args)

    def write(self, topic, keys, *, note=False, singly=False, values=None):
        """Stage a record for each key, and return their ids. `values` are for `sequence_by`."""
        ids = [f"{self.name}/{self._count + at}{'+' * note}" for at in range(len(keys))]
        self._count += len(keys)
        pairs = list(zip(keys, ids, strict=True))
        rows = [{"key": key, "id": id_} | ({"note": id_} if note else {}) for key, id_ in pairs]
        if values:
            rows = [row | {LSN.name: value} for row, value in zip(rows, values, strict=True)]

        def stage():
            if singly and len(rows) == 1:
                self._writer.send(topic, rows[0])
            else:
                self._writer.write(topic, rows)

        self._call("stage", stage, topic=topic, records=list(map(list, pairs)), values=values)
        return ids

    def delete(self, topic, key, value=None):
        keys, values = ([key], None) if value is None else ([(key, value)], [value])
        self._call(
            "stage",
            lambda: self._writer.delete(topic, keys),
            topic=topic,
            records=[[key, None]],
            values=values,
        )

    def _call(self, f, work, *shown, **args):
        return self._client.call(f, work, *shown, transaction=self.name, **args)


class RecordedProducer:
    def __init__(self, client, name, producer):
        self.name = name
        self.producer = producer
        self._client = client

    def begin(self, consumer=None, *, follows=None, **options):
        """`follows` is a transaction whose background commit has not been looked at."""
        return RecordedTransaction(self._client, self, consumer, follows, options)

    def close(self):
        self._client.call("close", self.producer.close)


class TransactionCalls:
    """How every kind of recorded transaction flushes and ends."""

    def flush(self):
        self._call("flush", self._writer.flush)

    def abort(self):
        self._call("abort", self._writer.abort)

    def commit(self):
        return self._call("commit", self._writer.commit, _receipt)

    def commit_async(self):
        """Commit in the background. `commit` records the outcome."""
        recorder = self._client.recorder
        op = recorder.invoke("commit", transaction=self.name)

        def record(future):
            if error := future.exception():
                recorder.fail(op, error)
            else:
                recorder.complete(op, _receipt(future.result()))

        try:
            future = self._writer.commit_async()
        except Exception as error:
            recorder.fail(op, error)
            raise
        future.add_done_callback(record)
        return future


class RecordedTransaction(_Batch, TransactionCalls):
    def __init__(self, client, producer, consumer, follows, options):
        once, after = options.get("once"), follows and follows.name
        super().__init__(client, None, producer=producer.name, once=once, follows=after)
        self._consumer = consumer
        consumers = [consumer.consumer] if consumer else []
        try:
            self._writer = producer.producer.transaction(
                *consumers, tags={"name": self.name}, **options
            )
        except Exception as error:
            client.recorder.fail(self._begun, error)
            raise
        client.recorder.complete(self._begun)

    def poll(self, **options):
        return self._consumer.poll(transaction=self.name, **options)

    def move(self, group, start):
        """Move the outside source on from `start` to this transaction's name."""
        moves = {SOURCE: (start, self.name)}
        self._call(
            "move", lambda: self._writer.send_offsets(group, moves), group=group, start=start
        )


class RecordedPlainProducer:
    def __init__(self, client):
        self.name = client.recorder.new_name()
        self.producer = client.store.producer()
        self._client = client

    def begin(self):
        """Begin the records of one flush. They go to one topic, which takes all or none."""
        return RecordedFlush(self._client, self.producer, self.name)


class RecordedFlush(_Batch):
    def __init__(self, client, writer, producer):
        super().__init__(client, writer, producer=producer, plain=True)
        client.recorder.complete(self._begun)

    def commit(self):
        self._call("commit", self._writer.flush)


class RecordedConsumer:
    def __init__(self, client, consumer, order):
        self.consumer = consumer
        self._client = client
        self._names = {"topic": consumer.topic, "group": consumer.group, "order": order}

    def begin(self):
        """Begin some polls whose position is committed outside any transaction."""
        return RecordedPolls(self._client, self)

    def poll(self, *, transaction=None, timeout=0, max_records=None):
        """Return the next records' ids."""
        table = self._client.call(
            "poll",
            lambda: self.consumer.poll(timeout, max_records),
            rows_of,
            transaction=transaction,
            **self._names,
        )
        return table["id"].to_pylist()

    def skip_lost(self):
        """Go on from the earliest record after being told of a loss, perhaps repeating some."""
        self._client.call("seek", lambda: self.consumer.seek("earliest"), **self._names)

    def drain(self):
        """Take all that is left once everything else has stopped."""
        self._client.call("position", self.consumer.position, **self._names)
        polls = self.begin()
        while polls.poll(max_records=10_000):
            pass
        polls.commit()
        self._client.call(
            "drained", self.consumer.lag, lambda lag: sum(lag.values()), **self._names
        )


class RecordedPolls(_Batch):
    def __init__(self, client, consumer):
        super().__init__(client, consumer, producer=None, plain=True)
        client.recorder.complete(self._begun)

    def poll(self, **options):
        return self._writer.poll(transaction=self.name, **options)

    def commit(self):
        self._call("commit", self._writer.consumer.commit)
