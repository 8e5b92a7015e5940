"""Deciding a large swap once, so that it can win a race against small commits."""

from collections.abc import Callable, Sequence
from typing import Generic

from txstore.protocol.machine import A, H
from txstore.storage.checkpoints import View


class Standing(Generic[H, A]):
    """A decision that stands until something leaves its section, or its terms in the head change.

    Checking thousands of inputs takes longer than a busy writer's whole commit, so a swap that did
    that after every lost race would lose them all.
    """

    def __init__(
        self, decide: Callable[[View[H]], Sequence[A]], section: str, terms: Callable[[H], object]
    ) -> None:
        self._decide = decide
        self._section = section
        self._terms = terms
        self._view: View[H] | None = None
        self._actions: Sequence[A] = ()

    def __call__(self, view: View[H]) -> Sequence[A]:
        if not (self._view and self._is_undisturbed(self._view, view)):
            self._actions = self._decide(view)
        self._view = view
        return self._actions

    def _is_undisturbed(self, before: View[H], after: View[H]) -> bool:
        # Only then are all the changes between the two at hand. It also rules out a `before` that
        # rests on stray entries: those are below a floor, and so below any base loaded since.
        if not after.base <= before.number <= after.number:
            return False
        since = (at for number, part in after.recent if number > before.number for at in part)
        return self._terms(before.head) == self._terms(after.head) and not any(
            change.section == self._section and change.item is None for change in since
        )
