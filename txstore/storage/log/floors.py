"""A log's floor is the number below which vacuum may have deleted its entries.

A deleted entry looks just like one that was never written, so a paused client could take a gap
for the end, or write that number again. Vacuum therefore publishes a floor before it deletes
below it, and clients look for a new floor after everything that they read or write. The floor
files are numbered, are never deleted, and each holds the floors of all the store's logs.
"""

from collections.abc import Mapping

import msgspec

from txstore.protocol import paths
from txstore.protocol.paths import floor_key
from txstore.storage.envelope import damaged, seal, unseal
from txstore.storage.log.witnesses import Witness, Witnesses
from txstore.storage.storage import Storage


class _FloorFile(msgspec.Struct, frozen=True):
    store_id: str
    number: int
    floors: dict[str, int]


class Floors:
    """The newest floor file that this client has seen."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._newest: tuple[int, dict[str, int]] = (0, {})
        self._fetch_seconds: tuple[float, ...] = (0.0,)
        self.witnesses = Witnesses(storage)
        """What the client has seen of the store: these floors, and the logs that use them."""

    def known(self, log: str) -> int:
        """Return a log's floor as last seen, with no request."""
        return self._newest[1].get(log, 0)

    def fetch(self, log: str) -> int:
        """Return a log's floor as of some moment after this call began."""
        began_seconds = self._storage.runtime.monotonic()
        floors = self._refresh()[1]
        elapsed_seconds = self._storage.runtime.monotonic() - began_seconds
        self._fetch_seconds = (*self._fetch_seconds[-4:], elapsed_seconds)
        return floors.get(log, 0)

    @property
    def request_seconds(self) -> float:
        """How long a small request takes at present: the median of the last few floor checks."""
        return sorted(recent := self._fetch_seconds)[(len(recent) - 1) // 2]

    def publish(self, wanted: Mapping[str, int]) -> dict[str, int]:
        """Raise some logs' floors, each to a number that has a checkpoint. Return all floors."""
        while True:
            number, floors = self._refresh()
            # Another vacuum may be ahead of this one, so a floor is carried on, never lowered.
            raised = floors | {log: n for log, n in wanted.items() if n > floors.get(log, 0)}
            if raised == floors:
                self._storage.make_durable(paths.FLOORS)
                return floors
            file = _FloorFile(self._storage.store_id, number + 1, raised)
            self._storage.create_or_read(floor_key(file.number), seal(file))

    def read(self, number: int) -> dict[str, int] | None:
        """Return the floors in one file, or None if there is no such file."""
        key = floor_key(number)
        if (data := self._storage.get(key)) is None:
            return None
        file = unseal(data, _FloorFile, self._storage.locate(key))
        self._storage.check_own(key, file.store_id)
        if file.number != number:
            raise damaged(self._storage.locate(key), f"it is floor file {file.number}")
        return file.floors

    def adopt(self, number: int, floors: dict[str, int]) -> None:
        """Remember a floor file that has been read, unless a newer one is known."""
        if number > self._newest[0]:
            # In a copy with fewer floor files, this client would look for the next one in vain.
            mark = msgspec.json.encode(floors)
            self.witnesses.saw(paths.FLOORS, Witness(floor_key(number), number, mark))
        if number > self._newest[0]:
            self._newest = (number, floors)

    def _refresh(self) -> tuple[int, dict[str, int]]:
        # Normally this is one request, which finds no newer file. A client that is far behind
        # doubles its stride and then bisects, so that years of files cost only a few requests.
        number, floors = self._newest
        stride, absent = 1, None
        while absent != number + 1:
            asked = number + stride if absent is None else (number + absent) // 2
            if (found := self.read(asked)) is None:
                absent = asked
            elif any(found.get(log, 0) < floor for log, floor in floors.items()):
                raise damaged(self._storage.locate(floor_key(asked)), "it lowers a floor")
            else:
                number, floors, stride = asked, found, stride * 2
        self.adopt(number, floors)
        return number, floors
