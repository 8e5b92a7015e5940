"""Fencing, recovery, late messages, keys and pipelines."""

from tests.simulation.story import (
    TIMEOUT_SECONDS,
    attempt,
    committed,
    entry,
    flushed,
    journal_row,
    staged,
)
from txstore import (
    CommitUnknownError,
    InvalidStateError,
    ProducerFencedError,
    StorageError,
    TransactionAbortedError,
)


def a_commit_takes_every_partition_and_every_flush(story):
    story.topics("t", "u", partitions=2)
    transaction = flushed(story.producer("a")[1], t="abcdef")
    more = transaction.write("u", "abcdef") + transaction.write("t", "abcdef")
    transaction.commit()
    assert sorted(story.read("t") + story.read("u")) == sorted(transaction.ids["t"] + more)


def a_replaced_producer_commits_nothing(story):
    story.topics("t")
    _, old = story.producer("a", "old")
    _, new = story.producer("a", "new")
    assert attempt(staged(old, t="x").commit) is ProducerFencedError
    assert committed(new, t="y").ids["t"] == story.read("t")


def an_id_cannot_escape_fencing_in_another_group(story):
    story.topics("t")
    _, first = story.producer("a")
    rival = attempt(lambda: story.client("rival").producer("a", transaction_group="eu"))
    committed(first, t="x")
    assert rival is InvalidStateError


def a_successor_finishes_a_prepared_commit(story):
    story.topics("t", "u")
    old, producer = story.producer("a", "old")
    transaction = staged(producer, t="x", u="y")
    paused = story.pause(old, transaction.commit, after=journal_row("commit"))
    story.producer("a", "new")
    assert story.read("t") == transaction.ids["t"]
    assert paused.resume().number == 1
    assert story.admin.describe("u")["end_offset"].to_pylist() == [2]


def a_commit_with_no_answer_is_unknown_and_then_stands(story):
    story.topics("t")
    a, producer = story.producer("a")
    transaction = staged(producer, once="day", t="x")
    with story.failing(a, journal_row("commit"), applied=True):
        first = attempt(transaction.commit)
    story.admin.fence("a")
    second = attempt(transaction.commit)
    assert story.read("t") == transaction.ids["t"]
    assert first is CommitUnknownError
    assert (second.number, second.already_committed) == (1, False)


def a_commit_that_arrives_after_the_fence_does_nothing(story):
    story.topics("t")
    a, producer = story.producer("a")
    transaction = staged(producer, t="x")
    with story.failing(a, journal_row("commit")) as held:
        assert attempt(transaction.commit) is CommitUnknownError
    story.admin.fence("a")
    held[0].apply("arrives late")
    assert attempt(transaction.commit) is ProducerFencedError
    assert story.read("t") == []


def a_late_append_does_not_join_the_next_transaction(story):
    story.topics("t")
    a, producer = story.producer("a")
    with story.failing(a, entry("append", "t")) as held:
        assert attempt(staged(producer, t="x").flush) is StorageError
    second = flushed(producer, t="y")
    held[0].apply("arrives late")
    second.commit()
    assert story.read("t") == second.ids["t"]


def a_late_abort_marker_does_not_end_the_next_transaction(story):
    story.topics("t")
    _, producer = story.producer("a")
    first = flushed(producer, t="x")
    helper = story.client("helper", skew_seconds=2 * TIMEOUT_SECONDS)
    paused = story.pause(helper, helper.recover, before=entry("marker", "t"))
    first.abort()
    second = flushed(producer, t="y")
    paused.resume()
    second.commit()
    assert story.read("t") == second.ids["t"]
    assert story.offsets("t") == [2]


def a_late_helper_does_not_complete_the_next_transaction(story):
    story.topics("t")
    a, producer = story.producer("a")
    first, helper = staged(producer, t="x"), story.client("helper")
    committing = story.pause(a, first.commit, after=journal_row("commit"))
    helping = story.pause(helper, helper.recover, before=journal_row("complete"))
    committing.resume()
    second = staged(producer, t="y")
    story.pause(a, second.commit, after=journal_row("commit")).kill()
    helping.resume()
    assert story.read("t") == first.ids["t"] + second.ids["t"]


def a_late_timeout_does_not_abort_the_next_transaction(story):
    story.topics("t")
    _, producer = story.producer("a")
    first = flushed(producer, t="x")
    helper = story.client("helper", skew_seconds=2 * TIMEOUT_SECONDS)
    paused = story.pause(helper, helper.recover, before=journal_row("timeout"))
    first.commit()
    second = flushed(producer, t="y")
    paused.resume()
    assert attempt(second.commit) is not TransactionAbortedError


def an_append_after_its_abort_marker_is_refused(story):
    story.topics("t")
    a, producer = story.producer("a")
    paused = story.pause(a, staged(producer, t="x").flush, before=entry("append", "t"))
    story.wait(TIMEOUT_SECONDS + 1)
    story.admin.recover()
    assert paused.resume() is TransactionAbortedError
    assert story.read("t", "read_uncommitted") == []


def a_closed_transaction_is_remembered_past_every_vacuum(story):
    story.topics("t")
    # Its clock is ahead, so that no horizon refuses its file.
    a, producer = story.producer("a", skew_seconds=100)
    paused = story.pause(a, staged(producer, t="x").flush, before=entry("append", "t"))
    story.admin.fence("a")
    story.admin.vacuum()
    assert paused.resume() is ProducerFencedError


def markers_follow_the_order_of_commits(story):
    story.topics("t")
    a, producer = story.producer("a")
    first, second = staged(producer, t="x"), flushed(story.producer("b")[1], t="y")
    story.pause(a, first.commit, after=journal_row("commit")).kill()
    second.commit()
    consumer = story.consumer(story.admin, "t", order="commit")
    assert consumer.poll() == first.ids["t"] + second.ids["t"]


def an_empty_transaction_uses_up_its_key(story):
    story.topics("t")
    _, producer = story.producer("a")
    committed(producer, once="day")
    assert staged(producer, once="day", t="x").commit().already_committed
    assert story.read("t") == []


def a_key_that_is_still_committing_is_not_committed_again(story):
    story.topics("t")
    _, producer = story.producer("a")
    first = staged(producer, once="day", t="x")
    first.commit_async()
    second = staged(producer, once="day", follows=first, t="y")
    second.commit_async()
    third = staged(producer, follows=second, t="z")
    third.commit()
    assert story.read("t") == first.ids["t"] + third.ids["t"]


def a_pipeline_stops_at_its_first_failure(story):
    story.topics("t", "u")
    a, producer = story.producer("a")
    with story.failing(a, entry("append", "t")):
        first = staged(producer, t="x")
        first.commit_async()
        outcome = attempt(staged(producer, follows=first, u="y").commit)
    assert outcome is TransactionAbortedError
    assert story.read("t") == story.read("u") == []
