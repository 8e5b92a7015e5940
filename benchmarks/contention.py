"""Many processes committing at once."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import Barrier
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import (
    SPAWN,
    Measures,
    Run,
    Samples,
    check,
    folder_in,
    fresh_processes,
    scratch,
)
from benchmarks.records import CODEC, SCHEMA, digest, digest_all, records
from benchmarks.results import Findings, Row, Series, at_least
from txstore import CommitUnknownError, Store, TxStoreError

RATE = "commits/s"
ROWS = 10
STARVED_PERCENT = 25
"""A process is starved if in any round it gets less than this much of an even share."""

_IDS_PER_PROCESS = 10**9
_SHARE = "% of an even share"


class Crowd(NamedTuple):
    """Processes, dealt out over some transaction groups and topics."""

    processes: int
    groups: int = 1
    topics: int = 1


class _Tally(NamedTuple):
    start: float
    end: float
    committed: list[int]
    """The first id of each acknowledged transaction."""
    unknown: list[int]
    failures: int


Race = Callable[[Store, Store, Crowd, float], Measures]


@contextmanager
def racers(most: int) -> Iterator[Race]:
    """Yield `race(store, reader, crowd, seconds)`. The processes are kept, and so stay warm."""
    with SPAWN.Manager() as manager, fresh_processes(most) as many, fresh_processes() as one:

        def race(store: Store, reader: Store, crowd: Crowd, seconds: float) -> Measures:
            for topic in range(crowd.topics):
                reader.create_topic(f"events-{topic}", SCHEMA, compression=CODEC)
            work = partial(_commit_for, store, crowd, seconds, manager.Barrier(crowd.processes))
            tallies = list((many if crowd.processes > 1 else one).map(work, range(crowd.processes)))
            for topic in range(crowd.topics):
                _check(reader, f"events-{topic}", tallies[topic :: crowd.topics])
            return _measures(tallies)

        yield race


def fairness(samples: Samples, name: str) -> list[Series]:
    return [
        samples.figure(name, "failures"),
        samples.figure(name, "least share", _SHARE),
        samples.figure(name, "greatest share", _SHARE),
    ]


def run_contention(run: Run) -> Findings:
    count, seconds = run.size(16, 4), run.size(3.0, 0.5)
    many, one = f"{count} processes", "1 process"
    crowds = {many: Crowd(count), one: Crowd(1)}
    with scratch() as parent, racers(count) as race:

        def trial(crowd: Crowd, seconds: float) -> Measures:
            folder = folder_in(parent)
            return race(Store(folder, create=True), Store(folder), crowd, seconds)

        samples = run.interleave(
            {name: partial(trial, crowd, seconds) for name, crowd in crowds.items()},
            rounds=4,
            warm_up={name: partial(trial, crowd, seconds / 4) for name, crowd in crowds.items()},
        )
    shortfalls = []
    if failures := sum(samples.of(many, "failures")):
        shortfalls.append(f"{failures:.0f} failed")
    if (least := min(samples.of(many, "least share"))) < STARVED_PERCENT:
        shortfalls.append(f"one got {least:.0f}{_SHARE}")
    target = at_least(1, "≥ the same total rate, no failure, nobody starved")
    ours, theirs = samples.series(many, RATE), samples.series(one, RATE)
    return Findings(
        [Row(f"{many} committing to one topic", ours, theirs, "yes", target, shortfalls)],
        fairness(samples, many),
        f"Each process has its own id, and for {seconds:g} s commits {ROWS} records at a time to "
        "the same partition, in one transaction group. A process counts as starved if in any "
        f"round it makes less than {STARVED_PERCENT}{_SHARE} of the commits.",
    )


def _commit_for(store: Store, crowd: Crowd, seconds: float, barrier: Barrier, index: int) -> _Tally:
    topic, first_id = f"events-{index % crowd.topics}", index * _IDS_PER_PROCESS
    committed, unknown, failures = [], [], 0
    try:
        producer = store.producer(f"bench-{index}", transaction_group=f"g{index % crowd.groups}")
        records(first_id, ROWS)
    except BaseException:
        barrier.abort()
        raise
    with producer:
        barrier.wait()
        start = time.monotonic()
        while time.monotonic() < start + seconds:
            try:
                with producer.transaction() as transaction:
                    transaction.write(topic, records(first_id, ROWS))
                committed.append(first_id)
            except CommitUnknownError:
                unknown.append(first_id)
                failures += 1
            except TxStoreError:
                failures += 1
            first_id += ROWS
        return _Tally(start, time.monotonic(), committed, unknown, failures)


def _check(store: Store, topic: str, tallies: list[_Tally]) -> None:
    expected = digest_all(records(first, ROWS) for tally in tallies for first in tally.committed)
    either_way = [first + at for tally in tallies for first in tally.unknown for at in range(ROWS)]
    table = store.snapshot().read_arrow(topic)
    decided = table.filter(pc.invert(pc.is_in(table["id"], pa.array(either_way, pa.int64()))))
    check(f"topic {topic}", digest(decided), expected)


def _measures(tallies: list[_Tally]) -> Measures:
    counts = [len(tally.committed) for tally in tallies]
    seconds = max(tally.end for tally in tallies) - min(tally.start for tally in tallies)
    even = max(sum(counts), 1) / len(counts)
    return {
        RATE: sum(counts) / seconds,
        "failures": sum(tally.failures for tally in tallies),
        "least share": 100 * min(counts) / even,
        "greatest share": 100 * max(counts) / even,
    }
