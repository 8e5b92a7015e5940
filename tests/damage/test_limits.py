"""Each limit is reached, and one step past it is refused before anything is written."""

from pathlib import Path

import pyarrow as pa
import pytest

from tests.damage.sample import SCHEMA, files_in
from txstore import InvalidStateError, NotFoundError, SchemaError


def commit(producer, **arguments):
    with producer.transaction(**arguments) as transaction:
        transaction.send("debits", {"cents": 1})


def send_offsets(producer, group="g", source="s", offset=1):
    with producer.transaction() as transaction:
        transaction.send_offsets(group, {source: (None, offset)})


def nested(depth):
    kind = pa.int64()
    for _ in range(depth - 1):
        kind = pa.list_(kind)
    return [("column", kind)]


def columns(count):
    return [(f"c{at}", pa.int64()) for at in range(count)]


LIMITS = {
    "topic name": (249, lambda store, _, n: store.create_topic("t" * n)),
    "partitions": (4096, lambda store, _, n: store.create_topic("t", partitions=n)),
    "added partitions": (4096, lambda store, _, n: store.alter_topic("debits", partitions=n)),
    "columns": (10_000, lambda store, _, n: store.create_topic("t", columns(n))),
    "added columns": (
        10_000,
        lambda store, _, n: store.alter_topic("debits", add_columns=columns(n - len(SCHEMA))),
    ),
    "column name": (1000, lambda store, _, n: store.create_topic("t", [("é" * n, pa.int64())])),
    "nesting": (24, lambda store, _, n: store.create_topic("t", nested(n))),
    "transactional id": (1024, lambda store, _, n: store.producer("é" * n)),
    "transaction group": (1024, lambda store, _, n: store.producer("p", transaction_group="é" * n)),
    "consumer group": (1024, lambda _, producer, n: send_offsets(producer, group="é" * n)),
    "source": (1024, lambda _, producer, n: send_offsets(producer, source="é" * n)),
    "source offset": (1024, lambda _, producer, n: send_offsets(producer, offset="é" * n)),
    "once key": (1024, lambda _, producer, n: commit(producer, once="é" * n)),
    "tags": (64, lambda _, producer, n: commit(producer, tags={f"t{at}": "" for at in range(n)})),
    "tag name": (1024, lambda _, producer, n: commit(producer, tags={"é" * n: ""})),
    "tag value": (1024, lambda _, producer, n: commit(producer, tags={"t": "é" * n})),
    "timeout": (31_536_000, lambda store, _, n: store.producer("p", transaction_timeout=n)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_can_be_reached_but_not_passed(store, name):
    limit, attempt = LIMITS[name]
    store.create_topic("debits", SCHEMA)
    producer, before = store.producer("settle"), files_in(Path(store.url))

    for size in (limit + 1, 3 * limit):
        with pytest.raises((InvalidStateError, SchemaError), match=str(limit)) as refusal:
            attempt(store, producer, size)
        assert len(str(refusal.value)) < 400
    assert files_in(Path(store.url)) == before

    attempt(store, producer, limit)
    producer.close()
    assert files_in(Path(store.url)) != before
    assert store.verify() == []


@pytest.mark.parametrize(
    "attempt",
    [
        lambda store: store.create_topic("t", partitions=10**18),
        lambda store: store.producer("p").transaction(outputs=[("debits", 10**18)]),
        lambda store: store.producer("p").transaction(tags=["a"]),
        lambda store: store.producer("p").transaction(tags={"a": 1}),
        lambda store: store.producer("p", transaction_timeout=float("nan")),
        lambda store: store.producer("p").transaction().send_offsets("g", {"s": (None, 2**63)}),
    ],
)
def test_an_absurd_argument_gets_an_error_of_txstores_own(store, attempt):
    store.create_topic("debits", SCHEMA)

    with pytest.raises((InvalidStateError, NotFoundError)):
        attempt(store)
    assert store.topics() == ["debits"]
