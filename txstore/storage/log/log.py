"""Clients that share nothing but storage have to agree on one order of changes.

A log is a chain of numbered entries. Put-if-absent gives each number to exactly one writer, and
every client folds the same entries into the same state. Topics, transaction groups and consumer
groups are all such logs, each with its own `Machine`. `update.py` has the race for the next number,
and `tentative.py` explains when a state is trusted.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, Generic, TypeVar

from txstore.errors import CorruptStoreError, NotFoundError, TxStoreError
from txstore.protocol import paths
from txstore.protocol.features import BASE_FEATURES, Features
from txstore.protocol.lineage import may_follow
from txstore.protocol.machine import A, Change, H, Machine
from txstore.storage.envelope import damaged
from txstore.storage.log.checkpoints import Checkpoints, LogState
from txstore.storage.log.entries import Entry, Layout
from txstore.storage.log.floors import Floors
from txstore.storage.log.lists import ListMissingError
from txstore.storage.log.read_ahead import ReadAhead
from txstore.storage.log.shared_reads import SharedRead
from txstore.storage.log.tentative import Tentative, starting_at
from txstore.storage.log.turns import Turns
from txstore.storage.log.update import Update
from txstore.storage.log.witnesses import Check, Witness
from txstore.storage.runtime import parallel
from txstore.storage.storage import Storage

T = TypeVar("T")
Confirmation = Callable[[Check], bool]
"""Makes an entry's floor check, and returns False if it may lie in a gap. It may be repeated."""

CHECKPOINT_ENTRIES = 32
"""The writer of each entry whose number is a multiple of this also writes a checkpoint."""
GAP_ENTRIES = 256
"""How far past the end an opening client looks for entries that should not be there."""
RECHECK_SECONDS = 30.0
"""How long a reader goes without looking whether the store has been changed under it."""

_logger = logging.getLogger("txstore")


class Log(Generic[H, A]):
    """One log as one client knows it. Threads may share it, and take `turns` to write."""

    def __init__(
        self, storage: Storage, floors: Floors, layout: Layout, machine: Machine[H, A]
    ) -> None:
        self.layout = layout
        self.checkpoints = Checkpoints(storage, layout, machine)
        self._storage = storage
        self.witnesses = floors.witnesses
        self._floors = floors
        self._machine = machine
        self._entry_type: Any = Entry[machine.action_type]  # type: ignore[name-defined]
        self._location = storage.locate(layout.folder)
        self.cached: LogState[H] | None = None
        """The newest state that this client has trusted."""
        self.unchecked: Tentative[H] | None = None
        """The state after this client's last write, if that put off its floor check."""
        self._cached_at_seconds = -math.inf
        self._checked_at_seconds = storage.runtime.monotonic()
        self.is_shared = False
        """Whether this client's last write found that others are writing too."""
        self._read_ahead = ReadAhead(storage.runtime)
        self.turns = Turns(self, storage.runtime)
        self.shared_glance = SharedRead(storage.runtime, self.glance)
        """Does as `glance` does, with one reading for all the threads that are waiting."""

    def known(self, max_age_seconds: float = math.inf) -> LogState[H]:
        """Return a state that was true once, with no request unless it is too old."""
        state = self.cached
        if (
            state is None
            or self._storage.runtime.monotonic() - self._cached_at_seconds > max_age_seconds
        ):
            return self.refresh()
        return state

    def refresh(self) -> LogState[H]:
        """Return a state that holds everything acknowledged before this call."""
        self.witnesses.refuse()
        if self._storage.runtime.monotonic() - self._checked_at_seconds > RECHECK_SECONDS:
            self.check_unchanged()
        if (state := self.cached) is None:
            return self.load()
        return self.trust(self.follow(starting_at(state))) or self.load()

    def glance(self) -> LogState[H]:
        """Do as `refresh` does, but in one round trip if the log seems not to have grown.

        The state may be out of date, since the end that was seen may be a gap that vacuum has left.
        """
        state = self.known()
        followed = self.follow(starting_at(state))
        if followed.state is state and not followed.problem:
            return state
        return self.trust(followed) or self.load()

    def check_unchanged(self) -> None:
        """Raise if this log has lost entries that the client has seen, as after a restore."""
        self.witnesses.check_one(self.layout.folder)
        self._checked_at_seconds = self._storage.runtime.monotonic()

    def items(self, state: LogState[H], section: str, reach: int = 0) -> dict[str, Any]:
        """Return, by key, the items of a section whose `Change.reach` is at least `reach`."""
        return self.checkpoints.items(state, section, reach)

    def item(self, state: LogState[H], section: str, key: str) -> Any:
        """Return the newest item under one key, or None if it has none."""
        return self.checkpoints.item(state, section, key)

    def read(self, query: Callable[[LogState[H]], T], state: LogState[H] | None = None) -> T:
        """Run a query on a state, and again on a newer one if vacuum has deleted its lists."""
        state = state or self.refresh()
        while True:
            try:
                return query(state)
            except ListMissingError as error:
                state = self.load_without(error)

    def update(
        self,
        decide: Callable[[LogState[H]], Sequence[A]],
        check: Check | None = None,
        prepare: Callable[[], None] | None = None,
    ) -> LogState[H]:
        """Append what `decide` returns, and return a trusted state that has it.

        `decide` returns nothing if there is nothing to do, and raises to refuse. It is called
        again after each lost race, and perhaps after its actions have taken effect. After a
        `StorageError` they may have, or may yet.

        It first checks that the store has not been changed under the client. A caller that makes
        several updates, or has uploads to overlap, passes the `check` that it has begun itself.
        `prepare` writes what the next decision is likely to need, beside each slow catching up.
        """
        self._storage.check_writable()
        return Update(self, self._storage, decide, BASE_FEATURES, check, prepare).run()

    def update_unchecked(
        self, decide: Callable[[LogState[H]], Sequence[A]], check: Check
    ) -> Confirmation:
        """Do as `update` does, but return as soon as the entry is written, before its floor check.

        Nothing may rest on the entry until the function that this returns has said that it stands.
        """
        self._storage.check_writable()
        update = Update(self, self._storage, decide, BASE_FEATURES, check)
        if (written := update.run_unchecked()) is None:
            return lambda _check: True
        self.unchecked = written
        return partial(self._confirm, written)

    def _confirm(self, written: Tentative[H], check: Check) -> bool:
        if (trusted := self.trust(written)) is None:
            self.load()
            return False
        # A store that has been put back must not get the checkpoint of an entry that it lacks.
        check.result()
        self.checkpoint_if_due(trusted)
        return True

    def add_features(self, features: Features) -> LogState[H]:
        """Make sure that the log has some features, by an entry with no actions if need be.

        Call this before writing a file that an older client's vacuum would delete.
        """

        def no_actions(state: LogState[H]) -> Sequence[A]:
            # The first entry creates the topic, group or Delta table, so it cannot be empty.
            if state.number < 0:
                raise NotFoundError(f"There is no log at {self._location}. Create it first.")
            return ()

        self._storage.check_writable()
        return Update(self, self._storage, no_actions, features, None).run()

    def checkpoint_for_floor(self) -> LogState[H]:
        """Write a checkpoint at the end of the log that a floor may rest on."""

        def write(state: LogState[H]) -> LogState[H]:
            # Check again, since the log may have just gained a feature. A client that lacks it
            # would leave the fields that it does not know out of the checkpoint.
            self.check_writer_features(state)
            return self.checkpoints.write(state, for_floor=True)

        self.check_writer_features(self.refresh())
        return self._cache(self.read(write, self.load()))

    def check_writer_features(self, state: LogState[H]) -> None:
        """Refuse to change a log, or delete its files, if it uses a feature unknown here."""
        state.features.check(self._location, writing=True)

    def decode(self, number: int, data: bytes) -> Entry[A]:
        """Return the entry in a file, if it is the one that belongs under this number."""
        where = self._where(number)
        entry: Entry[A] = self.layout.decode(data, self._entry_type, where)
        self._storage.check_own(self.layout.entry_key(number), entry.log.partition("/")[0])
        if (entry.log, entry.number) != (self.checkpoints.identity, number):
            raise damaged(where, f"it is entry {entry.number} of {entry.log}")
        if entry.features:
            entry.features.check(where, writing=False)
        return entry

    def fold(self, state: LogState[H], entry: Entry[A]) -> LogState[H]:
        """Return the state after one more entry."""
        if entry.previous != state.token:
            raise damaged(self._where(entry.number), "it does not follow the entry before it")
        if entry.features and not entry.features.includes(state.features):
            raise damaged(self._where(entry.number), "it drops one of the log's format features")
        head = state.head
        changes: list[Change] = []
        try:
            for action in entry.actions:
                head, made = self._machine.fold(head, action)
                changes += made
        except (CorruptStoreError, LookupError, ValueError) as error:
            raise damaged(self._where(entry.number), str(error)) from error
        recent = (*state.recent, (entry.number, changes)) if changes else state.recent
        features = entry.features or state.features
        return LogState(head, entry.number, entry.token, features, state.base, state.lists, recent)

    def preview(self, state: LogState[H], actions: Sequence[A]) -> LogState[H]:
        """Return what some actions make of a state, for deciding the rest of the same entry."""
        entry = Entry("", state.number + 1, state.token, state.token, 0, tuple(actions))
        return replace(self.fold(state, entry), number=state.number) if actions else state

    # The methods from here on are the steps of `refresh` and of `Update`.

    def put_next(
        self, tentative: Tentative[H], actions: Sequence[A], features: Features, *, is_repeat: bool
    ) -> tuple[Tentative[H], bool]:
        """Try to create the next entry. Apply whichever has that number, and say if it is ours."""
        state, runtime = tentative.state, self._storage.runtime
        features = state.features.union(features)
        for action in actions:
            features = features.union(self._machine.features_for(action))
        # Checking an old state is enough. If a later entry has added a feature, this put loses its
        # number or lands below the floor, and the next attempt checks a state that has the feature.
        features.check(self._location, writing=True)
        entry = Entry(
            self.checkpoints.identity,
            state.number + 1,
            runtime.token(),
            state.token,
            runtime.now_micros(),
            tuple(actions),
            features if state.number < 0 or features != state.features else None,
        )
        # Apply the entry in memory before writing it, so that an invalid one raises here and never
        # reaches the log. The same actions are not checked again after a lost race: a large entry
        # would then always be slower than its rivals, and never win.
        after = None if is_repeat else self.fold(state, entry)
        data = self.layout.encode(entry)
        stored = self._storage.create_or_read(self.layout.entry_key(entry.number), data)
        if stored is data:
            return Tentative(after or self.fold(state, entry), tentative.start_number), True
        if stored is None:
            return tentative._replace(problem=self._missing(entry.number)), False
        return self._apply(tentative, stored), stored == data

    def _apply(self, tentative: Tentative[H], data: bytes) -> Tentative[H]:
        try:
            state = self.fold(tentative.state, self.decode(tentative.state.number + 1, data))
        except CorruptStoreError as problem:
            return tentative._replace(problem=problem)
        return Tentative(state, tentative.start_number, needs_sync=True)

    def follow(self, tentative: Tentative[H]) -> Tentative[H]:
        """Read and apply entries up to the end of the log, or up to one with a problem."""
        is_slow, first = self._storage.backend.has_slow_requests, tentative.state.number
        widths = self._read_ahead.widths(is_shared=self.is_shared) if is_slow else repeat(1)
        while not tentative.problem:
            numbers = range(tentative.state.number + 1, tentative.state.number + 1 + next(widths))
            gets = [partial(self._storage.get, self.layout.entry_key(number)) for number in numbers]
            for data in parallel(self._storage.runtime, gets):
                if data is None or (tentative := self._apply(tentative, data)).problem:
                    self._read_ahead.note_end(tentative.state.number - first)
                    return tentative
            if any(self._is_far_from_base(tentative.state, number) for number in numbers):
                tentative = self._skip_ahead(tentative)
        return tentative

    def _is_far_from_base(self, state: LogState[H], number: int) -> bool:
        """Whether an entry comes just after a checkpoint that is far newer than the state's."""
        return number % CHECKPOINT_ENTRIES == 1 and number - state.base > 2 * CHECKPOINT_ENTRIES

    def _skip_ahead(self, tentative: Tentative[H]) -> Tentative[H]:
        """Use the latest checkpoint, so that neither catching up nor memory grows with the log."""
        if (checkpoint := self.checkpoints.read()) is None:
            return tentative
        state = tentative.state.rebased(checkpoint)
        return starting_at(state) if state is checkpoint else tentative._replace(state=state)

    def trust(self, tentative: Tentative[H]) -> LogState[H] | None:
        """Check a state against the floor. Return None if vacuum may have made it wrong."""
        if self._floors.fetch(self.layout.folder) > max(tentative.start_number, 0):
            return None
        if tentative.problem:
            if self.cached and self.cached.number == tentative.start_number:
                # The next entry may be sound, and this client's state be from another history.
                self.check_unchanged()
            raise tentative.problem
        if tentative.needs_sync:
            self._storage.make_durable(self.layout.entries)
        return self._cache(tentative.state)

    def witness(self, state: LogState[H]) -> Witness:
        """Return the witness of a state: its last entry, known by its token."""
        number = state.number
        was_vacuumed = partial(self._reload_if_vacuumed, number)
        return Witness(self.layout.entry_key(number), number, state.token.encode(), was_vacuumed)

    def _reload_if_vacuumed(self, number: int) -> bool:
        """Return whether an entry is below the floor, after leaving any state that is."""
        floor = self._floors.fetch(self.layout.folder)
        if number < floor and (self.cached is None or self.cached.number < floor):
            self.load()
        return number < floor

    def _cache(self, state: LogState[H]) -> LogState[H]:
        if state.number >= 0 and state is not self.cached:
            self.witnesses.saw(self.layout.folder, self.witness(state))
        # No lock guards `cached`. CPython may switch threads at a function call, so put none
        # between the comparison and the assignment, or a slow thread could replace a newer state
        # with an older one.
        now = self._storage.runtime.monotonic()
        if self.cached is None or state.number >= self.cached.number:
            self.cached, self._cached_at_seconds = state, now
        return state

    def load(self) -> LogState[H]:
        """Read the log from its newest checkpoint to its end, ignoring the cached state."""
        before = self.cached
        while True:
            floor = self._floors.known(self.layout.folder)
            start = self.checkpoints.read() or LogState(self._machine.empty)
            # A slow writer may have put back a latest checkpoint whose next entries are deleted.
            if floor and start.number < floor:
                if (floor_state := self.checkpoints.read(floor)) is None:
                    if self._floors.fetch(self.layout.folder) > floor:
                        continue
                    self.witnesses.check_one(paths.FLOORS)
                    key = self.layout.checkpoint_key(floor)
                    raise damaged(self._storage.locate(key), "it is missing")
                start = floor_state
            if state := self.trust(self._check_end(self.follow(starting_at(start)))):
                break
        # No chain of tokens leads from the cached state to this one, so compare the two.
        if before and (state.number < before.number or not may_follow(before.head, state.head)):
            self.witnesses.refuse(self.layout.entry_key(before.number))
        return state

    def _check_end(self, tentative: Tentative[H]) -> Tentative[H]:
        """Tell the end of the log from a hole in it, which a writer would otherwise fill."""
        first = tentative.state.number + 1
        keys = [self.layout.entry_key(number) for number in range(first, first + GAP_ENTRIES)]
        found = self._storage.retry(lambda: self._storage.backend.first_of(keys))
        # A later entry shows a hole only if the first is still missing. Both may have been
        # written since the end was read.
        if tentative.problem or found in (None, keys[0]) or self._storage.get(keys[0]) is not None:
            return tentative
        return tentative._replace(problem=self._missing(first))

    def load_without(self, error: ListMissingError) -> LogState[H]:
        """Load a state that does not need a missing list. If the newest does, that is damage."""
        self.check_unchanged()
        state = self.load()
        if any(ref.name == error.name for ref in state.lists):
            raise damaged(self._storage.locate(self.layout.list_key(error.name)), "it is missing")
        return state

    def checkpoint_if_due(self, state: LogState[H]) -> LogState[H]:
        """Write a checkpoint if the entry that this client has just added calls for one."""
        if state.number == 0 or state.number % CHECKPOINT_ENTRIES:
            return state
        try:
            # Build on the lists of the checkpoint that is in the store. Another writer may have
            # made it, and a restored store may lack the lists that this client remembers.
            if state.base >= 0 or state.number > CHECKPOINT_ENTRIES:
                latest = self.checkpoints.read()
                if latest and latest.number >= state.number:
                    return state
                if (latest.number if latest else -1) < state.base:
                    self._cache(self.checkpoints.write(self.load(), for_floor=False))
                    return state
                state = state.rebased(latest) if latest else state
            return self._cache(self.checkpoints.write(state, for_floor=False))
        except ListMissingError:
            # Only vacuum deletes lists, and it writes a checkpoint of its own first.
            return state
        except TxStoreError as error:
            # The entry is written, so the update must not fail. A checkpoint only saves time.
            _logger.warning("Could not write a checkpoint of %s: %s", self.layout.folder, error)
            return state

    def _missing(self, number: int) -> CorruptStoreError:
        return damaged(self._where(number), "it is missing, though the log goes on")

    def _where(self, number: int) -> str:
        return self._storage.locate(self.layout.entry_key(number))
