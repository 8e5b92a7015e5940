"""A two-topic transfer, and what must hold when storage fails in the middle of one."""

import pyarrow as pa

import txstore

TOPICS = ("debits", "credits")
FAILURES = (txstore.StorageError, txstore.CommitUnknownError)


def create_ledger(url, **options):
    store = txstore.Store(url, create=True, **options)
    for topic in TOPICS:
        store.create_topic(topic, [("number", pa.int64()), ("note", pa.binary())])
    return store


def begin_transfer(producer, number, note=b""):
    transaction = producer.transaction()
    for topic in TOPICS:
        transaction.send(topic, {"number": number, "note": note})
    transaction.send_offsets("workers", {f"transfer {number}": (None, number)})
    return transaction


def transfers_in(store):
    """Return the transfers that have committed, each of which must be whole."""
    snapshot = store.snapshot()
    debits, credits = (snapshot.read_arrow(topic)["number"].to_pylist() for topic in TOPICS)
    assert debits == credits
    return debits


def check_settled(store, expected):
    assert transfers_in(store) == expected
    assert [store.read_arrow(topic)["number"].to_pylist() for topic in TOPICS] == [expected] * 2
    assert sorted(store.offsets("workers").values()) == expected
