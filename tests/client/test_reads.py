"""Batch reads and snapshots."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import txstore
from tests.client.helpers import EVENTS, append, commit, flushed, ids, rows, watched

BALANCES = pa.schema([pa.field("account", pa.string()), pa.field("cents", pa.int64(), False)])


def test_open_transaction_holds_back_a_read_but_not_a_snapshot(store):
    slow = flushed(store.producer("slow"), 1)
    commit(store.producer("fast"), 2)
    snapshot = store.snapshot()

    assert ids(store.read_arrow("events")) == []
    slow.commit()
    assert ids(snapshot.read_arrow("events")) == [2]


def test_snapshot_is_repeatable_and_leaves_out_groups_that_it_did_not_see(store):
    append(store, 1)
    snapshot = store.snapshot()
    commit(store.producer("late", transaction_group="eu"), 2)
    assert ids(snapshot.read_arrow("events")) == [1]
    append(store, 3)
    assert ids(snapshot.scan("events").read_all()) == [1]


def test_token_and_time_give_the_same_transactions_later(store, tmp_path):
    producer = store.producer("job")
    first = commit(producer, 1)
    token = store.snapshot().token
    commit(producer, 2)
    commit(store.producer("other", transaction_group="eu"), 3)

    other = txstore.Store(store.url, read_only=True)
    assert ids(other.snapshot(token=token).read_arrow("events")) == [1]
    append(store, 4)
    assert ids(other.snapshot(as_of=first.committed_at).read_arrow("events")) == [1]
    assert ids(other.snapshot(as_of=datetime(2000, 1, 1, tzinfo=UTC)).read_arrow("events")) == []
    with pytest.raises(txstore.InvalidStateError, match="not a snapshot's token"):
        other.snapshot(token=token[:-8])
    with pytest.raises(txstore.InvalidStateError, match="another store"):
        txstore.Store(tmp_path / "elsewhere", create=True).snapshot(token=token)


def test_bounds_are_offsets_or_commit_times_and_the_end_is_left_out(store):
    producer = store.producer("job")
    times = [commit(producer, number, number + 1).committed_at for number in (0, 10, 20)]

    assert ids(store.read_arrow("events", start={0: 1}, end={0: 4})) == [1, 10]
    assert ids(store.read_arrow("events", start=times[1], end=times[2])) == [10, 11]
    assert ids(store.read_arrow("events", start={0: 99})) == []


def test_metadata_says_where_each_record_came_from(store):
    append(store, 1)
    receipt = commit(store.producer("job"), 2)
    flushed(store.producer("open"), 3)
    table = store.read_arrow("events", isolation="read_uncommitted", metadata=True)

    assert table.drop_columns("_committed_at").to_pydict() == {
        "id": [1, 2, 3],
        "_partition": [0, 0, 0],
        "_offset": [0, 1, 3],
        "_transactional_id": [None, "job", "open"],
        "_transaction_number": [None, 1, 1],
    }
    assert table["_committed_at"].to_pylist()[1:] == [receipt.committed_at, None]


@pytest.mark.parametrize(("prune", "files_read"), [(True, 1), (False, 3)])
def test_filter_gives_the_same_rows_and_pruning_spares_files(store, prune, files_read):
    producer = store.producer("job")
    commit(producer, 1, 2)
    flushed(producer, 5).abort()
    commit(producer, 4, 5)
    reader, folder = watched(store)

    assert ids(reader.read_arrow("events", filters=[("id", ">", 4)], prune=prune)) == [5]
    assert sum(key.startswith("topics/events/0/") for _, key in folder.requests) == files_read


def test_latest_is_each_keys_last_committed_record(store):
    store.create_topic("balances", BALANCES, partitions=2, key="account", cleanup="compact")
    producer = store.producer("job")
    with producer.transaction() as transaction:
        transaction.write("balances", [{"account": name, "cents": 1} for name in "abc"])
        transaction.delete("balances", ["a", "b"])
        transaction.send("balances", {"account": "b", "cents": 2})
    aborted = producer.transaction()
    aborted.delete("balances", ["c"])
    aborted.flush()
    aborted.abort()

    def latest(**options):
        return sorted(store.read_arrow("balances", latest=True, **options)["account"].to_pylist())

    assert latest() == latest(metadata=True) == ["b", "c"]
    assert latest(filters=[("cents", "=", 1)]) == ["c"]
    assert store.read_arrow("balances").schema == BALANCES
    assert sum(store.describe("balances")["records"].to_pylist()) == 4
    assert sum(store.consumer("balances", group="g").poll()["_tombstone"].to_pylist()) == 2


def test_latest_follows_a_key_that_changed_partition(store):
    store.create_topic("moving", BALANCES, partitions=2, key="account")
    for cents, partition in enumerate([0, 1, 0]):
        with store.producer() as plain:
            plain.send("moving", {"account": "a", "cents": cents}, partition=partition)
    assert store.read_arrow("moving", latest=True)["cents"].to_pylist() == [2]


def test_records_come_by_partition_and_then_by_offset(store):
    store.create_topic("wide", EVENTS, partitions=3)
    with store.producer("job").transaction() as transaction:
        for number in range(60):
            transaction.write("wide", rows(number), partition=2 - number % 3)
            if number % 2:
                transaction.flush()

    assert ids(store.read_arrow("wide")) == [*range(2, 60, 3), *range(1, 60, 3), *range(0, 60, 3)]
    assert ids(store.read_arrow("wide", partitions=[1])) == list(range(1, 60, 3))


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"isolation": "serializable"}, txstore.InvalidStateError, "serializable"),
        ({"columns": ["di"]}, txstore.SchemaError, "di"),
        ({"columns": "id"}, txstore.SchemaError, "list"),
        ({"partitions": [1]}, txstore.NotFoundError, "no partition 1"),
        ({"start": 5}, txstore.InvalidStateError, "datetime"),
        ({"end": {0: -1}}, txstore.InvalidStateError, "from 0 up"),
        ({"latest": True}, txstore.InvalidStateError, "no key"),
        ({"filter": []}, TypeError, "filter"),
    ],
)
def test_bad_options_are_refused_by_name(store, options, error, cause):
    with pytest.raises(error, match=cause):
        store.read_arrow("events", **options)
