"""Ten times the rows, in one transaction and in one scan."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import Measures, Run, Samples, check, fresh_processes, scratch, timed
from benchmarks.records import CODEC, SCHEMA, batches, digest, digest_all, records
from benchmarks.results import Findings, Row, Series, Target, at_most
from txstore import Store

TOPIC = "events"
TIME = at_most(11, "≤ 11\u00d7 the time")
MEMORY = at_most(1.5, "≤ 1.5\u00d7 the peak memory")
PROCESSES_ARE = (
    "Each size of each job has a fresh process to itself for all its rounds. Memory is the "
    "kernel's high-water mark of that process's resident set, libraries included."
)

Job = Callable[[Path, int], Measures]
"""Given a store's folder and a number of rows, and run in a process of its own."""


def peak_megabytes(process: int | str = "self") -> float:
    """Return the most memory that a process has held. This needs Linux."""
    # getrusage would start from the peak of the parent.
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e6 if found else 0


def at_both_sizes(
    run: Run,
    job: Job,
    folders: Mapping[int, Path],
    rounds: int,
    after: Callable[[Path, int], None] = lambda folder, rows: None,
) -> Samples:
    """Interleave a job at each size. `after` runs here, so its memory is not the job's."""
    with ExitStack() as stack:
        processes = {rows: stack.enter_context(fresh_processes()) for rows in folders}

        def trial(rows: int) -> Measures:
            measures = processes[rows].submit(job, folders[rows], rows).result()
            after(folders[rows], rows)
            return measures

        return run.interleave({f"{rows:,} rows": partial(trial, rows) for rows in folders}, rounds)


def compare(work: str, samples: Samples, peaks: Sequence[str]) -> list[Row]:
    """Return a row for the time, and one for the peak memory of each kind of process."""

    def row(label: str, measure: str, unit: str, target: Target) -> Row:
        large, usual = (Series(name, unit, samples.of(name, measure)) for name in samples.rounds)
        syncs = "yes" if "transaction" in work else "only reads"
        return Row(f"Ten times the rows, {work}: {label}", large, usual, syncs, target)

    memory = [row(f"{name} memory", name, "MB", MEMORY) for name in peaks]
    return [row("time", "s", "s", TIME), *memory]


def folders_for(folder: Path, usual: int) -> dict[int, Path]:
    return {rows: folder / str(rows) for rows in (10 * usual, usual)}


def run_scale_arrow(run: Run) -> Findings:
    usual = run.size(150_000, 2000)
    with scratch() as folder:
        folders = folders_for(folder, usual)
        expected = {rows: digest_all(batches(rows)) for rows in folders}

        def check_topic(folder: Path, rows: int) -> None:
            check("the topic", digest(Store(folder).scan(TOPIC)), expected[rows])

        writes = at_both_sizes(run, _write, folders, 3, after=check_topic)
        scans = at_both_sizes(run, _scan, folders, 3)
    return Findings(
        [
            *compare("one Arrow transaction", writes, ["peak"]),
            *compare("one Arrow `scan`", scans, ["peak"]),
        ],
        [],
        f"{usual:,} and {10 * usual:,} records of 1 KB, written in batches of 1 MB that are each "
        f"a new copy, so that holding on to them would show. {PROCESSES_ARE}",
    )


def _write(folder: Path, rows: int) -> Measures:
    shutil.rmtree(folder, ignore_errors=True)
    store = Store(folder, create=True)
    store.create_topic(TOPIC, SCHEMA, compression=CODEC)
    records(0, 1)

    def write() -> None:
        with store.producer("bench") as producer, producer.transaction() as transaction:
            for batch in batches(rows):
                transaction.write(TOPIC, batch.take(pa.arange(0, batch.num_rows)))

    return {"s": timed(write)[0], "peak": peak_megabytes()}


def _scan(folder: Path, rows: int) -> Measures:
    def scan() -> list[tuple[int, int]]:
        return [(each.num_rows, pc.sum(each["id"]).as_py()) for each in Store(folder).scan(TOPIC)]

    seconds, parts = timed(scan)
    found = [sum(column) for column in zip(*parts, strict=True)]
    check("the scan's count and sum of ids", found, [rows, rows * (rows - 1) // 2])
    return {"s": seconds, "peak": peak_megabytes()}
