"""Storage can create only one file atomically, yet a transaction writes to many logs.

Four steps, each made of such files, make the whole atomic:

1. *Register* lists the partitions and consumer groups in the state log, so that anyone can
   finish the transaction if its producer dies.
2. *Append* puts the records and offsets into those logs, where they count as undecided.
3. *Decide* writes the commit to the state log. That one entry is the commit point.
4. *Mark* writes the outcome into each of those logs, for their readers.

A *short commit* is that of a transaction which has nothing registered when it comes to commit. It
does without the first step: its appends carry the registration, and the third step writes it.

This module makes the steps' requests. `TransactionManager` chooses when each one runs.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from txstore.client.coordinator import StateLogUpdate
from txstore.client.correcting.originals import Original
from txstore.client.draft_manifests import Contribution
from txstore.client.producing.appending import append
from txstore.client.producing.guarded_append import append_guarded
from txstore.client.producing.life_cycle import LifeCycle
from txstore.client.producing.outbox import Staged
from txstore.client.producing.producer_epoch import ProducerEpoch
from txstore.client.producing.receipt import Receipt
from txstore.client.targets import TargetWrite
from txstore.errors import CommitUnknownError, StorageError
from txstore.protocol import own_tags
from txstore.protocol.appends import check_not_deleted
from txstore.protocol.offsets import Move, parse_input, plan_offsets
from txstore.protocol.producers import Span, TransactionClosedError
from txstore.protocol.registrations import Registration, Targets
from txstore.protocol.state_log import Batch, TransactionGroup, once_key
from txstore.protocol.topic import DataFile, Settings
from txstore.protocol.transactions import Commit, TransactionRef, check_open, commit_stamp, time_of
from txstore.storage.log.witnesses import Check
from txstore.storage.runtime import parallel

Moves = Mapping[str, Mapping[str, Move]]
"""The moves of a transaction's inputs, by consumer group and then by input."""


class CommitSteps:
    """The requests of one transaction, and a tally of what they have written."""

    def __init__(
        self, epoch: ProducerEpoch, tags: dict[str, str], once: str | None, batch: Batch | None
    ) -> None:
        self.has_key = once is not None or batch is not None
        """Whether its commit records a `once` key or a micro-batch, so that it is not repeated."""
        self._epoch = epoch
        self._client = epoch.client
        self._tags = tags
        self._once = once
        self._batch = batch
        self._registered: Targets | None = None
        self._put_off: Registration | None = None
        self._topic_appends: dict[str, int] = {}
        self._appended_under: dict[str, Settings] = {}
        """By topic, its settings at the transaction's first append there."""
        self._group_appends: dict[str, int] = {}
        self._records: dict[str, int] = {}
        self._retracted: dict[str, int] = {}
        self.reverted: list[Original] = []
        """The transactions that it undoes, which its commit names and whose keys it frees."""
        self._offsets: dict[str, dict[int, Span]] = {}
        self._consumed: dict[str, own_tags.Consumed] = {}
        self._decision: StateLogUpdate | None = None
        self._check: Check | None = None

    def begin_call(self) -> None:
        """Forget the last call's check of the store, which may have been changed since."""
        self._check = None

    def check(self) -> Check:
        """Return this call's check of the store, which all its steps share. The first begins it."""
        self._check = self._check or self._client.logs.witnesses.begin_check(is_shared=True)
        return self._check

    def add_consumed(self, group: str, spans: Mapping[str, Sequence[Any]]) -> None:
        """Note, for the journal, some stretches of a consumer group's inputs that it has taken."""
        inputs = self._consumed.setdefault(group, {})
        for source, stretches in spans.items():
            inputs.setdefault(source, []).extend(stretches)

    def register(self, life: LifeCycle, targets: Targets) -> None:
        """Make sure that the state log lists these targets under the transaction."""
        ref = self._epoch.take_number(life, self.check)
        # A short commit that Ctrl-C stopped after its appends comes here when it is called again.
        wider = targets.union(life.registration.targets if life.registration else Targets())
        if wider != self._registered:
            life.registration = self._registration(wider)
            self._epoch.coordinator.register(ref, life.registration, self.check())
            self._registered = wider

    def before_short_commit(self) -> list[Callable[[], object]]:
        """Return the requests that take the place of `register`, which may all run at once."""
        looks: list[Callable[[], object]] = [self._epoch.look_for_fence]
        return [*looks, partial(self._epoch.confirm_markers, self.check())]

    def put_off_registration(self, life: LifeCycle, ref: TransactionRef, targets: Targets) -> None:
        """Have the appends carry the registration, and the commit's own entry write it."""
        life.registration = self._put_off = self._registration(targets)
        self._epoch.coordinator.keep_complete_for_next(ref.transactional_id, ref.number - 1)

    def append(
        self,
        ref: TransactionRef,
        staged: Sequence[Staged],
        moves: Moves,
        *,
        is_last: bool,
    ) -> None:
        """Put staged files and moves into their logs, all at once.

        The last append also writes the journal file that `decide` needs, to save a round trip.
        """
        requests: list[Callable[[], None]] = []
        check = self.check()
        for batch in staged:
            first = self._appended_under.setdefault(batch.settings.name, batch.settings)
            check_not_deleted(first, batch.settings)
            self._count(batch)
            requests.append(partial(self._append_files, ref, *batch))
        requests += [partial(self._append_moves, ref, group, moves[group]) for group in moves]
        for group in moves:
            # A partition's move need not be what was polled, as after a seek.
            outside = (name for name in moves[group] if isinstance(parse_input(name), str))
            self.add_consumed(group, {name: [moves[group][name]] for name in outside})
        if is_last:
            requests.append(self._prepare_decision(ref).write_file_early)
            # An append is refused if its topic has been deleted. A topic that has only earlier
            # flushes is asked beside the appends, so that the commit takes no longer.
            flushed_only = self._appended_under.keys() - {batch.settings.name for batch in staged}
            requests += [partial(self._check_topic, topic) for topic in sorted(flushed_only)]
        try:
            parallel(self._client.runtime, requests)
            # A check that fails must do so here, while the transaction can still be aborted.
            check.result()
        except TransactionClosedError:
            # Somebody else has aborted the transaction. The state log says why: a fence or timeout.
            check_open(self._epoch.coordinator.log.refresh().head, ref)
            raise

    def decide(self, ref: TransactionRef, name: str) -> TransactionGroup:
        """Write the commit, and return a head that has it. Repeating this is harmless.

        `name` is what an error calls the transaction.
        """
        decision = self._decision or self._prepare_decision(ref)
        try:
            return decision.run(self.check())
        except StorageError as error:
            raise CommitUnknownError(
                f"{name} may or may not have committed. Call commit() again, or start a new "
                f"producer, which settles it. {error}"
            ) from error

    def mark(self, ref: TransactionRef, head: TransactionGroup, name: str) -> None:
        """Write the markers of the outcome that `head` shows, unless somebody else has."""
        try:
            self._epoch.finish(head, ref, self.check())
        except StorageError as error:
            raise CommitUnknownError(
                f"{name} is decided, but its markers are not all written. Do not run it again: "
                f"call commit() again, or start a new producer, which settles it. {error}"
            ) from error

    def receipt(self, ref: TransactionRef, head: TransactionGroup) -> Receipt:
        """Return the receipt for the outcome that `head` shows."""
        if (stamp := commit_stamp(head, ref)) is None:
            # `decide` returns without a commit only if the key had been committed before.
            return Receipt(ref.transactional_id, already_committed=True)
        time = time_of(stamp)
        return Receipt(
            ref.transactional_id,
            ref.number,
            time,
            self._records,
            {topic: dict(spans) for topic, spans in self._offsets.items()},
            retracted=self._retracted,
        )

    def _registration(self, targets: Targets) -> Registration:
        now = self._client.runtime.now_micros()
        return Registration(targets, now, now + self._epoch.timeout_micros, self._tags)

    def _count(self, batch: Staged) -> None:
        topic = batch.settings.name
        retracted = sum(file.retractions.count for file in batch.files if file.retractions)
        records = sum(file.rows for file in batch.files) - retracted
        for tally, count in ((self._records, records), (self._retracted, retracted)):
            if count:
                tally[topic] = tally.get(topic, 0) + count

    def _prepare_decision(self, ref: TransactionRef) -> StateLogUpdate:
        writers = [original.writer for original in self.reverted]
        tags = own_tags.tags_for(self._retracted, filter(None, (w.transaction for w in writers)))
        tags |= own_tags.consumed_tags(self._consumed)
        frees = [
            (once_key(original.writer.producer_id, original.once), original.writer.number)
            for original in self.reverted
            if original.once is not None
        ]
        now = self._client.runtime.now_micros()
        # The last appends have yet to add their offsets, so the commit is given the tally itself.
        # Its row's file does not hold them, and stays valid.
        commit = Commit(now, self._records, self._once, self._batch, tags, written=self._offsets)
        self._decision = self._epoch.coordinator.commit_update(ref, commit, frees, self._put_off)
        return self._decision

    def _append_files(
        self,
        ref: TransactionRef,
        settings: Settings,
        files: Sequence[DataFile],
        contributions: Sequence[Contribution],
    ) -> None:
        sequence = self._topic_appends.get(settings.name, 0)
        writer = self._epoch.writer(ref)
        arguments = (self._client, settings, writer, sequence, files)
        if contributions:
            spans = append_guarded(*arguments, contributions, self.check(), self._put_off)
        else:
            carried = self._epoch.markings_to_carry(settings.name) if self._put_off else []
            spans = append(*arguments, self.check(), self._put_off, carried)
        if not files:
            return
        self._topic_appends[settings.name] = sequence + 1
        offsets = self._offsets.setdefault(settings.name, {})
        for partition, (start, end) in spans.items():
            offsets[partition] = (offsets.get(partition, (start, end))[0], end)

    def _check_topic(self, topic: str) -> None:
        log = self._client.logs.topic(topic)
        state = log.known()
        # A refresh takes two round trips, so first ask in one whether there is anything to read.
        # If there is, the marker would have had to read it anyway.
        if self._client.storage.get(log.layout.entry_key(state.number + 1)) is not None:
            state = log.refresh()
        check_not_deleted(self._appended_under[topic], state.head.settings)

    def _append_moves(self, ref: TransactionRef, group: str, moves: Mapping[str, Move]) -> None:
        sequence, writer = self._group_appends.get(group, 0), self._epoch.writer(ref)
        TargetWrite(
            self._client.logs,
            self._client.logs.consumer_group(group),
            [writer],
            lambda state: plan_offsets(state.head, group, writer, sequence, moves, 0),
            self._put_off,
        ).run(self.check())
        self._group_appends[group] = sequence + 1
