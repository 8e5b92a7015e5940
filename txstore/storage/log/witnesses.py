"""A client writes the entry after the one that it remembers, so that one had better be there.

If the store is put back to an older copy, or deleted and created again, a live client's next number
is free although the entries before it are gone. It would write into a hole and report a commit that
nobody can see. So before a call changes anything, it checks that the store still holds what the
client has seen. A *witness* is a file that it has seen, and a few bytes that tell it from another.

It need not look at them all. A copy is of one moment, so one that has the client's last write also
has everything that the client had seen when it began that write. A check therefore reads the last
write, and whatever has been seen since. It also reads the last write of the check before. A call
that was under way during the change has written to the new store, and its write proves nothing.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from txstore.protocol import paths
from txstore.storage.log.shared_reads import SharedRead
from txstore.storage.runtime import Task, parallel
from txstore.storage.storage import Storage, prove_put_if_absent

Check = Task[None]
"""A check that has been begun. Its call waits for it before it writes an entry or answers."""


class Witness(NamedTuple):
    """A file that the store once held."""

    key: str
    number: int
    mark: bytes
    """Part of its contents, which no other file under this key would have."""
    was_vacuumed: Callable[[], bool] = lambda: False
    """Asked if the file is not there. True means that its log has moved on in the usual way."""


class _Passed:
    def result(self) -> None:
        """Return at once, for the check has passed."""


PASSED: Check = _Passed()


class Witnesses:
    """What one client has seen of its store. Threads share it without a lock."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._ticks = itertools.count(1)
        store_file = Witness(paths.STORE_KEY, 0, storage.store_id.encode())
        self._newest: dict[str, tuple[int, Witness]] = {"": (0, store_file)}
        """By folder, the newest file seen there, and the tick at which it was seen."""
        self._last_write: tuple[int, Witness] | None = None
        """The entry that this client last wrote, and the tick at which it began to."""
        self._earlier: list[Witness] = []
        self._lost_key: str | None = None
        self._has_proof = storage.has_put_if_absent
        self._shared_check = SharedRead(storage.runtime, self.check_before_writing)

    def tick(self) -> int:
        """Return a number that is higher than any returned before."""
        return next(self._ticks)

    def saw(self, folder: str, witness: Witness) -> None:
        """Note the newest file of a log, or of the floors."""
        # Threads switch at function calls, so put none between the comparison and the assignment.
        seen = (self.tick(), witness)
        if folder not in self._newest or witness.number > self._newest[folder][1].number:
            self._newest[folder] = seen

    def wrote(self, witness: Witness, began_tick: int) -> None:
        """Note an entry of this client's own, which vouches for all it saw before `began_tick`."""
        if self._last_write is None or began_tick > self._last_write[0]:
            self._last_write = (began_tick, witness)

    def check(self) -> None:
        """Raise `StoreChangedError` unless the store has everything that this client has seen."""
        last_write, newest = self._last_write, self._newest.copy().values()
        began_tick, own = (last_write[0], [last_write[1]]) if last_write else (-1, [])
        since = [witness for tick, witness in newest if tick > began_tick]
        if self._are_there([*own, *since, *self._earlier]):
            self._earlier = own or since
            return
        # A file that vacuum has deleted vouches for no other, so each log must answer for itself.
        self._last_write = None
        self._are_there(witness for _, witness in newest)
        self._earlier = [witness for _, witness in self._newest.copy().values()]

    def check_one(self, folder: str) -> None:
        """Do as `check` does, but only for what has been seen of one log."""
        self._are_there([self._newest[folder][1]] if folder in self._newest else [])

    def check_before_writing(self) -> None:
        """Check the store and, the first time, that its server honours put-if-absent."""
        self._storage.check_writable()
        self.check()
        if not self._has_proof:
            prove_put_if_absent(self._storage)
            self._has_proof = True

    def begin_check(self, *, is_shared: bool = False) -> Check:
        """Start `check_before_writing`, so that its requests overlap the caller's uploads.

        A shared check serves all the threads that are waiting for one, and so may begin later.
        """
        if self._storage.backend.has_slow_requests:
            check = self._shared_check if is_shared else self.check_before_writing
            return self._storage.runtime.spawn(check)
        self.check_before_writing()
        return PASSED

    def refuse(self, lost_key: str | None = None) -> None:
        """Raise if a file has been lost, now or ever: such a client is not to be trusted again."""
        self._lost_key = self._lost_key or lost_key
        if self._lost_key:
            self._storage.check_same_store()
            raise self._storage.changed(self._lost_key)

    def _are_there(self, witnesses: Iterable[Witness]) -> bool:
        """Return False if vacuum has deleted any of these files, and raise if one is lost."""
        self.refuse()
        distinct = list({(witness.key, witness.mark): witness for witness in witnesses}.values())
        gets = [partial(self._storage.get, witness.key) for witness in distinct]
        is_slow = self._storage.backend.has_slow_requests
        found = parallel(self._storage.runtime, gets) if is_slow else [get() for get in gets]
        pairs = zip(distinct, found, strict=True)
        gone = [witness for witness, data in pairs if witness.mark not in (data or b"")]
        for witness in gone:
            if not witness.was_vacuumed():
                self.refuse(witness.key)
        return not gone
