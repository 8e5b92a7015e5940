"""Reverting and restoring, after other corrections and after maintenance."""

from datetime import timedelta

from tests.simulation.scene import KEYED, Scene, T
from tests.simulation.story import attempt
from txstore import ConflictError, InvalidStateError
from txstore.protocol import corrections

RETENTION = timedelta(minutes=10)


def _revert(scene, id_, number=1, **options):
    """Return the class of the error, if a revert is refused."""
    transaction = scene.begin("undo", **options)
    refusal = attempt(transaction.revert, id_, number)
    transaction.commit()
    return refusal


def _load(scene, once):
    transaction = scene.begin("job", once=once)
    transaction.write(T, "a")
    return transaction.commit()


def a_revert_of_retracted_records_is_refused(story):
    scene = Scene(story, "ab")
    scene.replacing("p", "", "a").commit()
    assert _revert(scene, "load") is InvalidStateError


def a_revert_of_erased_records_is_refused(story):
    scene = Scene(story, "ab")
    story.admin.erase(T, "a")
    assert _revert(scene, "load") is InvalidStateError


def a_revert_of_expired_records_is_refused(story):
    scene = Scene(story, "ab", retention=RETENTION)
    story.wait(2 * RETENTION.total_seconds())
    story.admin.compact(T)
    assert _revert(scene, "load") is InvalidStateError


def a_revert_does_not_bring_back_an_expired_record(story):
    scene = Scene(story, "a", retention=RETENTION)
    story.wait(2 * RETENTION.total_seconds())
    scene.replacing("p", "", "a").commit()
    story.admin.compact(T)
    assert scene.read(mode="deliver") == scene.ids, "The retraction must outlive its target."
    assert _revert(scene, "p") is InvalidStateError


def a_revert_under_a_later_replacement_is_refused(story):
    scene = Scene(story, "a")
    scene.replacing("p", "", "a").commit()
    scene.replacing("q", "a", "a").commit()
    assert _revert(scene, "p") is InvalidStateError


def a_reverted_job_can_be_run_again(story):
    scene = Scene(story)
    _load(scene, "day")
    _revert(scene, "job")
    assert not _load(scene, "day").already_committed
    assert _load(scene, "day").already_committed


def a_revert_does_not_free_a_key_that_a_later_run_holds(story):
    scene = Scene(story)
    scene.begin("job", once="day").commit()
    _revert(scene, "job")
    _load(scene, "day")
    _revert(scene, "job")
    assert _load(scene, "day").already_committed


def a_revert_that_could_not_free_the_key_is_refused(story):
    scene = Scene(story)
    _load(scene, "day")
    assert _revert(scene, "job", group="eu") is InvalidStateError


def a_revert_of_a_key_that_was_written_again_is_refused(story):
    scene = Scene(story, "a", KEYED)
    later = scene.begin("p")
    later.write(KEYED, "a")
    later.commit()
    assert _revert(scene, "load") is InvalidStateError


def a_restore_outlives_the_files_of_its_snapshot_and_brings_back_nothing_erased(story):
    scene = Scene(story, "abc")
    earlier = scene.view()
    earlier.table(T)
    scene.replacing("p", "a", "ab").commit()
    story.admin.erase(T, "b")
    story.admin.compact(T)
    transaction = scene.begin("undo")
    transaction.restore(earlier, [T])
    transaction.commit()
    assert scene.read() == [scene.ids[0], scene.ids[2]]


def a_revert_still_guards_a_scope_that_has_been_forgotten(story):
    story.tune(corrections, KEPT_CORRECTIONS=1)
    scene = Scene(story, "ab")
    scene.replacing("fill", "c", "cd").commit()
    scene.replacing("other", "a", "a").commit()
    undo = scene.begin("undo")
    undo.revert("fill", 1)
    scene.replacing("rival", "d", "d").commit()
    assert attempt(undo.commit) is ConflictError
