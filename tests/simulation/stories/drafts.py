"""Drafts: reviewed, included twice, published by rivals, and tried again after an abort."""

from functools import partial

from tests.simulation.scene import Scene, T
from tests.simulation.story import attempt, entry
from txstore import ConflictError, InvalidStateError


def _abort_after_appending(scene, draft):
    transaction = scene.including("failing", draft)
    transaction.flush()
    transaction.abort()


def _copied(story, transaction):
    return story.pause(transaction.client, transaction.commit, before=entry("append", T))


def a_token_that_is_given_twice_counts_once(story):
    scene = Scene(story)
    draft = scene.draft("a")
    transaction = scene.including("p", draft, draft)
    transaction.include(draft)
    assert transaction.commit().records == {T: 1}


def a_published_draft_is_refused(story):
    scene = Scene(story)
    draft = scene.draft("a")
    late = scene.including("late", draft)
    scene.including("p", draft).commit()
    assert attempt(late.commit) is InvalidStateError


def a_draft_that_is_being_published_is_refused(story):
    scene = Scene(story)
    draft = scene.draft("a")
    first, late = scene.including("p", draft), scene.including("late", draft)
    first.flush()
    refusal = attempt(late.commit)
    first.commit()
    assert refusal is ConflictError


def a_draft_that_the_topic_has_forgotten_is_refused_as_perhaps_published(story):
    scene = Scene(story)
    draft = scene.draft("a")
    late = scene.including("late", draft)
    scene.including("p", draft).commit()
    story.admin.vacuum(0)
    assert attempt(late.commit) is InvalidStateError
    assert "no longer knows whether it was published" in story.trace()


def a_draft_is_copied_after_an_abort_since_merging_retires_its_files(story):
    scene = Scene(story, "b")
    draft = scene.draft("a")
    _abort_after_appending(scene, draft)
    story.admin.compact(T)
    scene.including("p", draft).commit()
    story.admin.vacuum(0)
    assert len(scene.read()) == 2


def a_draft_that_was_published_as_a_copy_is_refused(story):
    scene = Scene(story)
    draft = scene.draft("a")
    _abort_after_appending(scene, draft)
    late = scene.including("late", draft)
    scene.including("p", draft).commit()
    assert attempt(late.commit) is InvalidStateError


def a_fresh_copy_of_a_draft_that_the_topic_has_forgotten_is_refused(story):
    scene = Scene(story)
    draft = scene.draft("a")
    _abort_after_appending(scene, draft)
    first = _copied(story, scene.including("p", draft))
    story.wait(20)
    late = _copied(story, scene.including("late", draft))
    assert first.resume().records == {T: 1}
    # The horizon comes to lie between the two copies.
    story.admin.vacuum(10)
    assert late.resume() is InvalidStateError


def drafts_that_replace_the_same_records_are_not_published_together(story):
    scene = Scene(story, "a")
    transaction = scene.begin("p")
    refusal = attempt(transaction.include, *(scene.draft("a", among="a") for _ in range(2)))
    attempt(transaction.commit)
    assert refusal is ConflictError


def a_draft_is_not_published_beside_a_correction_of_the_same_records(story):
    scene = Scene(story, "a")
    transaction = scene.replacing("p", "a", "a")
    refusal = attempt(transaction.include, scene.draft("a", among="a"))
    attempt(transaction.commit)
    assert refusal is ConflictError


def drafts_that_replace_the_same_records_are_not_reviewed_together(story):
    scene = Scene(story, "a")
    drafts = [scene.draft("a", among="a") for _ in range(2)]
    assert attempt(partial(scene.view, drafts=drafts)) is ConflictError


def a_published_draft_is_not_reviewed(story):
    scene = Scene(story, "a")
    draft = scene.draft("b")
    reviewed = scene.view(drafts=[draft]).ids(T)
    scene.including("p", draft).commit()
    assert scene.read() == reviewed
    assert attempt(partial(scene.view, drafts=[draft])) is InvalidStateError


def a_draft_that_a_correction_has_outdated_is_not_reviewed(story):
    scene = Scene(story, "a")
    draft = scene.draft("a", among="a")
    scene.replacing("p", "a", "a").commit()
    assert attempt(partial(scene.view, drafts=[draft])) is ConflictError
