"""Replacing and retracting: beside rivals, readers, consumers, clean-up and erasure."""

from datetime import timedelta
from functools import partial

from tests.checker.corrections.recorded import Transaction
from tests.checker.recorded import EPOCH
from tests.simulation.scene import KEYED, Scene, T
from tests.simulation.stories.short_commits import _is_stable
from tests.simulation.story import TIMEOUT_SECONDS, Step, attempt, entry, journal_row
from txstore import ConflictError, DataLossError, InvalidStateError, SnapshotExpiredError
from txstore.protocol import corrections
from txstore.storage.files import retraction_tally

AT_ONCE = timedelta(0)


def a_consumer_gets_the_retraction_before_its_replacement(story):
    scene = Scene(story, "a")
    fix = scene.replacing("p", "a")
    fix.commit()
    assert scene.follower().take() == [*scene.ids, f"-{scene.ids[0]}", *fix.ids]


def a_retraction_counts_though_it_is_dated_before_a_reads_start(story):
    scene = Scene(story)
    ahead = scene.begin("ahead", group="eu", skew_seconds=20)
    ahead.write(T, "a")
    ahead.commit()
    scene.replacing("p", "").commit()
    start = EPOCH + timedelta(microseconds=story.admin.process.now_micros(), seconds=10)
    assert story.admin.store.read_arrow(T, start=start, retractions="apply").num_rows == 0


def _retracted_and_unlisted(story):
    """Retract one of two records, so that only a file's `_retracts` column tells which."""
    story.tune(retraction_tally, LISTED_SPANS=0)
    scene = Scene(story, "ab")
    scene.replacing("p", "", "a").commit()
    return partial(story.admin.store.read_arrow, T)


def a_retraction_counts_though_a_reads_filter_leaves_it_out(story):
    read = _retracted_and_unlisted(story)
    assert read(filters=[("_offset", "<", 2)])["key"].to_pylist() == ["b"]


def a_retraction_counts_whichever_columns_are_read(story):
    read = _retracted_and_unlisted(story)
    story.admin.compact(T)
    assert read(columns=["key", "_retracts"])["key"].to_pylist() == ["b"]
    assert read(columns=["key"])["key"].to_pylist() == ["b"]


def a_read_shows_a_whole_correction_though_one_partition_is_held_back(story):
    scene = Scene(story, "abcdef", partitions=2)
    slow = scene.begin("slow")
    slow.write(T, "a")
    slow.flush()
    fix = scene.replacing("p", "abcdef")
    fix.commit()
    assert scene.read() == fix.ids


def a_range_with_a_retraction_of_an_earlier_record_is_refused(story):
    scene = Scene(story, "a")
    fix = scene.replacing("p", "a")
    fix.commit()
    assert attempt(partial(scene.read, starts={0: 1})) is InvalidStateError
    assert scene.read(starts={0: 1}, mode="apply") == fix.ids


def a_correction_sees_its_producers_commit_in_flight(story):
    scene = Scene(story)
    first = scene.begin("p")
    first.write(T, "a")
    story.slow(first.client, journal_row("commit"), seconds=1)
    first.commit_async()
    second = Transaction(first.producer).begin()
    ids = second.replace(T, "a")
    second.commit()
    assert scene.read() == ids


def a_record_that_two_calls_match_is_retracted_once(story):
    transaction = Scene(story, "ab").begin("p")
    transaction.retract(T, "a")
    transaction.retract(T, "ab")
    assert transaction.commit().retracted == {T: 2}


def a_correction_of_its_own_transactions_record_is_refused(story):
    transaction = Scene(story, "a").begin("p")
    transaction.write(T, "a")
    refusal = attempt(transaction.retract, T, "a")
    transaction.commit()
    assert refusal is InvalidStateError


def a_correction_whose_staged_file_was_vacuumed_is_a_conflict(story):
    transaction = Scene(story, "a").begin("p")
    transaction.view.table(T)
    replace = partial(transaction.replace, T, "ab", among="ab")
    paused = story.pause(transaction.client, replace, after=Step("put", f"topics/{T}/0/"))
    story.admin.vacuum(0)
    assert paused.resume() is ConflictError


def a_correction_first_finishes_the_commit_that_it_retracts_from(story):
    scene = Scene(story)
    # Within one transaction group, markers are written in commit order anyway.
    load, fix = scene.begin("load", group="eu"), scene.begin("p")
    load.write(T, "a")
    story.pause(load.client, load.commit, before=entry("marker", T)).kill()
    fix.retract(T, "a")
    fix.commit()
    scene.follower(order="commit").take()


def a_merged_correction_still_refuses_its_rival(story):
    scene = Scene(story, "a")
    late = scene.replacing("late", "a", "a")
    scene.replacing("p", "a", "a").commit()
    story.admin.compact(T)
    assert attempt(late.commit) is ConflictError


def an_open_correction_refuses_its_rival_but_not_another_keys(story):
    scene = Scene(story, "ab")
    first = scene.replacing("p", "a", "a")
    first.flush()
    scene.replacing("other", "b", "b").commit()
    refusal = attempt(scene.replacing("late", "a", "a").commit)
    first.commit()
    assert refusal is ConflictError


def corrections_conflict_though_they_write_to_different_partitions(story):
    scene = Scene(story, partitions=2)
    late = scene.replacing("late", "a")
    receipt = scene.replacing("p", "d").commit()
    assert list(receipt.offsets[T]) == [1], "The two keys must lie in different partitions."
    assert attempt(late.commit) is ConflictError


def a_correction_that_writes_nothing_is_tested(story):
    scene = Scene(story)
    late = scene.replacing("late", "", "a")
    scene.replacing("p", "a", "a").commit()
    assert attempt(late.commit) is ConflictError


def a_correction_that_wrote_nothing_refuses_its_rival(story):
    scene = Scene(story)
    late = scene.replacing("late", "a", "a")
    scene.replacing("p", "", "a").commit()
    assert attempt(late.commit) is ConflictError


def a_snapshot_that_misses_a_forgotten_scope_is_refused(story):
    story.tune(corrections, KEPT_CORRECTIONS=1)
    scene = Scene(story, "ab")
    late = scene.replacing("late", "a", "a")
    scene.replacing("p", "a", "a").commit()
    scene.replacing("q", "b", "b").commit()
    assert attempt(late.commit) is ConflictError


def a_correction_aborts_an_overdue_rival(story):
    scene = Scene(story)
    dead = scene.replacing("dead", "a")
    dead.flush()
    dead.client.process.kill()
    story.wait(2 * TIMEOUT_SECONDS)
    assert attempt(scene.replacing("p", "a").commit) is not ConflictError


def a_refused_correction_finishes_a_prepared_rival(story):
    scene = Scene(story, "a")
    # Its snapshot is from before the rival's commit, so only the refusal tells it of that.
    late, dead = scene.replacing("late", "a"), scene.replacing("dead", "a")
    story.pause(dead.client, dead.commit, before=entry("marker", T)).kill()
    assert attempt(late.commit) is ConflictError
    assert _is_stable(story, T)


def a_correction_finishes_the_abort_of_its_rival(story):
    scene = Scene(story, "a")
    dead = scene.replacing("dead", "a")
    dead.flush()
    late = scene.replacing("late", "a")
    story.pause(dead.client, dead.abort, before=entry("marker", T)).kill()
    assert attempt(late.commit) is not ConflictError


def a_topic_is_corrected_from_one_transaction_group(story):
    scene = Scene(story, "a")
    scene.replacing("p", "a").commit()
    assert attempt(scene.replacing("q", "a", group="eu").commit) is InvalidStateError


def a_retraction_and_its_target_are_dropped_together(story):
    scene = Scene(story, "ab", correction_retention=AT_ONCE)
    scene.replacing("p", "", "a").commit()
    story.admin.compact(T)
    assert scene.read(mode="deliver") == scene.ids[1:]


def a_snapshot_from_before_a_dropped_pair_expires(story):
    scene = Scene(story, "ab", correction_retention=AT_ONCE)
    before = scene.view()
    scene.replacing("p", "", "a").commit()
    story.admin.compact(T)
    assert attempt(before.read, T) is SnapshotExpiredError


def a_consumer_that_had_read_a_dropped_target_is_told(story):
    scene = Scene(story, "ab", correction_retention=AT_ONCE)
    follower = scene.follower()
    follower.take()
    scene.replacing("p", "", "a").commit()
    story.admin.compact(T)
    assert attempt(follower.take) is DataLossError


def a_consumer_stops_at_a_retraction_by_default(story):
    scene = Scene(story, "a")
    scene.replacing("p", "a").commit()
    follower = scene.follower("fail")
    assert follower.take() == scene.ids
    assert attempt(follower.take) is InvalidStateError


def an_erase_refuses_a_correction_that_holds_copies(story):
    late = Scene(story, "ab").replacing("late", "")
    story.admin.erase(T, "a")
    assert attempt(late.commit) is ConflictError


def an_erase_that_finds_its_work_done_still_refuses_a_correction(story):
    late = Scene(story, "ab").replacing("late", "")
    eraser = story.client("eraser")
    story.pause(eraser, partial(eraser.erase, T, "a"), before=entry("erase", T)).kill()
    story.admin.erase(T, "a")
    assert attempt(late.commit) is ConflictError


def an_erase_before_a_topics_first_correction_refuses_it(story):
    late = Scene(story, "ab").begin("late")
    late.view.table(T)
    story.admin.erase(T, "a")
    refusal = attempt(late.retract, T, "ab")
    attempt(late.commit)
    assert refusal is ConflictError


def an_erase_takes_the_copies_that_were_appended_during_its_pass(story):
    scene = Scene(story, "ab")
    fix, eraser = scene.replacing("p", ""), story.client("eraser")
    paused = story.pause(eraser, partial(eraser.erase, T, "a"), before=entry("rewrite", T))
    fix.commit()
    paused.resume()


def an_erase_leaves_no_value_in_a_kept_scope(story):
    Scene(story, ["secret"]).replacing("p", "", ["secret"]).commit()
    story.admin.erase(T, "secret")
    story.admin.vacuum(0)
    assert not [key for key, data in story.objects.items() if b"secret" in data]


def _counting(scene, id_):
    transaction = scene.begin(id_)
    transaction.increment(KEYED, "a")
    return transaction


def a_counter_conflicts_with_an_open_write_of_its_key(story):
    scene = Scene(story, "a", KEYED)
    first, late = _counting(scene, "p"), _counting(scene, "late")
    first.flush()
    refusal = attempt(late.commit)
    first.commit()
    assert refusal is ConflictError


def a_counter_conflicts_with_a_merged_write_of_its_key(story):
    scene = Scene(story, "a", KEYED, compaction_lag=timedelta(hours=1))
    late = _counting(scene, "late")
    _counting(scene, "p").commit()
    story.admin.compact(KEYED)
    assert attempt(late.commit) is ConflictError


def a_counter_does_not_conflict_with_an_aborted_write(story):
    scene = Scene(story, "a", KEYED)
    first, late = _counting(scene, "p"), _counting(scene, "late")
    first.flush()
    first.abort()
    assert attempt(late.commit) is not ConflictError


def a_counter_conflicts_with_a_deletion_that_was_compacted_away(story):
    scene = Scene(story, "a", KEYED, tombstone_retention=AT_ONCE)
    late = _counting(scene, "late")
    scene.replacing("p", "", "a").commit()
    story.admin.compact(KEYED)
    story.admin.compact(KEYED)
    assert attempt(late.commit) is ConflictError
