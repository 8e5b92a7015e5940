"""A commit takes several requests, and has to end well whichever of them fails or is interrupted.

`TransactionManager` runs one transaction's steps in order: register, append, decide and mark.
It alone advances the transaction's `LifeCycle`. A commit that is called again carries on from
the phase that was reached, so start reading at `_run_commit`.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from txstore.client.consuming.cursor import Cursor
from txstore.client.correcting.originals import Original
from txstore.client.producing.commit_future import CommitFuture
from txstore.client.producing.commit_steps import CommitSteps
from txstore.client.producing.life_cycle import LifeCycle
from txstore.client.producing.outbox import Outbox
from txstore.client.producing.producer_epoch import ProducerEpoch
from txstore.client.producing.receipt import Receipt
from txstore.errors import (
    InvalidStateError,
    ProducerFencedError,
    TransactionAbortedError,
    TxStoreError,
)
from txstore.protocol.offsets import Move
from txstore.protocol.producers import Writer
from txstore.protocol.registrations import Targets
from txstore.protocol.transactions import TransactionRef
from txstore.storage.runtime import parallel

_logger = logging.getLogger("txstore")


class TransactionManager:
    """Takes one transaction from open to committed or aborted."""

    def __init__(
        self,
        epoch: ProducerEpoch,
        life: LifeCycle,
        steps: CommitSteps,
        outbox: Outbox,
        cursors: Sequence[Cursor],
        *,
        already_committed: bool,
    ) -> None:
        self.life = life
        self.already_committed = already_committed
        """Whether the producer's id has committed this transaction's key or micro-batch before."""
        self.outbox = None if already_committed else outbox
        """Its staged records, or None if it will write none."""
        self.lock = threading.RLock()
        self._epoch = epoch
        self._steps = steps
        self._rewinds_at_begin = {cursor: cursor.rewinds for cursor in cursors}
        self._moved_cursors: list[Cursor] = []
        self._moves: dict[str, dict[str, Move]] = {}

    def add_moves(self, group: str, moves: Mapping[str, Move]) -> None:
        """Stage moves of a consumer group's inputs, joining each to the input's earlier move."""
        # This works on a copy, so that a call which is refused changes nothing.
        staged = dict(self._moves.get(group, {}))
        for source, (start, end) in moves.items():
            first, reached = staged.get(source, (start, start))
            if reached != start:
                raise InvalidStateError(
                    f'This transaction already moves input "{source.removeprefix("_")}" of group '
                    f'"{group}" to {reached!r}, so it cannot also move it from {start!r}.'
                )
            staged[source] = (first, end)
        if staged:
            self._moves[group] = staged

    @property
    def transaction_group(self) -> str:
        """The transaction group that it commits in."""
        return self._epoch.coordinator.group

    @property
    def writer(self) -> Writer | None:
        """The name under which it appends, once it has a number."""
        return self._epoch.writer(self.life.ref) if self.life.ref else None

    @property
    def reverted(self) -> list[Original]:
        """The transactions that it undoes."""
        return self._steps.reverted

    def fail(self, error: TransactionAbortedError) -> None:
        """Abort because of an error which tells the caller that it will never commit."""
        with self.lock:
            if self.life.phase == "open":
                self.life.failure = error
                self.abort_quietly()

    def register(self, targets: Targets) -> None:
        """Register partitions ahead of their records, which starts the transaction's timeout."""
        with self._aborting_on_failure():
            self.life.check_previous_committed()
            self._steps.begin_call()
            self._steps.register(self.life, targets)

    def flush(self) -> None:
        """Register and append what is staged, and stay open. The caller holds the lock."""
        with self._aborting_on_failure():
            self._steps.begin_call()
            self._register_and_append(is_last=False)

    def commit(self) -> Receipt:
        """Commit on this thread, or finish a commit that was begun before."""
        if future := self.life.future:
            future.wait()
            future.is_seen = True
        with self.lock:
            self._close()
            return self._run_commit()

    def commit_async(self) -> CommitFuture:
        """Close the transaction on this thread, and do the rest of its commit on another."""
        life = self.life
        if life.future is None:
            with self.lock:
                self._close()
            # Waiting here keeps at most one commit under way, which bounds memory.
            life.wait_for_previous()
            life.future = CommitFuture(self._run_commit_in_background)
        # The future is kept before it starts, so that Ctrl-C cannot leave a commit running
        # that nobody knows to wait for.
        life.future.start(self._epoch.client.runtime)
        return life.future

    def abort(self) -> None:
        """Abort at the caller's request, or raise if the transaction may have committed."""
        life = self.life
        if life.future:
            life.future.wait()
        with self.lock:
            if life.may_have_committed and life.phase != "committed":
                # This raises while the commit is in doubt. If it returns, the markers are
                # written, and only handing over the receipt was interrupted.
                self._epoch.check_usable()
                self._run_commit()
            if life.phase == "committed":
                raise InvalidStateError(f"{life.name} has committed, so it cannot be aborted.")
            if life.phase != "aborted":
                self._run_abort()

    def abort_quietly(self) -> None:
        """Abort without raising, for a caller who has another error to report or is closing."""
        try:
            with self.lock:
                self._run_abort()
        except TxStoreError as error:
            # It can never commit now, and its timeout or the next transaction will clear it.
            _logger.info("%s could not write its abort: %s", self.life.name, error)

    def _close(self) -> None:
        """Stop taking records, and take the consumers' positions, unless that has been done.

        This is never left to the background, because the caller goes on polling the consumers.
        """
        if self.life.phase != "open":
            return
        with self._aborting_on_failure():
            if self.outbox is None:
                # Nothing will be written, so whatever was polled must be read again.
                self._rewind_consumers()
            else:
                for cursor, rewinds in self._rewinds_at_begin.items():
                    moves, polled = cursor.take_moves(rewinds), cursor.take_polled()
                    if moves:
                        self._moved_cursors.append(cursor)
                        self.add_moves(cursor.group, moves)
                        self._steps.add_consumed(cursor.group, polled)
                self.outbox.start_writing()
            self.life.advance("close")

    def _run_commit(self) -> Receipt:
        """Take a closed transaction through whichever steps it has not finished."""
        life = self.life
        if life.failure and life.phase != "aborted":
            # Ctrl-C stopped the abort that followed a failure, in which records may have been lost.
            self.abort_quietly()
        if life.phase == "aborted":
            raise life.not_open_error()
        self._steps.begin_call()
        if life.phase == "closed":
            with self._aborting_on_failure():
                self._register_and_append(is_last=True)
            life.advance("append")
        # A transaction without a number has written nothing, so there is nothing to decide.
        if life.ref and not life.is_marked:
            with self._aborting_on_failure():
                self._decide_and_mark(life.ref)
        if life.phase != "committed":
            self._report()
        return life.receipt

    def _run_commit_in_background(self) -> Receipt:
        try:
            return self._run_commit()
        except Exception as error:
            # The program may end without looking at the future or using the producer again.
            _logger.warning("%s failed in the background: %s", self.life.name, error)
            raise

    def _register_and_append(self, *, is_last: bool) -> None:
        """Put the staged records and offsets into their logs, undecided."""
        self.life.check_previous_committed()
        if (outbox := self.outbox) is None:
            # The receipt will say that the key is committed, which has to be true of this store.
            self._steps.check().result()
            return
        moves, self._moves = self._moves, {}
        targets = Targets(outbox.start_writing(), tuple(moves))
        # Even with nothing staged, a commit is needed to record or free a key, or to end
        # earlier flushes.
        must_commit = is_last and (self._steps.has_key or self.life.ref or self.reverted)
        if targets == Targets() and not must_commit:
            return
        is_short = is_last and self.life.ref is None and self._epoch.may_commit_short
        # These overlap the uploads of the last files.
        requests: list[Callable[[], object]] = (
            self._steps.before_short_commit()
            if is_short
            else [partial(self._steps.register, self.life, targets)]
        )
        if outbox.has_early_files:
            requests.append(outbox.check_early_files)
        parallel(self._epoch.client.runtime, requests)
        staged = outbox.take()
        ref = self._epoch.take_number(self.life, self._steps.check)
        if is_short:
            self._steps.put_off_registration(self.life, ref, targets)
        self._steps.append(ref, staged, moves, is_last=is_last)

    def _decide_and_mark(self, ref: TransactionRef) -> None:
        """Write the commit to the state log, and then its markers."""
        life = self.life
        # The phase changes before the request is sent, so that no interruption can make a
        # commit that reached the log look like one that may still be aborted.
        life.advance("propose")
        try:
            head = self._steps.decide(ref, life.name)
        except (ProducerFencedError, TransactionAbortedError):
            life.advance("refuse")
            raise
        life.receipt = self._steps.receipt(ref, head)
        life.advance("decide")
        self._steps.mark(ref, head, life.name)
        life.advance("mark")

    def _report(self) -> None:
        """Make the receipt final. If Ctrl-C interrupts this, it is safe to run again."""
        life = self.life
        if life.ref is None:
            life.receipt = Receipt(life.transactional_id, already_committed=self.already_committed)
        elif life.receipt.already_committed:
            # The key was still being committed when this transaction began. The state log has
            # aborted this one as a repeat, so its consumers' positions did not commit.
            self.already_committed = True
            self._rewind_consumers()
        elif self.outbox and (rejected := self.outbox.rejected()):
            life.receipt = replace(life.receipt, rejected=rejected)
        life.advance("report")

    @contextmanager
    def _aborting_on_failure(self) -> Iterator[None]:
        try:
            with self._epoch.remembering_fence():
                yield
        except BaseException as error:
            # Once the commit may have happened, nothing may be reported or done as if it had not.
            if not self.life.may_have_committed:
                self.life.failure = error
                self.abort_quietly()
            raise

    def _run_abort(self) -> None:
        life = self.life
        life.wait_for_previous()
        # Rewind before the phase changes. Otherwise Ctrl-C could leave the consumers ahead of an
        # aborted transaction, and the next one would commit their positions and skip records.
        self._rewind_consumers()
        life.advance("abort")
        life.previous = self.outbox = None
        if life.ref:
            self._epoch.abort_unfinished()

    def _rewind_consumers(self) -> None:
        for cursor in self._rewinds_at_begin:
            cursor.rewind(has_taken_moves=cursor in self._moved_cursors)
