"""A producer or consumer that is shared or copied never drops records in silence."""

import copy
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyspark import cloudpickle

import txstore
from tests.client.helpers import append, commit, flushed, ids, rows

THREADS, RECORDS = 4, 300


def in_fork(work):
    """Do work in a forked child, and return the name of its error or None."""
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def child():
        try:
            work()
        except Exception as error:
            answers.put(type(error).__name__)
        else:
            answers.put(None)

    process = context.Process(target=child)
    process.start()
    process.join()
    return answers.get()


def test_forked_child_may_use_the_store_but_not_its_parents_writers(store):
    append(store, 1)
    plain, producer, idle = store.producer(), store.producer("job"), store.producer("idle")
    transaction = flushed(producer, 2, topic="copies")
    plain.send("copies", {"id": 3})
    consumer = store.consumer("events", group="readers")
    consumer.poll()

    for use in (
        lambda: plain.send("copies", {"id": -1}),
        plain.flush,
        idle.transaction,
        lambda: transaction.write("copies", rows(-1)),
        transaction.commit,
        transaction.commit_async,
        transaction.abort,
        consumer.commit,
    ):
        assert in_fork(use) == "InvalidStateError"
    assert in_fork(lambda: commit(store.producer("child"), 4)) is None

    transaction.commit()
    plain.close()
    assert (ids(store.read_arrow("events")), ids(store.read_arrow("copies"))) == ([1, 4], [2, 3])


def test_forked_child_that_exits_through_with_blocks_leaves_them_to_its_parent(store):
    with store.producer() as plain, store.producer("job") as producer:
        transaction = flushed(producer, 1)
        plain.send("copies", {"id": 2})
        for block in (transaction, producer, plain):
            assert in_fork(lambda block=block: block.__exit__(SystemExit, None, None)) is None
        assert ids(store.read_arrow("copies")) == []
        transaction.commit()

    assert (ids(store.read_arrow("events")), ids(store.read_arrow("copies"))) == ([1], [2])


@pytest.mark.parametrize("duplicate", [cloudpickle.dumps, copy.copy, copy.deepcopy])
def test_writers_cannot_be_copied_or_sent_to_spark_tasks(store, duplicate):
    producer = store.producer("job")
    consumer = store.consumer("events", group="readers")
    for held in (store.producer(), producer, producer.transaction(), consumer):
        with pytest.raises(txstore.InvalidStateError, match="cannot be copied"):
            duplicate(held)


@pytest.fixture
def eager_threads():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("eager_threads")
@pytest.mark.parametrize("transactional", [False, True])
def test_threads_may_fill_one_transaction_or_plain_producer(store, transactional):
    def fill(thread):
        for number in range(thread * RECORDS, (thread + 1) * RECORDS):
            if number % 10:
                target.send("events", {"id": number})
            else:
                target.write("events", rows(number))
            if number % 100 == 50:
                target.flush()

    target = store.producer("job").transaction() if transactional else store.producer()
    with target, ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(fill, range(THREADS)))

    by_thread = sorted(ids(store.read_arrow("events")), key=lambda number: number // RECORDS)
    assert by_thread == list(range(THREADS * RECORDS))
