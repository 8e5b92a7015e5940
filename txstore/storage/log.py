"""The numbered log: a chain of entries, folded into a state, and grown by put-if-absent."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from txstore.errors import CorruptStoreError, StorageError, TxStoreError
from txstore.protocol.machine import A, Change, H, Machine
from txstore.storage.checkpoints import Checkpoints, View
from txstore.storage.contest import Contest
from txstore.storage.entries import Entry, Layout
from txstore.storage.envelope import damaged
from txstore.storage.floors import Floors
from txstore.storage.lists import ListMissingError
from txstore.storage.runtime import parallel
from txstore.storage.site import Site

T = TypeVar("T")

CHECKPOINT_ENTRIES = 32
GAP_ENTRIES = 256
"""How far past the end an opening client looks for entries that should not be there."""
READ_AHEAD_ENTRIES = 8

_logger = logging.getLogger("txstore")


class _Walk(NamedTuple, Generic[H]):
    """A state reached from the trusted entry `anchor`, by steps that are not yet trusted."""

    view: View[H]
    anchor: int
    unsynced: bool = False
    """Whether it rests on another process's write that may not be on the disk yet."""
    problem: CorruptStoreError | None = None
    """What stopped the walk. It is damage only if vacuum has not passed the anchor."""


class Log(Generic[H, A]):
    """One log as one client knows it. Threads may share it: they race as processes do."""

    def __init__(self, site: Site, floors: Floors, layout: Layout, machine: Machine[H, A]) -> None:
        self.layout = layout
        self.checkpoints = Checkpoints(site, layout, machine)
        self._site = site
        self._floors = floors
        self._machine = machine
        self._entry_type: Any = Entry[machine.action_type]  # type: ignore[name-defined]
        self._trusted: View[H] | None = None
        self._trusted_at = -math.inf
        self.is_shared = False
        """Whether this client's last write found that others are writing too."""

    def known(self, max_age_seconds: float = math.inf) -> View[H]:
        """Return a state that was true once, with no request unless it is too old."""
        view = self._trusted
        if view is None or self._site.runtime.monotonic() - self._trusted_at > max_age_seconds:
            return self.refresh()
        return view

    def refresh(self) -> View[H]:
        """Return a state that holds everything acknowledged before this call."""
        if (view := self._trusted) is None:
            return self._load()
        return self._trust(self._follow(_Walk(view, view.number))) or self._load()

    def items(self, view: View[H], section: str, reach: int = 0) -> dict[str, Any]:
        """Return, by key, the items of a section that reach at least so far."""
        return self.checkpoints.items(view, section, reach)

    def read(self, query: Callable[[View[H]], T], view: View[H] | None = None) -> T:
        """Ask something of a state and its inventory, moving on if vacuum has taken its lists."""
        view = view or self.refresh()
        while True:
            try:
                return query(view)
            except ListMissingError as error:
                view = self._load_without(error)

    def update(self, decide: Callable[[View[H]], Sequence[A]]) -> View[H]:
        """Append what `decide` returns, and return a trusted state that has it.

        `decide` returns nothing if there is nothing to do, and raises to refuse. It is called
        again after each lost race, and perhaps after its actions have taken effect. After a
        `StorageError` they may have, or may yet.
        """
        self._site.check_writable()
        contest = Contest(self._site, self.layout.entries)
        try:
            return self._contend(decide, contest)
        finally:
            contest.end_turn()

    def _contend(self, decide: Callable[[View[H]], Sequence[A]], contest: Contest) -> View[H]:
        known = self._trusted
        view, is_fresh = known or self._load(), known is None
        walk, is_current = _Walk(view, view.number), is_fresh
        if self.is_shared and not is_fresh:
            # Alone, a writer saves a request by assuming that nothing has changed.
            contest.take_turn()
            walk, is_current = self._follow(walk), True
        self.is_shared = walk.view.number > view.number
        tried: Sequence[A] = ()
        while True:
            if walk.problem:
                view, is_fresh = self._trust(walk) or self._load(), True
                walk = _Walk(view, view.number)
            refusal = None
            contest.begin()
            try:
                actions = decide(walk.view)
            except ListMissingError as error:
                view, is_fresh = self._load_without(error), True
                walk = _Walk(view, view.number)
                continue
            except StorageError:
                raise
            except TxStoreError as error:
                actions, refusal = (), error
            if actions:
                walk, has_won = self._put(walk, actions, is_new=actions is not tried)
                tried = actions
                if not has_won:
                    self.is_shared = True
                    if is_current:
                        contest.back_off()
                    contest.take_turn()
                    walk, is_fresh, is_current = self._follow(walk), False, True
                    continue
                contest.end_turn()
                if trusted := self._trust(walk):
                    return self._checkpoint_if_due(trusted)
            elif not is_fresh:
                # Somebody may since have changed what this answer rests on.
                trusted = self._trust(self._follow(walk))
            elif refusal:
                raise refusal
            else:
                return walk.view
            view, is_fresh = trusted or self._load(), True
            walk = _Walk(view, view.number)

    def checkpoint_for_floor(self) -> View[H]:
        """Write a checkpoint at the end of the log that a floor may rest on."""
        self.refresh().features.check(self._site.locate(self.layout.folder), writing=True)
        return self._adopt(self.read(partial(self.checkpoints.write, for_floor=True), self._load()))

    def decode(self, number: int, data: bytes) -> Entry[A]:
        """Return the entry in a file, if it is the one that belongs under this number."""
        where = self._where(number)
        entry: Entry[A] = self.layout.decode(data, self._entry_type, where)
        self._site.check_own(self.layout.entry_key(number), entry.log.partition("/")[0])
        if (entry.log, entry.number) != (self.checkpoints.identity, number):
            raise damaged(where, f"it is entry {entry.number} of {entry.log}")
        if entry.features:
            entry.features.check(where, writing=False)
        return entry

    def fold(self, view: View[H], entry: Entry[A]) -> View[H]:
        """Return the state after one more entry."""
        if entry.previous != view.token:
            raise damaged(self._where(entry.number), "it does not follow the entry before it")
        head = view.head
        changes: list[Change] = []
        try:
            for action in entry.actions:
                head, made = self._machine.fold(head, action)
                changes += made
        except (CorruptStoreError, LookupError, ValueError) as error:
            raise damaged(self._where(entry.number), str(error)) from error
        recent = (*view.recent, (entry.number, changes)) if changes else view.recent
        features = entry.features or view.features
        return View(head, entry.number, entry.token, features, view.base, view.lists, recent)

    def _put(self, walk: _Walk[H], actions: Sequence[A], *, is_new: bool) -> tuple[_Walk[H], bool]:
        """Try for the next number. Step onto whichever entry has it, and say if that is ours."""
        view, runtime = walk.view, self._site.runtime
        view.features.check(self._site.locate(self.layout.folder), writing=True)
        entry = Entry(
            self.checkpoints.identity,
            view.number + 1,
            runtime.token(),
            view.token,
            runtime.now_micros(),
            tuple(actions),
            view.features if view.number < 0 else None,
        )
        # Folding first keeps an entry that nobody could fold out of the log. A large one that did
        # so before every attempt would never be as quick as its rivals.
        after, data = self.fold(view, entry) if is_new else None, self.layout.encode(entry)
        held = self._site.claim(self.layout.entry_key(entry.number), data)
        if held is data:
            return _Walk(after or self.fold(view, entry), walk.anchor), True
        if held is None:
            return walk._replace(problem=self._missing(entry.number)), False
        return self._step(walk, held), held == data

    def _step(self, walk: _Walk[H], data: bytes) -> _Walk[H]:
        try:
            view = self.fold(walk.view, self.decode(walk.view.number + 1, data))
        except CorruptStoreError as problem:
            return walk._replace(problem=problem)
        return _Walk(view, walk.anchor, unsynced=True)

    def _follow(self, walk: _Walk[H]) -> _Walk[H]:
        """Walk to the end of the log."""
        width = 1
        while not walk.problem:
            numbers = range(walk.view.number + 1, walk.view.number + 1 + width)
            gets = [partial(self._site.get, self.layout.entry_key(number)) for number in numbers]
            for data in parallel(self._site.runtime, gets):
                if data is None or (walk := self._step(walk, data)).problem:
                    return walk
            if any(self._is_far_from_base(walk.view, number) for number in numbers):
                walk = self._skip_ahead(walk)
            if self._site.backend.remote:
                width = min(2 * width, READ_AHEAD_ENTRIES)
        return walk

    def _is_far_from_base(self, view: View[H], number: int) -> bool:
        return number % CHECKPOINT_ENTRIES == 1 and number - view.base > 2 * CHECKPOINT_ENTRIES

    def _skip_ahead(self, walk: _Walk[H]) -> _Walk[H]:
        """Use the latest checkpoint, so that neither catching up nor memory grows with the log."""
        if (checkpoint := self.checkpoints.read()) is None:
            return walk
        view = walk.view.rebased(checkpoint)
        return _Walk(view, view.number) if view is checkpoint else walk._replace(view=view)

    def _trust(self, walk: _Walk[H]) -> View[H] | None:
        """Adopt a walk's state, or return None if vacuum may have deleted entries in its path."""
        if self._floors.fetch(self.layout.folder) > max(walk.anchor, 0):
            return None
        if walk.problem:
            raise walk.problem
        if walk.unsynced:
            self._site.make_durable(self.layout.entries)
        return self._adopt(walk.view)

    def _adopt(self, view: View[H]) -> View[H]:
        # A call between the test and the change would let another thread's newer state be undone.
        now = self._site.runtime.monotonic()
        if self._trusted is None or view.number >= self._trusted.number:
            self._trusted, self._trusted_at = view, now
        return view

    def _load(self) -> View[H]:
        """Open the log from a checkpoint."""
        while True:
            floor = self._floors.known(self.layout.folder)
            start = self.checkpoints.read() or View(self._machine.empty)
            if floor and start.number < floor:
                if (at_floor := self.checkpoints.read(floor)) is None:
                    if self._floors.fetch(self.layout.folder) > floor:
                        continue
                    key = self.layout.checkpoint_key(floor)
                    raise damaged(self._site.locate(key), "it is missing")
                start = at_floor
            if view := self._trust(self._check_end(self._follow(_Walk(start, start.number)))):
                return view

    def _check_end(self, walk: _Walk[H]) -> _Walk[H]:
        """Tell the end of the log from a hole in it, which a writer would otherwise fill."""
        first = walk.view.number + 1
        keys = [self.layout.entry_key(number) for number in range(first, first + GAP_ENTRIES)]
        found = self._site.retry(lambda: self._site.backend.first_of(keys))
        # The entries may all have been written just now, so the first is asked for again.
        if walk.problem or found in (None, keys[0]) or self._site.get(keys[0]) is not None:
            return walk
        return walk._replace(problem=self._missing(first))

    def _load_without(self, error: ListMissingError) -> View[H]:
        view = self._load()
        if any(ref.name == error.name for ref in view.lists):
            raise damaged(self._site.locate(self.layout.list_key(error.name)), "it is missing")
        return view

    def _checkpoint_if_due(self, view: View[H]) -> View[H]:
        if view.number == 0 or view.number % CHECKPOINT_ENTRIES:
            return view
        try:
            if view.number - view.base > CHECKPOINT_ENTRIES and (latest := self.checkpoints.read()):
                if latest.number >= view.number:
                    return view
                view = view.rebased(latest)
            return self._adopt(self.checkpoints.write(view, for_floor=False))
        except ListMissingError:
            # Vacuum has been here, and has left a checkpoint of its own.
            return view
        except TxStoreError as error:
            # The entry stands, and a checkpoint only saves others time.
            _logger.warning("Could not write a checkpoint of %s: %s", self.layout.folder, error)
            return view

    def _missing(self, number: int) -> CorruptStoreError:
        return damaged(self._where(number), "it is missing, though the log goes on")

    def _where(self, number: int) -> str:
        return self._site.locate(self.layout.entry_key(number))
