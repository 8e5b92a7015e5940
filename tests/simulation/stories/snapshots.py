"""Whole transactions across topics, while others commit."""

from tests.simulation.story import TIMEOUT_SECONDS, attempt, committed, entry, staged
from txstore import SnapshotExpiredError


def a_commit_that_died_half_marked_is_whole_for_everyone(story):
    story.topics("t", "u")
    a, producer = story.producer("a")
    transaction = staged(producer, t="x", u="y")
    paused = story.pause(a, transaction.commit, before=entry("marker", "u"))
    story.wait(1)
    paused.kill()
    watcher = story.client("watcher", read_only=True)
    snapshot = watcher.snapshot()
    assert {topic: snapshot.read(topic)[0] for topic in "tu"} == transaction.ids
    assert (watcher.read("t")[0], watcher.read("u")[0]) == (transaction.ids["t"], [])
    story.wait(TIMEOUT_SECONDS)
    assert {topic: story.read(topic) for topic in "tu"} == transaction.ids


def a_snapshot_reads_its_topics_after_the_state_logs(story):
    story.topics("t", "u")
    reader = story.client("reader")
    reader.read("t")
    transaction = committed(story.producer("a")[1], t="x", u="y")
    snapshot = reader.snapshot()
    assert {topic: snapshot.read(topic)[0] for topic in "tu"} == transaction.ids


def a_commit_between_two_reads_of_a_snapshot_is_in_neither(story):
    story.topics("t", "u")
    _, producer = story.producer("a")
    snapshot = story.admin.snapshot()
    assert snapshot.read("t")[0] == []
    committed(producer, t="x", u="y")
    assert snapshot.read("u")[0] == []


def a_snapshot_gives_the_same_plain_records_twice(story):
    story.topics("t")
    ids = story.append("t", "x")
    snapshot = story.admin.snapshot()
    assert snapshot.read("t")[0] == ids
    story.append("t", "y")
    assert snapshot.read("t")[0] == ids


def a_snapshot_expires_rather_than_lose_a_compacted_key(story):
    story.topics("t", cleanup="compact")
    _, producer = story.producer("a")
    committed(producer, t="k")
    story.read("t")
    snapshot = story.admin.snapshot()
    committed(producer, t="k")
    story.admin.compact("t")
    assert attempt(snapshot.read, "t") is SnapshotExpiredError
