"""The next transaction fills while this one commits, and never commits on top of a hole."""

import subprocess
import sys

import pytest

import txstore
from tests.client.helpers import UNCOMMITTED, append, commit, failing, ids, never, rows, states


def commit_async(producer, *numbers):
    transaction = producer.transaction()
    transaction.write("events", rows(*numbers))
    return transaction.commit_async()


def test_pipelined_commits_keep_their_order(store):
    with store.producer("job") as producer:
        futures = [commit_async(producer, number) for number in range(20)]

    assert [future.result().number for future in futures] == list(range(1, 21))
    assert ids(store.read_arrow("events")) == list(range(20))


def test_transaction_filled_behind_a_failure_fails_too(store, gate):
    producer = gate.store.producer("job")
    gate.hold(then=failing('"append"'))
    future = commit_async(producer, 1)
    behind = producer.transaction()
    behind.write("copies", rows(2))
    gate.release()
    assert isinstance(future.exception(), txstore.StorageError)

    gate.folder.before = never
    with pytest.raises(txstore.TransactionAbortedError, match="the one before it"):
        behind.commit()
    assert ids(store.read_arrow("copies", isolation=UNCOMMITTED)) == []
    commit(producer, 3)
    assert ids(store.read_arrow("events")) == [3]


def test_failure_that_nobody_looked_at_fails_the_next_commit(store, gate):
    producer = gate.store.producer("job")
    gate.folder.before = failing('"append"')
    future = commit_async(producer, 1)
    future.add_done_callback(lambda done: done.exception())
    future.wait()

    gate.folder.before = never
    producer.transaction().abort()
    with pytest.raises(txstore.TransactionAbortedError, match="disk has gone"):
        commit(producer, 2)
    assert ids(store.read_arrow("events")) == []


def test_failure_that_was_seen_lets_the_work_be_run_again(store, gate):
    producer = gate.store.producer("job")
    gate.folder.before = failing('"append"')
    with pytest.raises(txstore.StorageError):
        commit_async(producer, 1).result()

    gate.folder.before = never
    commit(producer, 1)
    assert ids(store.read_arrow("events")) == [1]


def test_closing_raises_a_failure_that_nobody_looked_at(store):
    producer = store.producer("job")
    store.fence("job")
    commit_async(producer, 1)
    with pytest.raises(txstore.ProducerFencedError):
        producer.close()


def test_unknown_outcome_is_neither_aborted_nor_built_upon(store, gate):
    producer = gate.store.producer("job")
    gate.hold(then=failing('"PrepareCommit"', "_delta_log"))
    first = producer.transaction()
    first.write("events", rows(1))
    first.commit_async()
    behind = producer.transaction()
    behind.write("events", rows(2))
    gate.release()
    with pytest.raises(txstore.TransactionAbortedError):
        behind.commit()

    gate.folder.before = never
    first.commit()
    assert ids(store.read_arrow("events")) == [1]


def test_pipelined_consumer_commits_each_position_in_turn(store):
    append(store, *range(10))
    consumer = store.consumer("events", group="copier")
    with store.producer("job") as producer:
        for _ in range(5):
            transaction = producer.transaction(consumer)
            transaction.write("copies", consumer.poll(max_records=2))
            transaction.commit_async()

    assert ids(store.read_arrow("copies")) == list(range(10))
    assert consumer.committed() == {0: 10}


def test_program_that_just_exits_still_finishes_its_commits(store):
    program = """if True:
        import sys, txstore
        producer = txstore.Store(sys.argv[1]).producer("job")
        for number in range(3):
            transaction = producer.transaction()
            transaction.send("events", {"id": number})
            transaction.send("copies", {"id": number})
            transaction.commit_async()
    """
    subprocess.run([sys.executable, "-c", program, store.url], check=True)

    assert states(store, "job").count("CompleteCommit") == 3
    assert ids(store.read_arrow("copies")) == [0, 1, 2]


def test_program_that_just_exits_is_told_of_a_commit_that_failed(store):
    program = """if True:
        import sys, txstore
        store = txstore.Store(sys.argv[1])
        transaction = store.producer("job").transaction()
        transaction.send("events", {"id": 1})
        store.fence("job")
        transaction.commit_async()
    """
    command = [sys.executable, "-c", program, store.url]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr

    assert 'of producer "job" failed in the background: ' in said
    assert "Stop this instance" in said
