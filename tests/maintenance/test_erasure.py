import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import txstore
from tests.maintenance.rig import (
    DAY,
    SCHEMA,
    Killed,
    before,
    commit,
    die,
    drain,
    flushed,
    keys,
    placed,
    records,
    vacuum_now,
)
from tests.maintenance.test_merging import ranges
from txstore.maintenance import erasure

SECRET = "top-secret"
MATCH = [("value", "=", SECRET)]


@pytest.fixture
def events(world):
    world.store.create_topic("events", SCHEMA)
    return world.store


def holders(world):
    """Return the objects that have the secret: as they are, or once decompressed."""

    def text(key, data):
        is_parquet = key.endswith(".parquet")
        return repr(pq.read_table(pa.BufferReader(data)).to_pylist()) if is_parquet else ""

    held = world.objects.items()
    return [key for key, data in held if SECRET.encode() in data or SECRET in text(key, data)]


@pytest.mark.parametrize("is_merged", [False, True])
def test_matches_go_whatever_their_outcome_and_the_rest_keep_theirs(world, events, is_merged):
    def write(producer, key):
        txn = events.producer(producer).transaction()
        txn.write("events", [*records(0, value=SECRET), *records(key), *records(0, value=SECRET)])
        txn.flush()
        return txn

    write("a", 1).commit()
    undecided, doomed = write("b", 2), write("c", 3)
    write("d", 4).abort()
    if is_merged:
        events.compact("events")

    files = 1 if is_merged else 4
    assert events.erase("events", MATCH) == txstore.Erasure(
        "events", 8, files, files + 4 * is_merged
    )

    assert placed(events, isolation="read_uncommitted") == [(1, 1), (2, 5), (3, 8), (4, 11)]
    undecided.commit()
    doomed.abort()
    table = events.read_arrow("events", metadata=True)
    assert table["_transactional_id"].to_pylist() == ["a", "b"]
    assert drain(events.consumer("events", "g", order="commit"), size=1) == [(1, 1), (2, 5)]
    assert events.verify() == []


@pytest.mark.parametrize("later_commits", [0, 10, 40, 70])
def test_one_grace_period_later_the_bytes_are_in_no_file(world, events, later_commits):
    producer = events.producer("a")
    commit(producer, 0, value=SECRET)
    for key in range(1, 70):
        commit(producer, key)
    assert {key.split("/")[2] for key in holders(world)} == {"0", "_log", "_checkpoints"}

    world.open().erase("events", MATCH)
    world.wait(2 * DAY)
    for key in range(later_commits):
        commit(producer, key)
    world.wait(6 * DAY)
    events.vacuum(7 * DAY)

    assert holders(world) == []
    assert keys(world.open()) == [*range(1, 70), *range(later_commits)]


def never_published(world, store):
    txn = store.producer("a").transaction()
    txn.write("events", records(1, value=SECRET))
    with pytest.raises(Killed), before(store, die, "put_if_absent", "topics/"):
        txn.flush()


def in_a_deleted_topic(world, store):
    commit(store.producer("a"), 1, value=SECRET)
    store.delete_topic("events")
    store.create_topic("events", SCHEMA)


def left_by_a_killed_vacuum(world, store):
    commit(store.producer("a"), 1, value=SECRET)
    store.erase("events", MATCH)
    with pytest.raises(Killed), before(store, die, "delete"):
        vacuum_now(store)


@pytest.mark.parametrize("leave", [never_published, in_a_deleted_topic, left_by_a_killed_vacuum])
def test_a_copy_that_no_state_names_is_reported_until_vacuum_has_taken_it(world, events, leave):
    leave(world, world.open())
    assert events.erase("events", MATCH) == txstore.Erasure("events", 0, 0, 1)

    world.wait(8 * DAY)
    events.vacuum()

    assert events.erase("events", MATCH) == txstore.Erasure("events", 0, 0, 0)
    assert holders(world) == []


@pytest.mark.parametrize(("is_deleted", "days_after"), [(False, 3), (True, 6)])
@pytest.mark.parametrize("day", range(3, 7))
def test_daily_maintenance_does_not_keep_copies_alive(world, events, day, is_deleted, days_after):
    producer = events.producer("a")
    for today in range(day + days_after + 1):
        if today <= day or not is_deleted:
            commit(producer, today, value=SECRET if today == 1 else "v")
        if today == day:
            events.delete_topic("events") if is_deleted else events.erase("events", MATCH)
        events.compact()
        events.vacuum(3 * DAY)
        world.wait(DAY)

    assert holders(world) == []


@pytest.mark.parametrize("skip", range(5))
def test_no_match_escapes_into_a_merge_beside_the_erase(world, events, monkeypatch, skip):
    monkeypatch.setattr(erasure, "ENTRY_FILES", 1)
    producer = events.producer("a")
    for key in range(3):
        commit(producer, key, value=SECRET)
        commit(producer, key)
    job = world.open()

    def merge():
        events.compact("events")
        vacuum_now(events)

    with before(job, merge, path="topics/events/0/", skip=skip):
        assert job.erase("events", MATCH).records == 3

    assert placed(events) == [(0, 2), (1, 6), (2, 10)]


def test_a_merge_that_read_the_records_before_the_erase_cannot_bring_them_back(world, events):
    producer = events.producer("a")
    commit(producer, 1, value=SECRET)
    commit(producer, 2)
    job = world.open()

    with before(job, lambda: events.erase("events", MATCH), "put_if_absent"):
        job.compact("events")

    assert keys(events) == [2]


def test_a_key_never_falls_back_to_an_older_value(world, monkeypatch):
    monkeypatch.setattr(erasure, "ENTRY_FILES", 1)
    store, job = world.store, world.open()
    store.create_topic("events", SCHEMA, key="key", cleanup="compact")
    for value in ("old", "new"):
        commit(store.producer("a"), 1, value=value)

    with pytest.raises(txstore.SchemaError, match="Filter by its key"):
        job.erase("events", [("value", "=", "new")])
    with pytest.raises(Killed), before(job, die, "put_if_absent", skip=1):
        job.erase("events", [("key", "=", 1)])

    assert store.read_arrow("events", latest=True)["value"].to_pylist() == ["new"]


def test_the_ranges_of_erased_files_do_not_pile_up(events):
    commit(events.producer("a"), 1, value=SECRET)
    txn = flushed(events.producer("b"), 2, value=SECRET)

    events.erase("events", MATCH)
    txn.commit()
    assert ranges(events) == [(2, 3)]
    events.compact("events")

    assert ranges(events) == []
    assert events.verify() == []


@pytest.mark.parametrize("filters", [None, []])
def test_no_filter_is_refused(events, filters):
    commit(events.producer("a"), 1)
    with pytest.raises(txstore.InvalidStateError, match="needs a filter"):
        events.erase("events", filters)
    assert keys(events) == [1]


def test_a_filter_that_matches_nothing_writes_nothing(world, events):
    commit(events.producer("a"), 1, 3)
    held = dict(world.objects)
    assert events.erase("events", [("key", "=", 2)]) == txstore.Erasure("events", 0, 0, 0)
    assert world.objects == held
