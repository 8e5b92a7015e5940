"""What a fenced short commit has appended, beside each feature that could meet it."""

from datetime import timedelta
from pathlib import Path

import pytest

import txstore
from tests.client.helpers import EVENTS, UNCOMMITTED, append, commit, failing, ids, rows, watched
from tests.sharing.engines import deltalake_arrow
from txstore import audit
from txstore.protocol.transactions import Lease
from txstore.storage.log import lists

pytestmark = pytest.mark.slow


def orphan(store, fill):
    """Leave a transaction of "job" that has appended, and then take the id from its producer."""
    dying, folder = watched(store)
    transaction = dying.producer("job").transaction()
    fill(transaction)
    folder.before = failing('"event":"commit"')
    with pytest.raises(txstore.CommitUnknownError):
        transaction.commit()
    store.producer("job").close()


def writing(transaction):
    transaction.write("events", rows(666))
    transaction.send_offsets("group", {"outside": (None, 666)})


def reopened(store, **options):
    return txstore.Store(store.url, **options)


def draft_of(store, *numbers):
    with store.draft() as draft:
        draft.replace("events", rows(*numbers))
    return draft.token


@pytest.mark.parametrize("read_only", [False, True])
def test_it_is_still_known_once_the_journal_has_been_merged_and_vacuumed(
    store, monkeypatch, read_only
):
    monkeypatch.setattr(lists, "INDEXED_ROWS", 1)
    orphan(store, writing)
    append(store, 1)
    # Neither of these is closed, so later numbers are skipped too.
    for number in range(2):
        commit(store.producer("job"), number, topic="copies", once=str(number))
        store.vacuum(timedelta(0), force=True)

    assert store.verify() == []
    reader = reopened(store, read_only=read_only)
    assert (ids(reader.read_arrow("events")), reader.offsets("group")) == ([1], {})
    store.compact()
    store.vacuum(timedelta(0), force=True)
    assert (ids(store.read_arrow("events", isolation=UNCOMMITTED)), store.verify()) == ([1], [])


@pytest.mark.parametrize("is_created_again", [False, True])
def test_its_topic_may_be_deleted(store, is_created_again):
    orphan(store, writing)
    store.delete_topic("events")
    if is_created_again:
        store.create_topic("events", EVENTS)
        with store.producer("job") as producer:
            assert commit(producer, 1).offsets == {"events": {0: (0, 1)}}
        assert ids(store.read_arrow("events", isolation=UNCOMMITTED)) == [1]

    assert store.recover()["transaction_number"].to_pylist() == [1]
    assert (audit.transactions(store).num_rows, store.verify()) == (0, [])


@pytest.mark.parametrize("rival", ["job", "other"])
@pytest.mark.parametrize("numbers", [(), (1,)])
def test_its_correction_refuses_no_other(store, rival, numbers):
    append(store, *numbers)
    orphan(store, lambda transaction: transaction.replace("events", rows(*numbers)))
    with store.producer(rival) as producer, producer.transaction() as transaction:
        transaction.replace("events", rows(2))

    assert (ids(store.read_arrow("events")), store.verify()) == ([2], [])


@pytest.mark.parametrize("read_only", [False, True])
def test_its_draft_is_reviewed_and_then_published_once(store, read_only):
    append(store, 1)
    token = draft_of(store, 2)
    orphan(store, lambda transaction: transaction.include(token))

    review = reopened(store, read_only=read_only).snapshot(drafts=[token])
    assert ids(review.read_arrow("events")) == [2]
    with store.producer("other") as producer:
        producer.transact(lambda transaction: transaction.include(token))
        with pytest.raises(txstore.InvalidStateError, match="published only once"):
            producer.transact(lambda transaction: transaction.include(token))
    store.compact()
    store.vacuum(timedelta(0), force=True)
    assert (ids(store.read_arrow("events")), store.verify()) == ([2], [])


def test_its_once_key_is_free(store):
    dying, folder = watched(store)
    producer = dying.producer("job")
    folder.before = failing('"event":"commit"')
    with pytest.raises(txstore.CommitUnknownError):
        commit(producer, 666, once="monday")
    with store.producer("job") as successor:
        repeats = [commit(successor, n, once="monday").already_committed for n in (1, 2)]

    assert (repeats, ids(store.read_arrow("events"))) == ([False, True], [1])


def test_a_leased_producer_aborts_it_and_numbers_on(store):
    orphan(store, writing)
    lease = Lease("f" * 32, 1)
    producers = (store._leased_producer("job", lease, timeout=60, group=None) for _ in range(2))
    assert [commit(producer, 1).number for producer in producers] == [2, 3]
    assert (ids(store.read_arrow("events")), store.verify()) == ([1, 1], [])


def test_a_shared_table_leaves_it_out(store):
    orphan(store, writing)
    append(store, 1)
    for _ in range(2):
        path = store.share(["events"])["events"]
        assert ids(deltalake_arrow(path)) == [1]
    assert store.verify() == []


@pytest.mark.parametrize("settle", [txstore.Store.recover, lambda store: store.fence("job")])
def test_a_damaged_topic_does_not_stop_the_search_of_the_others(store, caplog, settle):
    store.create_topic("broken", EVENTS)
    orphan(store, writing)
    next(Path(store.url, "topics/broken/_log").iterdir()).write_text("{}")

    settle(reopened(store))

    assert not reopened(store)._client.logs.topic("events").refresh().head.producers.unregistered()
    assert any("topics/broken/_log" in message for message in caplog.messages)
