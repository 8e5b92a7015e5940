"""The entries of a numbered log, and how they are laid out as files."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from txstore.storage.envelope import Features, seal, unseal

A = TypeVar("A")


class Entry(msgspec.Struct, Generic[A], frozen=True, omit_defaults=True):
    """One link of the chain. Its actions record outcomes, and are never judged again."""

    log: str
    """The store and the log that it was written for, so that a foreign file is noticed."""
    number: int
    token: str
    previous: str
    at_micros: int
    actions: tuple[A, ...]
    features: Features | None = None
    """Stated by the first entry, and by any that changes them."""


@dataclass(frozen=True)
class Layout:
    """Where a log's files lie, and how an entry is spelled: by default, as sealed JSON."""

    folder: str

    @property
    def entries(self) -> str:
        """The folder of numbered entries."""
        return f"{self.folder}/_log"

    @property
    def checkpoints(self) -> str:
        """The folder of checkpoint heads and their lists."""
        return f"{self.folder}/_checkpoints"

    def entry_key(self, number: int) -> str:
        """Return the key of an entry."""
        return f"{self.entries}/{number:020d}.json"

    def checkpoint_key(self, number: int | None) -> str:
        """Return the key of the head kept for a floor or, with no number, of the latest head."""
        return f"{self.checkpoints}/{'latest' if number is None else f'{number:020d}'}.json"

    def list_key(self, name: str) -> str:
        """Return the key of a checkpoint's list."""
        return f"{self.checkpoints}/{name}"

    def encode(self, entry: Entry[Any]) -> bytes:
        """Return an entry's file."""
        return seal(entry)

    def decode(self, data: bytes, kind: type[Entry[A]], where: str) -> Entry[A]:
        """Return the entry in a file."""
        return unseal(data, kind, where)
