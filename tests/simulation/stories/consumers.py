"""Workers that compete for one input."""

from datetime import timedelta

from tests.simulation.story import OFFSETS, attempt, committed, flushed, journal_row, staged
from txstore import CommitUnknownError, DataLossError, InvalidStateError, TransactionAbortedError


def _working(story, id_):
    client, producer = story.producer(id_)
    transaction = producer.begin(story.consumer(client, "in"))
    assert len(transaction.poll()) == 10
    return client, transaction, transaction.write("out", "x")


def the_second_worker_to_commit_an_input_is_refused(story):
    story.topics("in", "out")
    story.append("in", "0123456789")
    (_, first, output), (_, second, _) = _working(story, "a"), _working(story, "b")
    first.commit()
    assert attempt(second.commit) is TransactionAbortedError
    assert story.read("out") == output


def a_worker_cannot_take_an_input_that_another_is_committing(story):
    story.topics("in", "out")
    story.append("in", "0123456789")
    (a, first, output), (_, second, _) = _working(story, "a"), _working(story, "b")
    paused = story.pause(a, first.commit, before=journal_row("commit"))
    outcome = attempt(second.commit)
    paused.resume()
    assert outcome is TransactionAbortedError
    assert story.read("out") == output


def a_plain_commit_cannot_take_an_input_twice(story):
    story.topics("in", "out")
    story.append("in", "0123456789")
    polls = story.consumer(story.client("c"), "in").begin()
    polls.poll()
    _working(story, "a")[1].commit()
    assert attempt(polls.commit) is TransactionAbortedError


def a_plain_commit_with_no_answer_can_be_repeated(story):
    story.topics("in")
    story.append("in", "xy")
    c = story.client("c")
    consumer = story.consumer(c, "in")
    polls = consumer.begin()
    polls.poll()
    with story.failing(c, OFFSETS, applied=True):
        assert attempt(polls.commit) is CommitUnknownError
    assert attempt(polls.commit) is None
    assert consumer.consumer.committed() == {0: 2}


def new_offsets_never_come_with_old_state(story):
    story.topics("state")
    flushed(story.producer("a")[1], state="x")
    b, producer = story.producer("b")
    transaction = producer.begin()
    transaction.move("outside", None)
    ids = transaction.write("state", "y")
    story.pause(b, transaction.commit, after=journal_row("commit")).kill()
    reader = story.client("reader", read_only=True)
    assert reader.offset("outside") == transaction.name
    assert reader.snapshot().read("state")[0] == ids


def a_compacted_topic_is_not_read_in_commit_order(story):
    story.topics("t", cleanup="compact")
    older = flushed(story.producer("a")[1], t="k")
    committed(story.producer("b")[1], t="k")
    older.commit()
    assert attempt(lambda: story.admin.consumer("t", "g", "commit").poll()) is InvalidStateError


def retention_behind_a_position_is_still_a_loss_in_commit_order(story):
    story.topics("t", retention=timedelta(seconds=5))
    story.append("t", "a")
    slow = flushed(story.producer("a")[1], t="b")
    story.append("t", "c")
    consumer = story.consumer(story.client("c"), "t", order="commit")
    polls = consumer.begin()
    assert len(polls.poll()) == 2
    polls.commit()
    slow.commit()
    story.read("t")
    story.wait(10)
    story.admin.compact("t")
    assert attempt(consumer.poll) is DataLossError


def a_plain_commit_that_vacuum_left_in_doubt_never_passes_for_done(story):
    story.topics("in")
    story.append("in", "x")
    c = story.client("c", skew_seconds=-10)
    consumer = story.consumer(c, "in")
    other = story.consumer(story.admin, "in").begin()
    other.poll()
    other.commit()
    ids = story.append("in", "y")
    polls = consumer.begin()
    polls.poll()
    paused = story.pause(c, polls.commit, before=OFFSETS)
    story.admin.vacuum()
    assert paused.resume() is CommitUnknownError
    assert attempt(polls.commit) is CommitUnknownError
    again = consumer.begin()
    assert again.poll() == ids
    again.commit()


def records_polled_before_a_rewind_are_not_committed_after_it(story):
    story.topics("in", "out")
    story.append("in", "wxyz")
    a, producer = story.producer("a")
    consumer = story.consumer(a, "in")
    staged(producer, once="day").commit_async()
    story.slow(a, journal_row("duplicate"), seconds=0.5)
    # This one turns out to be a repeat, and so rewinds the consumer under the next.
    repeat = producer.begin(consumer, once="day")
    repeat.poll(max_records=2)
    repeat.commit_async()
    last = producer.begin(consumer)
    assert len(last.poll(max_records=2)) == 2
    story.wait(1)
    last.poll(max_records=1)
    assert attempt(last.commit) is TransactionAbortedError


def a_known_repeat_gives_its_records_back_before_the_next_poll(story):
    story.topics("in")
    ids = story.append("in", "wxyz")
    a, producer = story.producer("a")
    consumer = story.consumer(a, "in")
    committed(producer, once="day")
    story.network.thread_seconds = 1
    repeat = producer.begin(consumer, once="day")
    repeat.poll(max_records=2)
    repeat.commit_async()
    last = producer.begin(consumer)
    polled = last.poll()
    last.commit()
    assert polled == ids
