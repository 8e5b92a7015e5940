"""Busy producers that save each other requests: by carrying markers, and by sharing a reading."""

from tests.simulation.stories.short_commits import _is_stable, _orphan, _set_up
from tests.simulation.stories.threads import _behind, _entries
from tests.simulation.story import Step, attempt, journal_row, staged
from txstore import CommitUnknownError, ProducerFencedError

MARKERS = Step("claim", "topics/", '"type":"marker"')


def _append_and_pause(story, id_, **keys):
    client, producer = story.producer(id_)
    transaction = staged(producer, **keys)
    transaction.paused = story.pause(client, transaction.commit, before=journal_row("commit"))
    transaction.client = client
    return transaction


def an_append_carries_the_markers_of_prepared_commits_in_their_order(story):
    _set_up(story)
    late, early = (_append_and_pause(story, id_, t=id_, u=id_) for id_ in "ab")
    for transaction in (early, late):
        with story.failing(transaction.client, MARKERS):
            assert transaction.paused.resume() is CommitUnknownError
    carrier = _append_and_pause(story, "c", t="z")
    reader = story.client("reader", read_only=True)
    assert reader.read("t", "read_committed")[0] == late.ids["t"] + early.ids["t"]
    assert _entries(story, "topics/t/_log/") == 4
    carrier.paused.resume()
    assert story.offsets("t") == [0, 1, 4]
    for topic in "tu":
        story.consumer(story.admin, topic, f"of-{topic}", "commit")


def a_carried_marker_aborts_its_id_s_orphan_first(story):
    _set_up(story)
    successor = _orphan(story, t="x")
    with story.failing(successor._client, MARKERS):
        assert attempt(successor.begin(outputs=["t"]).commit) is CommitUnknownError
    _append_and_pause(story, "c", t="z").paused.resume()
    assert _is_stable(story, "t")


def a_thread_does_not_share_a_reading_from_before_its_call(story):
    _set_up(story)
    client = story.client("threads")
    first, fenced = (staged(client.producer(id_), t="x") for id_ in "bc")
    looking = story.pause(client, first.commit, after=Step("get", f"/_delta_log/{2:020}.json"))
    story.admin.fence("c")
    [task] = _behind(story, looking, fenced.commit)
    assert task.result() is ProducerFencedError
    assert story.read("t", "read_uncommitted") == first.ids["t"]
