"""Consumers deliver each committed record once, and two workers never both commit it."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

import txstore
from tests.client.helpers import (
    EVENTS,
    append,
    commit,
    failing,
    flushed,
    ids,
    never,
    rows,
    watched,
)


def drain(consumer, max_records=1000):
    found = []
    while len(records := consumer.poll(timeout=0, max_records=max_records)):
        assert len(records) <= max_records
        found += ids(records)
    return found


def copy(transaction, records):
    transaction.write("copies", records)


def test_transaction_may_hold_only_offsets(store):
    producer = store.producer("job")
    with producer.transaction() as first:
        first.send_offsets("mirror", {"orders/0": (None, 10), "cursor": (None, "a")})
    with producer.transaction() as second:
        second.send_offsets("mirror", {"orders/0": (10, 15)})
        second.flush()
        second.send_offsets("mirror", {"orders/0": (15, 20)})
    assert store.offsets("mirror") == {"orders/0": 20, "cursor": "a"}

    stale = producer.transaction()
    stale.send_offsets("mirror", {"orders/0": (10, 30)})
    with pytest.raises(txstore.TransactionAbortedError, match="it is at 20, not 10"):
        stale.commit()


@pytest.mark.parametrize("pair", [5, (None, None), (0, 1.5), (0, True), (0, 2**63), (1, 2, 3)])
def test_offsets_that_could_not_be_stored_exactly_are_refused(store, pair):
    with pytest.raises(txstore.InvalidStateError, match="orders"):
        store.producer("job").transaction().send_offsets("mirror", {"orders": pair})


@pytest.mark.parametrize("order", ["offset", "commit"])
def test_lag_counts_records_and_reaches_zero_past_markers_and_aborts(store, order):
    producer = store.producer("job")
    commit(producer, 1, 2)
    flushed(producer, 3).abort()
    consumer = store.consumer("events", group="readers", order=order)

    assert consumer.lag() == {0: 2}
    assert drain(consumer) == [1, 2]
    consumer.commit()
    assert store.consumer("events", group="readers", order=order).lag() == {0: 0}


def test_only_one_of_two_workers_commits_the_same_input(store):
    append(store, *range(10))
    workers = []
    for name in ("first", "second"):
        consumer = store.consumer("events", group="copiers")
        transaction = store.producer(name).transaction(consumer)
        transaction.write("copies", consumer.poll())
        workers.append((consumer, transaction))
    workers[0][1].commit()

    with pytest.raises(txstore.TransactionAbortedError, match="Another worker"):
        workers[1][1].commit()
    assert ids(store.read_arrow("copies")) == list(range(10))
    assert workers[1][0].position() == {0: 10}


def test_commit_outside_a_transaction_is_judged_the_same_way(store):
    append(store, 1, 2)
    first, second = (store.consumer("events", group="readers") for _ in range(2))
    first.poll(max_records=1)
    second.poll()
    first.commit()

    with pytest.raises(txstore.TransactionAbortedError):
        second.commit()
    assert drain(second) == [2]


def test_commit_whose_reply_was_lost_is_not_taken_for_a_rival(store):
    append(store, 1)
    shaky, folder = watched(store)
    consumer = shaky.consumer("events", group="readers")
    consumer.poll()
    folder.after = failing("offsets")
    with pytest.raises(txstore.CommitUnknownError):
        consumer.commit()

    folder.after = never
    assert consumer.committed() == {0: 1}
    consumer.commit()
    assert drain(consumer) == []


def test_abort_rewinds_every_consumer_and_commit_moves_them_all(store):
    store.create_topic("others", EVENTS)
    append(store, 1)
    append(store, 2, topic="others")
    consumers = [store.consumer(topic, group="joiner") for topic in ("events", "others")]
    producer = store.producer("job")
    for ending in ("abort", "commit"):
        transaction = producer.transaction(*consumers)
        assert [drain(consumer) for consumer in consumers] == [[1], [2]]
        getattr(transaction, ending)()

    assert store.offsets("joiner") == {("events", 0): 1, ("others", 0): 1}


def test_fetching_offsets_waits_for_a_pending_outcome(store):
    pending = store.producer("job").transaction()
    pending.send_offsets("mirror", {"orders": (None, 7)})
    pending.flush()
    later = threading.Timer(0.1, pending.commit)
    later.start()

    assert txstore.Store(store.url).offsets("mirror") == {"orders": 7}
    later.join()


def test_dead_workers_pending_offsets_are_aborted_at_their_deadline(store):
    dead = store.producer("dead", transaction_timeout=0.05).transaction()
    dead.send_offsets("mirror", {"orders": (None, 7)})
    dead.flush()

    assert txstore.Store(store.url, read_only=True).offsets("mirror") == {}
    assert store.offsets("mirror") == {}
    assert store.transactions()["state"].to_pylist() == ["CompleteAbort"]


def test_snapshot_after_offsets_has_the_state_that_goes_with_them(store):
    flushed(store.producer("slow"), 1)
    with store.producer("fast").transaction() as fast:
        fast.write("events", rows(2))
        fast.send_offsets("stateful", {"input": (None, 5)})

    assert store.offsets("stateful") == {"input": 5}
    assert ids(store.snapshot().read_arrow("events")) == [2]


@pytest.mark.parametrize("step", [1, 2, 3, 100])
def test_commit_order_survives_a_restart_at_any_record(store, step):
    slow = flushed(store.producer("slow"), 11, 12)
    append(store, 1)
    fast = flushed(store.producer("fast"), 21)
    append(store, 2, 3)
    for transaction, number in ((slow, 13), (fast, 22)):
        transaction.write("events", rows(number))
        transaction.flush()
    fast.commit()
    assert drain(store.consumer("events", group="early", order="commit")) == [1, 2, 3, 21, 22]
    slow.commit()

    found = []
    for _ in range(9):
        consumer = txstore.Store(store.url).consumer("events", group="restarted", order="commit")
        found += ids(consumer.poll(timeout=0, max_records=step))
        consumer.commit()
    assert found == [1, 2, 3, 21, 22, 11, 12, 13]


def test_commit_order_holds_across_partitions(store):
    store.create_topic("wide", EVENTS, partitions=3)
    producer = store.producer("job")
    for number, partition in enumerate([2, 0, 1, 1, 0, 2]):
        with producer.transaction() as transaction:
            transaction.send("wide", {"id": number}, partition=partition)

    assert drain(store.consumer("wide", group="readers", order="commit"), 4) == list(range(6))


def test_group_keeps_to_one_order_and_a_compacted_topic_to_offsets(store):
    append(store, 1)
    consumer = store.consumer("events", group="readers")
    consumer.poll()
    consumer.commit()
    store.create_topic("table", EVENTS, key="id", cleanup="compact")

    with pytest.raises(txstore.InvalidStateError, match="reads in offset order"):
        store.consumer("copies", group="readers", order="commit")
    with pytest.raises(txstore.InvalidStateError, match="compacted"):
        store.consumer("table", group="others", order="commit")


@pytest.mark.parametrize("order", ["offset", "commit"])
def test_seek_moves_the_position_but_not_where_it_is_committed_from(store, order):
    append(store, 0, 1, 2)
    between = datetime.now(UTC)
    commit(store.producer("job"), 3)
    consumer = store.consumer("events", group="readers", order=order)
    for where, expected in [
        (("latest",), []),
        (({0: 2},), [2, 3]),
        ((0, 1), [1, 2, 3]),
        ((between,), [3]),
        (("earliest",), [0, 1, 2, 3]),
    ]:
        consumer.seek(*where)
        consumer.commit()
        assert drain(store.consumer("events", group="readers", order=order)) == expected
    with pytest.raises(txstore.InvalidStateError, match="ends at 5"):
        consumer.seek({0: 6})


def test_workers_share_partitions_and_pick_up_new_ones(store):
    store.create_topic("wide", EVENTS, partitions=2)
    workers = [store.consumer("wide", group="readers", worker=(at, 2)) for at in range(2)]
    assert [worker.position() for worker in workers] == [{0: 0}, {1: 0}]
    store.alter_topic("wide", partitions=5)
    for partition in range(5):
        append(store, partition, topic="wide", partition=partition)

    assert [drain(worker) for worker in workers] == [[0, 2, 4], [1, 3]]
    assert drain(store.consumer("wide", group="one", partitions=[3])) == [3]


def test_positions_do_not_carry_over_to_a_new_topic_of_the_same_name(store):
    append(store, 1, 2)
    running = store.consumer("events", group="readers")
    running.poll()
    running.commit()
    store.delete_topic("events")
    store.create_topic("events", EVENTS)
    append(store, 3, 4, 5)

    with pytest.raises(txstore.DataLossError, match="created again"):
        running.poll()
    fresh = store.consumer("events", group="readers")
    assert drain(fresh) == [3, 4, 5]
    fresh.commit()
    assert fresh.committed() == {0: 3}


def test_process_reads_again_what_a_rival_did_not_take(store):
    append(store, *range(10))

    def interrupted(transaction, records):
        if ids(records)[0] == 0:
            rival = store.consumer("events", group="copiers")
            with store.producer("rival").transaction(rival) as stolen:
                copy(stolen, rival.poll(max_records=3))
        copy(transaction, records)

    consumer = store.consumer("events", group="copiers")
    assert store.producer("job").process(consumer, interrupted, until_idle=True, max_records=4) == 7
    assert ids(store.read_arrow("copies")) == list(range(10))


def test_process_lets_a_handlers_error_out_and_loses_nothing(store):
    append(store, 1)
    producer, consumer = store.producer("job"), store.consumer("events", group="copiers")
    with pytest.raises(ZeroDivisionError):
        producer.process(consumer, lambda transaction, records: 1 / 0)
    assert producer.process(consumer, copy, until_idle=True) == 1


def test_poll_waits_for_records(store):
    consumer = store.consumer("events", group="readers")
    assert consumer.poll(timeout=0).column_names == ["id", "_partition", "_offset"]
    later = threading.Timer(0.05, append, (store, 1))
    later.start()
    assert ids(consumer.poll(timeout=60)) == [1]
    later.join()


@pytest.mark.parametrize("between", ["committed", "position", "lag"])
def test_retry_with_the_records_of_an_aborted_poll_is_refused(store, between):
    append(store, 1, 2)
    producer, consumer = store.producer("job"), store.consumer("events", group="copiers")
    records = consumer.poll()
    rival = store.consumer("events", group="copiers")
    store.producer("rival").process(rival, copy, until_idle=True)

    for reason in ("Another worker", "Poll again", "Poll again"):
        transaction = producer.transaction(consumer)
        copy(transaction, records)
        with pytest.raises(txstore.TransactionAbortedError, match=reason):
            transaction.commit()
        getattr(consumer, between)()
    assert ids(store.read_arrow("copies")) == [1, 2]


def test_abort_asks_no_new_poll_of_a_consumer_that_gave_it_nothing(store):
    append(store, 1)
    busy, idle = (store.consumer(topic, group="joiner") for topic in ("events", "copies"))
    producer = store.producer("job")
    idle.poll(timeout=0)
    for ending in ("abort", "commit"):
        transaction = producer.transaction(busy, idle)
        busy.poll()
        getattr(transaction, ending)()

    assert store.offsets("joiner") == {("events", 0): 1}


def test_seek_past_a_record_that_aborted_its_transaction_can_be_committed(store):
    append(store, 1, 2)
    consumer = store.consumer("events", group="readers")
    transaction = store.producer("job").transaction(consumer)
    consumer.poll()
    transaction.abort()
    consumer.seek(0, 1)
    consumer.commit()

    assert consumer.committed() == {0: 1}


@pytest.mark.parametrize("order", ["offset", "commit"])
def test_group_is_told_of_a_loss_in_a_partition_that_it_had_not_reached(store, order):
    store.create_topic("wide", EVENTS, partitions=2, retention=timedelta(0))
    append(store, 1, topic="wide", partition=0)
    consumer = store.consumer("wide", group="readers", order=order)
    consumer.poll()
    consumer.commit()
    append(store, 2, topic="wide", partition=1)
    store.compact("wide")

    with pytest.raises(txstore.DataLossError, match='0 to 0 of topic "wide", partition 1'):
        store.consumer("wide", group="readers", order=order).poll(timeout=0)
