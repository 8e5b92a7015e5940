"""Runs contenders side by side, and refuses wrong answers."""

import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from benchmarks.results import Series

T = TypeVar("T")

Measures = dict[str, float]
Trial = Callable[[], Measures]
"""Sets up, does the timed work, checks the outcome and cleans up."""

SPAWN = multiprocessing.get_context("spawn")


class WrongResultError(Exception):
    """A contender's outcome is wrong, so its time means nothing."""


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongResultError(f"{what}: found {found}, but expected {expected}.")


@dataclass(frozen=True)
class Samples:
    """Each contender's measures, round by round."""

    rounds: dict[str, list[Measures]]

    def of(self, contender: str, measure: str) -> list[float]:
        return [measures[measure] for measures in self.rounds[contender]]

    def series(self, contender: str, unit: str) -> Series:
        """Return the measure that is named after its unit."""
        return Series(contender, unit, self.of(contender, unit))

    def figure(self, contender: str, measure: str, unit: str = "") -> Series:
        return Series(f"{contender}: {measure}", unit, self.of(contender, measure))


@dataclass(frozen=True)
class Run:
    """How thorough to be."""

    quick: bool = False
    rounds: int | None = None

    def size(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def interleave(
        self, trials: Mapping[str, Trial], rounds: int, warm_up: Mapping[str, Trial] | None = None
    ) -> Samples:
        """Run every trial once unrecorded, then once a round, each round starting one later."""
        for trial in (warm_up or trials).values():
            trial()
        names = list(trials)
        samples = Samples({name: [] for name in names})
        for number in range(self.rounds or self.size(rounds, 1)):
            first = number % len(names)
            for name in names[first:] + names[:first]:
                gc.collect()
                if not self.quick:
                    # What one contender left unsynced must not be charged to the next.
                    os.sync()
                samples.rounds[name].append(trials[name]())
        return samples


def timed(work: Callable[[], T]) -> tuple[float, T]:
    """Return how many seconds some work took, and its value."""
    start = time.perf_counter()
    value = work()
    return time.perf_counter() - start, value


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield an empty folder on the disk under test, and then delete it."""
    with tempfile.TemporaryDirectory(prefix="txstore-bench-") as folder:
        yield Path(folder)


def folder_in(parent: Path) -> Path:
    """Return an empty folder that lasts as long as its parent.

    After many files are deleted, ext4 can be slow to create others, which would be charged to
    the next contender.
    """
    return Path(tempfile.mkdtemp(dir=parent))


def fresh_processes(count: int = 1) -> ProcessPoolExecutor:
    """Return a pool of new interpreters, which inherit neither memory nor threads."""
    return ProcessPoolExecutor(count, SPAWN)
