"""Each anomaly is named in a history written by hand, and not in its lawful twin."""

import itertools
import json
import os
import random

import pytest

import txstore
from tests.checker import actors
from tests.checker.check import check
from tests.checker.history import Recorder, load
from tests.checker.recorded import RecordedStore


class History:
    """Operations one after another, on one-partition topics."""

    def __init__(self, **options):
        self.events = []
        self.recorder = Recorder("p", self.events.append, itertools.count().__next__)
        self._stamps = itertools.count(1)
        for topic in "tu":
            policy = {"compacted": False, "retention": False} | options
            self.ok("create_topic", topic=topic, **policy)
        self.start("a")

    def ok(self, f, result=None, **args):
        self.recorder.complete(self.recorder.invoke(f, **args), result)

    def fails(self, f, error, **args):
        self.recorder.fail(self.recorder.invoke(f, **args), error("for the test"))

    def start(self, producer, id_=None, epoch=0):
        self.ok("start", {"epoch": epoch, "group": "g"}, producer=producer, id=id_ or producer)

    def write(self, name, *, producer="a", once=None, follows=None, **ids):
        """Stage records, each with a letter for its id, and "k" for its key."""
        self.ok("begin", transaction=name, producer=producer, once=once, follows=follows)
        for topic, held in ids.items():
            self.ok("stage", transaction=name, topic=topic, records=[["k", id_] for id_ in held])

    def commit(self, name, *, stamp=None, spans=(), repeat=False, **writes):
        if writes:
            self.write(name, **writes)
        receipt = {"repeat": repeat, "stamp": stamp or next(self._stamps), "spans": spans}
        self.ok("commit", receipt, transaction=name)

    def read(self, topic, ids, *, isolation="read_committed", final=False, starts=(), **args):
        args |= {"isolation": isolation, "starts": starts, "final": final}
        self.ok("read", rows(topic, ids), topic=topic, **args)

    def snapshot(self, name, as_of=None):
        self.ok("snapshot", snapshot=name, as_of=as_of, like=None)
        return lambda topic, ids: self.read(topic, ids, isolation="snapshot", snapshot=name)

    def poll(self, ids, transaction=None, order="offset"):
        names = {"topic": "t", "group": "g", "order": order}
        self.ok("poll", rows("t", ids), transaction=transaction, **names)

    def names(self):
        return {anomaly.name for anomaly in check(json.loads(json.dumps(self.events)))}


def rows(topic, ids):
    """`ids` has a letter at each offset and "." for a hole, or is a list of offsets and ids."""
    pairs = enumerate(ids) if isinstance(ids, str) else ids
    return {"life": topic, "rows": [[0, at, "k", id_, None] for at, id_ in pairs if id_ != "."]}


@pytest.fixture
def history():
    return History()


@pytest.mark.parametrize(
    ("error", "isolation", "expected"),
    [
        (txstore.TransactionAbortedError, "read_committed", {"aborted read"}),
        (txstore.ProducerFencedError, "read_committed", {"aborted read"}),
        (txstore.CommitUnknownError, "read_committed", set()),
        (txstore.TransactionAbortedError, "read_uncommitted", set()),
    ],
)
def test_aborted_read(history, error, isolation, expected):
    history.write("1", t="x")
    history.fails("commit", error, transaction="1")
    history.read("t", "x", isolation=isolation)
    assert history.names() == expected


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize("shown", ["", "x"])
def test_only_the_release_may_lack_a_feature_and_its_commit_is_then_unknown(
    history, is_released, is_upgraded, shown
):
    history.ok("open", released=is_released)
    history.write("1", t="x")
    if is_upgraded:
        history.ok("upgrade")
    history.fails("commit", txstore.UnsupportedFormatError, transaction="1")
    history.read("t", shown, final=True)
    assert history.names() == (set() if is_released and is_upgraded else {"unexpected error"})


def test_dirty_read(history):
    history.write("1", t="x")
    history.read("t", "x")
    history.commit("1")
    assert history.names() == {"dirty read"}


def test_garbage_read(history):
    history.read("t", "x")
    assert history.names() == {"garbage read"}


@pytest.mark.parametrize(("final", "expected"), [(True, {"lost write"}), (False, set())])
def test_lost_write(history, final, expected):
    history.commit("1", t="x")
    history.read("t", "", final=final)
    assert history.names() == expected


@pytest.mark.parametrize(("starts", "expected"), [([], {"lost write"}), ([[0, 1]], set())])
def test_hole_is_a_lost_write_only_within_the_window(history, starts, expected):
    history.commit("1", t="xy")
    history.read("t", ".y", starts=starts)
    history.read("t", "xy")
    assert history.names() == expected


def test_commit_of_a_killed_process_is_all_or_nothing(history):
    history.write("1", t="x", u="y")
    history.recorder.invoke("commit", transaction="1")
    history.recorder.killed("p")
    history.read("u", "", final=True)
    assert history.names() == set()
    history.read("t", "x", final=True)
    assert history.names() == {"lost write"}


@pytest.mark.parametrize(("seen", "expected"), [("", {"torn transaction"}), ("y", set())])
def test_torn_transaction(history, seen, expected):
    history.commit("1", t="x", u="y")
    read = history.snapshot("s")
    read("t", "x")
    read("u", seen)
    history.read("u", "y")
    assert history.names() == expected


@pytest.mark.parametrize(
    ("as_of", "expected"), [(None, {"stale read"}), (5, {"stale read"}), (4, set())]
)
def test_stale_snapshot(history, as_of, expected):
    history.commit("1", stamp=5, t="x")
    history.snapshot("s", as_of)("t", "")
    history.read("t", "x")
    assert history.names() == expected


def test_stable_offset_that_goes_back_is_a_stale_read(history):
    history.commit("1", t="x")
    history.read("t", "")
    history.read("t", "x")
    assert history.names() == set()
    history.read("t", "")
    assert history.names() == {"stale read"}


def test_future_and_unrepeatable_read(history):
    read = history.snapshot("s")
    history.commit("1", t="x")
    read("t", "x")
    assert history.names() == {"future read"}
    read("t", "")
    assert "unrepeatable read" in history.names()


def test_duplicate_record(history):
    history.commit("1", t="x")
    history.read("t", "xx")
    assert history.names() == {"duplicate"}


def test_duplicate_key(history):
    history.commit("1", once="day", t="x")
    history.commit("2", once="day", t="y", repeat=True)
    assert history.names() == set()
    history.commit("3", once="day", t="z")
    assert history.names() == {"duplicate"}


def test_repeat_of_nothing_is_a_lost_write(history):
    history.commit("1", once="day", t="x", repeat=True)
    assert history.names() == {"lost write"}


@pytest.mark.parametrize(
    ("commits", "expected"), [("", {"skipped input"}), ("2", set()), ("23", {"duplicate"})]
)
def test_each_input_is_taken_once(history, commits, expected):
    history.commit("1", t="x")
    for name in "23":
        history.write(name)
        history.poll("x", name)
    for name in commits:
        history.commit(name)
    history.ok("drained", 0, topic="t", group="g")
    assert history.names() == expected


def test_inconsistent_offsets(history):
    history.write("1", t="xy")
    history.read("t", "x", isolation="read_uncommitted")
    history.read("t", "y", isolation="read_uncommitted")
    assert history.names() == {"inconsistent offsets"}


def test_receipt_with_other_offsets(history):
    history.commit("1", spans=[["t", 0, 1, 2]], t="x")
    history.read("t", "x")
    assert history.names() == {"inconsistent offsets"}


def test_reordered(history):
    history.commit("1", t="xy")
    history.read("t", "yx")
    assert history.names() == {"reordered"}


def test_inconsistent_commit_order(history):
    history.start("b")
    history.commit("1", t="x")
    history.commit("2", producer="b", t="y")
    history.poll([(1, "x"), (0, "y")], order="commit")
    assert history.names() == set()
    history.poll([(0, "y"), (1, "x")], order="commit")
    assert history.names() == {"inconsistent commit order"}


def test_stamps_that_go_back(history):
    history.commit("1", stamp=9, t="x")
    history.commit("2", stamp=8, t="y")
    assert history.names() == {"inconsistent commit order"}


@pytest.mark.parametrize("takeover", ["start", "fence"])
def test_zombie(history, takeover):
    history.commit("1", t="x")
    history.start("successor", "a", 1) if takeover == "start" else history.ok("fence", id="a")
    assert history.names() == set()
    history.commit("2", t="y")
    assert history.names() == {"zombie"}


def test_gap_and_contradiction(history):
    history.write("1", t="x")
    history.fails("commit", txstore.TransactionAbortedError, transaction="1")
    history.commit("2", follows="1", t="y")
    assert history.names() == {"gap"}
    history.commit("1")
    assert history.names() == {"contradiction"}


@pytest.mark.parametrize(
    "symptom",
    [
        lambda history: history.recorder.invoke("recover"),
        lambda history: history.ok("describe", [[0, 3, 4]], topic="t", final=True),
        lambda history: history.ok("journal", [["a", 0, "Ongoing", None, None]], final=True),
    ],
)
def test_stuck_client(history, symptom):
    symptom(history)
    assert history.names() == {"stuck client"}


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (txstore.StorageError, set()),
        (txstore.CorruptStoreError, {"corrupt store"}),
        (txstore.SnapshotExpiredError, {"unexpected error"}),
        (txstore.DataLossError, {"unexpected error"}),
        (KeyError, {"unexpected error"}),
    ],
)
def test_errors_need_a_cause(history, error, expected):
    history.fails("poll", error, topic="t")
    assert history.names() == expected


def test_erased_read(history):
    history.commit("1", t="x")
    history.ok("erase", topic="t", key="k")
    history.read("t", "", final=True)
    assert history.names() == set()
    history.read("t", "x")
    assert history.names() == {"erased read"}


@pytest.mark.parametrize(
    ("policy", "left", "expected"),
    [
        ("compacted", "..z", set()),
        ("compacted", ".y.", {"lost write", "resurrection"}),
        ("retention", ".yz", set()),
        ("retention", "x.z", {"lost write"}),
    ],
)
def test_clean_up_excuses_only_what_its_policy_removes(policy, left, expected):
    history = History(**{policy: True})
    history.commit("1", t="xyz")
    history.read("t", "xyz")
    history.ok("compact", topic="t")
    history.read("t", left, final=True)
    assert history.names() == expected


def test_actors_leave_a_clean_history_on_a_real_store(store, tmp_path):
    client = RecordedStore(store, Recorder.to_file("only", tmp_path))
    workload = actors.Workload(window=5, timeout_seconds=5)
    workload.create(client)
    kinds = (actors.PlainWriter, actors.Writer, actors.Worker, actors.Reader, actors.Maintainer)
    cast = [kind(client, workload, random.Random(1), sleep=lambda _: None) for kind in kinds]
    for actor in cast * 8:
        actor.step()
    for actor in cast:
        actor.close()
    actors.settle(client, workload)
    events = list(load(tmp_path))
    assert sum(event.get("f") == "commit" for event in events) >= 8
    assert check(events) == []

    os.truncate(path := tmp_path / "only.jsonl", path.stat().st_size - 3)
    assert list(load(tmp_path)) == events[:-1]
