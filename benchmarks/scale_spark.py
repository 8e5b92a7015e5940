"""Ten times the rows through Spark, with the memory of each kind of process."""

import shutil
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import TypeVar

import psutil
from pyspark.sql import SparkSession

from benchmarks import spark_rows
from benchmarks.harness import Measures, Run, check, scratch, timed
from benchmarks.records import Digest
from benchmarks.results import Findings
from benchmarks.scale import (
    PROCESSES_ARE,
    at_both_sizes,
    compare,
    folders_for,
    peak_megabytes,
)
from benchmarks.spark_rows import ROWS_ARE, TOPIC, digest
from txstore import Store

T = TypeVar("T")

DRIVER, WORKER, JVM = "Python driver", "Python worker", "JVM"


def run_scale_spark(run: Run) -> Findings:
    usual = run.size(1_500_000, 2000)
    with scratch() as folder:
        folders = folders_for(folder, usual)
        writes = at_both_sizes(run, _write, folders, 2)
        scans = at_both_sizes(run, _scan, folders, 2)
    peaks = [DRIVER, WORKER, JVM]
    # Spark's own Parquet scan has no use for a Python worker.
    used = [name for name in peaks if all(_seen(scans.rounds, name))]
    return Findings(
        [*compare("one Spark transaction", writes, peaks), *compare("one Spark scan", scans, used)],
        [],
        f"{ROWS_ARE} {usual:,} and {10 * usual:,} rows are computed as they are written to "
        f"{spark_rows.PARTITIONS} keyed partitions, and `store.read` scans them into a checksum. "
        f"{PROCESSES_ARE} A worker's is that of the largest. The JVM is driver and executor at "
        "once, and its collector decides how much of a 4 GB heap to use.",
    )


def _seen(rounds: dict[str, list[Measures]], name: str) -> list[bool]:
    return [measures[name] > 0 for each in rounds.values() for measures in each]


@cache
def _session() -> SparkSession:
    """Return this process's session, which lasts as long as it does."""
    stack = ExitStack()
    # A pool's process leaves without running what atexit holds.
    Finalize(None, stack.close, exitpriority=0)
    return stack.enter_context(spark_rows.session(delta=False))


@cache
def _expected(rows: int) -> Digest:
    return digest(spark_rows.rows(_session(), 0, rows))


def _write(folder: Path, rows: int) -> Measures:
    spark = _session()
    shutil.rmtree(folder, ignore_errors=True)
    store = spark_rows.create_topic(folder, spark)
    measures, _ = _watched(partial(spark_rows.write, store, spark_rows.rows(spark, 0, rows)))
    check("the topic", digest(Store(folder).read(spark, TOPIC)), _expected(rows))
    return measures


def _scan(folder: Path, rows: int) -> Measures:
    spark = _session()
    measures, found = _watched(lambda: digest(Store(folder).read(spark, TOPIC)))
    check("the scan", found, _expected(rows))
    return measures


def _watched(work: Callable[[], T]) -> tuple[Measures, T]:
    """Time some work, and note peaks meanwhile too, as a worker may not outlive its task."""
    peaks, is_done = {WORKER: 0.0, JVM: 0.0}, threading.Event()

    def look() -> None:
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                if child.name() == "java":
                    peaks[JVM] = max(peaks[JVM], peak_megabytes(child.pid))
                elif any(part.startswith("pyspark.") for part in child.cmdline()):
                    peaks[WORKER] = max(peaks[WORKER], peak_megabytes(child.pid))

    def watch() -> None:
        while not is_done.wait(0.25):
            look()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, value = timed(work)
    finally:
        is_done.set()
        watcher.join()
    look()
    return peaks | {"s": seconds, DRIVER: peak_megabytes()}, value
