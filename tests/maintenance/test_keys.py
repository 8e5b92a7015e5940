import math
from datetime import timedelta

import pyarrow as pa
import pytest

import txstore
from tests.maintenance.rig import (
    DAY,
    HOUR,
    SCHEMA,
    Killed,
    before,
    commit,
    delete,
    die,
    drain,
    flushed,
    keys,
    placed,
    records,
    vacuum_now,
)


@pytest.fixture
def events(world):
    world.store.create_topic("events", SCHEMA, key="key", cleanup="compact")
    return world.store


def test_each_key_keeps_its_last_committed_record(events):
    a, b = events.producer("a"), events.producer("b")
    first, second = flushed(a, 1, 2), flushed(b, 2, 3)
    first.write("events", records(3, 4))
    first.flush()
    first.abort()
    second.commit()
    commit(a, 2)
    assert placed(events, latest=True) == [(3, 3), (2, 8)]

    assert events.compact("events", dry_run=True)["records_superseded"].to_pylist() == [5]
    assert events.compact("events")["records_superseded"].to_pylist() == [5]

    assert placed(events, isolation="read_uncommitted") == [(3, 3), (2, 8)]
    assert placed(events, latest=True) == [(3, 3), (2, 8)]


def test_an_append_is_still_a_repeat_after_compaction_removed_its_records(world, events):
    process = world.open()
    plain = process.producer()
    plain.write("events", records(1, 2, value="old"))

    def overtake():
        commit(events.producer("a"), 1, 2, value="new")
        events.compact("events")
        raise txstore.StorageError("The reply was lost.")

    # The look at the floors comes after the entry has been written.
    lost_reply = before(process, overtake, "get", "_floors")
    with pytest.raises(txstore.TxStoreError, match="reply was lost"), lost_reply:
        plain.flush()
    assert placed(events) == [(1, 2), (2, 3)]
    plain.flush()

    assert placed(events, isolation="read_uncommitted") == [(1, 2), (2, 3)]


@pytest.mark.parametrize(("ending", "expected"), [("abort", "second"), ("commit", "open")])
def test_compaction_stops_at_an_open_transaction(events, ending, expected):
    producer = events.producer("a")
    commit(producer, 1, value="first")
    commit(producer, 1, value="second")
    txn = flushed(events.producer("b"), 1, value="open")

    events.compact("events")
    assert events.read_arrow("events")["value"].to_pylist() == ["second"]
    getattr(txn, ending)()

    assert events.read_arrow("events", latest=True)["value"].to_pylist() == [expected]


def test_a_tombstone_behind_an_open_transaction_stays(world, events):
    txn = flushed(events.producer("slow", transaction_timeout=10 * 86_400), 1)
    delete(events.producer("a"), 1)
    world.wait(2 * DAY)

    events.compact("events")
    txn.commit()

    assert keys(events, latest=True) == []


def test_a_tombstone_stays_for_its_time_and_then_goes(world, events):
    producer = events.producer("a")
    commit(producer, 1, 2)
    delete(producer, 1)
    events.compact("events")
    world.wait(23 * HOUR)

    events.compact("events")
    assert placed(events) == [(2, 1), (1, 3)]
    assert keys(events) == keys(events, latest=True) == [2]
    world.wait(2 * HOUR)
    events.compact("events")

    assert placed(events) == [(2, 1)]


@pytest.mark.parametrize("lag", [0 * DAY, 7 * DAY])
def test_a_consumer_that_has_read_a_value_still_gets_its_old_tombstone(world, events, lag):
    events.alter_topic("events", compaction_lag=lag)
    producer = events.producer("a")
    commit(producer, 1, 2)
    delete(producer, 1)
    events.compact("events", dry_run=not lag)
    world.wait(8 * DAY)
    consumer = events.consumer("events", "g")
    assert consumer.poll(timeout=0, max_records=1)["key"].to_pylist() == [1]

    for _ in range(3):
        events.compact("events")
        world.wait(7 * HOUR)

    assert drain(consumer) == [(2, 1), (1, 3)]


def test_steady_deletes_do_not_put_off_the_end_of_older_tombstones(world, events):
    producer, ages = events.producer("a"), set()
    for turn in range(20):
        delete(producer, turn)
        world.open().compact("events")
        vacuum_now(events)
        left = [key for key, _ in placed(events)]
        assert left == list(range(left[0], turn + 1))
        ages.add(6 * HOUR * (turn - left[0]))
        world.wait(6 * HOUR)

    assert max(ages) == 36 * HOUR


def test_a_tombstone_does_not_age_until_the_records_that_it_hides_are_gone(
    world, events, small_files
):
    producer, job = events.producer("a"), world.open()
    commit(producer, 1, 2, 3)
    delete(producer, 1)
    with before(job, lambda: events.erase("events", [("key", "=", 2)]), "put_if_absent"):
        job.compact("events")
    world.wait(2 * DAY)

    job.compact("events")

    assert placed(events) == [(3, 2), (1, 4)]


@pytest.fixture
def deleted_long_ago(world, events, small_files):
    """Key 1 is in one step's file, and its spent tombstone in the next one's."""
    events.alter_topic("events", tombstone_retention=0 * DAY)
    producer = events.producer("a")
    commit(producer, 1, 2, 3)
    delete(producer, 1)
    world.wait(2 * DAY)


def test_a_deleted_key_does_not_come_back_when_compaction_dies(world, events, deleted_long_ago):
    job = world.open()

    with pytest.raises(Killed), before(job, die, "put_if_absent", skip=1):
        job.compact("events")

    assert keys(events, latest=True) == [2, 3]


def test_a_deleted_key_does_not_come_back_when_a_step_is_refused(world, events, deleted_long_ago):
    job = world.open()

    with before(job, lambda: events.erase("events", [("key", "=", 2)]), "put_if_absent"):
        assert job.compact("events")["steps_skipped"].to_pylist() == [2]

    assert keys(events, latest=True) == [3]
    job.compact("events")
    assert placed(events) == [(3, 2)]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"compaction_lag": 7 * DAY}, [1, 2, 3, 1]),
        ({"tombstone_retention": DAY}, [1, 2, 3, 1]),
        ({"compression": "zstd"}, [2, 3]),
    ],
)
def test_a_run_under_way_stops_only_for_a_new_policy(
    world, events, deleted_long_ago, change, expected
):
    job = world.open()

    with before(job, lambda: events.alter_topic("events", **change), "put_if_absent"):
        job.compact("events")

    assert [key for key, _ in placed(events)] == expected


def test_a_snapshot_from_before_a_displacing_record_expires(world, events):
    commit(events.producer("a"), 1, value="old")
    token, time = events.snapshot().token, world.now()
    commit(events.producer("b", transaction_group="other"), 1, value="new")

    events.compact("events")

    for snapshot in (events.snapshot(token=token), events.snapshot(as_of=time)):
        with pytest.raises(txstore.SnapshotExpiredError, match="compaction_lag"):
            snapshot.read_arrow("events")
    assert events.snapshot().read_arrow("events")["value"].to_pylist() == ["new"]


@pytest.mark.parametrize("is_merged", [False, True])
def test_the_lag_keeps_recent_snapshots_readable(world, events, is_merged):
    events.alter_topic("events", compaction_lag=DAY)
    producer, times = events.producer("a"), []
    for value in "abcd":
        commit(producer, 1, value=value)
        times.append(world.now())
        world.wait(HOUR)
    if is_merged:
        events.compact("events")
    world.wait(DAY - timedelta(hours=2.5))

    events.compact("events")

    assert events.read_arrow("events")["value"].to_pylist() == ["b", "c", "d"]
    assert events.snapshot(as_of=times[2]).read_arrow("events")["value"].to_pylist() == ["b", "c"]


def test_a_consumer_resumes_silently_across_aborted_and_compacted_holes(events):
    producer = events.producer("a")
    commit(producer, 1, 2)
    consumer = events.consumer("events", "g")
    consumer.poll(timeout=0, max_records=1)
    consumer.commit()
    flushed(producer, 9).abort()
    commit(producer, 2, 3)

    events.compact("events")

    resumed = events.consumer("events", "g")
    assert resumed.lag() == {0: 2}
    assert drain(resumed) == [(2, 5), (3, 6)]


def test_composite_keys_and_equal_floats(world):
    schema = pa.schema([("name", pa.string()), ("level", pa.float64()), ("n", pa.int64())])
    store = world.store
    store.create_topic("t", schema, key=["name", "level"], cleanup="compact", partitions=3)
    pairs = [("a", 0.0), ("b", 0.0), ("a", -0.0), ("a", math.nan), ("a", -math.nan), ("b", 1.0)]
    producer = store.producer("a")
    for n, (name, level) in enumerate(pairs):
        with producer.transaction() as txn:
            txn.write("t", [{"name": name, "level": level, "n": n}])
    delete(producer, ("b", 1.0), topic="t")
    assert sorted(store.read_arrow("t", latest=True)["n"].to_pylist()) == [1, 2, 4]

    store.compact("t")

    assert sorted(store.read_arrow("t")["n"].to_pylist()) == [1, 2, 4]
