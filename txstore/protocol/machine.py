"""What a numbered log needs to know about the state that it holds.

A state has two parts. The *head* is small, and is all that a producer loads. The *inventory*
grows with the data: it is a set of items, filed in sections, that readers load as needed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

RETIRED = "retired"
"""The section of files that were replaced but may still be in use by a running reader."""

NEVER = 2**63 - 1


class Head(Protocol):
    """The part of a head that every log has."""

    @property
    def horizon_micros(self) -> int:
        """Files begun before this are refused, because vacuum may have deleted them."""


class Change(NamedTuple):
    """An item joins the inventory or, with no item, leaves it. A key does each at most once."""

    section: str
    key: str
    reach: int = 0
    """Lets a query for recent items skip old lists: an offset, a row number or a time."""
    item: object | None = None


class Retired(Struct, frozen=True, tag="retired"):
    """A replaced file, by its path within the log's folder."""

    path: str


class HorizonRaised(Struct, frozen=True, tag="horizon"):
    """Vacuum is about to delete the unreferenced files begun before this time."""

    micros: int


def retire(path: str, at_micros: int) -> Change:
    """Keep a replaced file until the horizon passes the time at which it was replaced."""
    return Change(RETIRED, path, at_micros, Retired(path))


def plan_horizon(head: Head, micros: int) -> list[HorizonRaised]:
    """Raise the horizon. It never falls, whatever a clock says."""
    return [HorizonRaised(micros)] if micros > head.horizon_micros else []


H = TypeVar("H", bound=Head)
A = TypeVar("A")


@dataclass(frozen=True)
class Machine(Generic[H, A]):
    """One kind of log: its empty head, the types that it stores, and its fold."""

    empty: H
    action_type: Any
    item_type: Any
    fold: Callable[[H, A], tuple[H, Sequence[Change]]]
    is_live: Callable[[H, str], bool] = lambda _head, _section: True
    """Whether a section's items still matter."""

    def lowest_reach(self, head: H, section: str) -> int:
        """Return the reach below which a checkpoint may leave a section's items out."""
        if section == RETIRED:
            return head.horizon_micros
        return 0 if self.is_live(head, section) else NEVER
