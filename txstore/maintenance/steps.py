"""Carrying out a topic's steps: writing their files, here or on an engine, and committing them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from txstore.client.client import Client
from txstore.client.logs import TopicLog
from txstore.maintenance.decisions import commit_swap
from txstore.protocol import rewrites
from txstore.protocol.cleanup import KeyStep
from txstore.protocol.planner import Plan
from txstore.protocol.rewrites import Step, StepRefusedError, Swap
from txstore.protocol.topic import DataFile, Rewritten, Settings, Topic
from txstore.storage.checkpoints import View
from txstore.storage.datafiles import OFFSET, FileMissingError, Offsets
from txstore.storage.file_index import StoredIndex
from txstore.storage.latest import is_among, last_offsets
from txstore.storage.rewriting import Keep, rewrite
from txstore.storage.scanner import Query, scan
from txstore.storage.site import Site
from txstore.storage.staging import TOMBSTONE

ENGINE_BATCH_STEPS = 256
"""An engine writes this many files at a time, which bounds what a killed run has done in vain."""

_logger = logging.getLogger("txstore")


class Written(NamedTuple):
    """What became of a step's records."""

    dropped: int
    added: DataFile | None = None


Outcome = Written | FileMissingError


@dataclass(frozen=True)
class Worker:
    """The part of a step that may run on another machine."""

    site: Site
    settings: Settings
    horizon_micros: int
    dry_run: bool = False

    def write(self, step: Step, keep: Keep | None = None) -> Outcome:
        """Write a step's file."""
        try:
            if self.dry_run:
                return Written(self._expired(step))
            added = rewrite(self.site, self.settings, step, self.horizon_micros, keep)
        except FileMissingError as error:
            return error
        return Written(step.rows - (added.rows if added else 0), added)

    def compact(self, planned: KeyStep, last: Offsets) -> Outcome:
        """Write a step's file with only each key's last record, unless that is all it has."""
        try:
            survivors = np.setdiff1d(last, self._spent_tombstones(planned), assume_unique=True)
        except FileMissingError as error:
            return error
        if self.dry_run or len(survivors) == planned.judged:
            return Written(planned.judged - len(survivors))
        return self.write(
            planned.step,
            lambda _, offsets: (offsets >= planned.end) | np.asarray(is_among(offsets, survivors)),
        )

    def _spent_tombstones(self, planned: KeyStep) -> Offsets:
        end = planned.spent_end
        scans = tuple(each for each in planned.scans if each.file.tombstones and each.start < end)
        query = Query(self.settings, (OFFSET, TOMBSTONE))
        found = [np.empty(0, np.int64)]
        for table in scan(self.site, Plan(self.settings, scans), query):
            is_spent = pc.and_(table[TOMBSTONE], pc.less(table[OFFSET], end))
            found.append(table[OFFSET].filter(is_spent).to_numpy())
        return np.concatenate(found)

    def _expired(self, step: Step) -> int:
        index = StoredIndex(self.site, self.settings)
        below = (file for file in step.files if file.start < step.log_start)
        return sum(index.count(file, file.start, min(file.end, step.log_start)) for file in below)


def write_all(
    client: Client, session: Any, worker: Worker, steps: Sequence[Step]
) -> Iterator[Callable[[], Outcome]]:
    """Yield for each step a way to its outcome. Without an engine, only that does the work."""
    works = [partial(worker.write, step) for step in steps]
    if session is None or worker.dry_run:
        yield from works
        return
    for first in range(0, len(works), ENGINE_BATCH_STEPS):
        batch = works[first : first + ENGINE_BATCH_STEPS]
        yield from map(_ready, client.engine(session).run(session, batch))


def compact_all(
    client: Client, session: Any, worker: Worker, steps: Sequence[KeyStep]
) -> Iterator[Callable[[], Outcome]]:
    """Do the same for key compaction, which first has to find each key's last record."""
    if session is not None:
        engine = client.engine(session)
        done = engine.compact_keys(session, worker.site, worker.settings, steps, worker.compact)
        yield from map(_ready, done)
        return
    for index, grouped in groupby(steps, key=lambda each: each.step.partition):
        held = list(grouped)
        scans = sorted((scan for each in held for scan in each.scans), key=lambda at: at.start)
        found = last_offsets(worker.site, Plan(worker.settings, tuple(scans)))
        last = found.get(index, np.empty(0, np.int64))
        for each in held:
            bounds = np.searchsorted(last, [each.step.files[0].start, each.step.files[-1].end])
            yield partial(worker.compact, each, last[bounds[0] : bounds[1]])


def commit(site: Site, log: TopicLog, settings: Settings, swaps: Sequence[Swap]) -> bool:
    """Commit some swaps of one partition in one entry. Return False if they were refused."""
    section = settings.section(swaps[0][0].partition)
    start = min(step.start for step, _ in swaps)

    def decide(view: View[Topic]) -> list[Rewritten]:
        live = log.items(view, section, start)
        return rewrites.plan_rewrites(view.head, settings, live, swaps, site.runtime.now_micros())

    try:
        commit_swap(log, decide, section, lambda head: (head.settings, head.horizon_micros))
    except StepRefusedError as error:
        _logger.info('Left out a step of maintenance on topic "%s". %s', settings.name, error)
        return False
    return True


def _ready(outcome: Outcome) -> Callable[[], Outcome]:
    return lambda: outcome
