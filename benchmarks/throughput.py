"""A stream of 1 KB records, committed every 100 ms."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.harness import Measures, Run, check, scratch, timed
from benchmarks.records import (
    CODEC,
    RECORD_BYTES,
    SCHEMA,
    Digest,
    batches,
    digest,
    digest_all,
)
from benchmarks.results import Findings, Row, at_least
from txstore import Store

T = TypeVar("T")

TOPIC = "events"
INTERVAL_SECONDS = 0.1
RATE = "MB/s"
TRANSACTIONS, PLAIN, PYARROW = "txstore", "txstore's plain producer", "pyarrow, bare Parquet"
PACING = (
    "Each producer writes to one partition as fast as it can, and commits or flushes 100 ms "
    "after the previous such call returned. The clock stops when the last record is acknowledged."
)


def intervals(items: Sequence[T]) -> Iterator[Iterator[T]]:
    """Split items into the runs that their taker gets through in 100 ms each."""
    taken = 0

    def interval() -> Iterator[T]:
        nonlocal taken
        deadline = time.perf_counter() + INTERVAL_SECONDS
        while taken < len(items) and time.perf_counter() < deadline:
            taken += 1
            yield items[taken - 1]

    while taken < len(items):
        yield interval()


def rate_of(expected: Digest, seconds: float, commits: int) -> Measures:
    return {
        RATE: expected.rows * RECORD_BYTES / 1e6 / seconds,
        "time between commits": 1000 * seconds / commits,
    }


def write_batch(writer: Any, batch: pa.Table) -> None:
    writer.write(TOPIC, batch)


def in_transactions(
    store: Store, items: Sequence[T], put: Callable[[Any, T], None] = write_batch
) -> tuple[float, int]:
    """Return the seconds and the commits that it takes to write some items."""
    with store.producer("bench") as producer:
        start, futures = time.perf_counter(), []
        for interval in intervals(items):
            transaction = producer.transaction()
            for item in interval:
                put(transaction, item)
            futures.append(transaction.commit_async())
        for future in futures:
            future.result()
        return time.perf_counter() - start, len(futures)


def without_transactions(store: Store, items: Sequence[pa.Table]) -> tuple[float, int]:
    with store.producer() as producer:
        start, flushes = time.perf_counter(), 0
        for interval in intervals(items):
            for batch in interval:
                write_batch(producer, batch)
            producer.flush()
            flushes += 1
        return time.perf_counter() - start, flushes


def stream_to(
    store: Store, reader: Store, produce: Callable[[Store], tuple[float, int]], expected: Digest
) -> Measures:
    """Time a producer on a new topic, and check through another client what it wrote."""
    store.create_topic(TOPIC, SCHEMA, compression=CODEC)
    measures = rate_of(expected, *produce(store))
    check("the topic", digest(reader.scan(TOPIC)), expected)
    return measures | {
        "records per file": expected.rows / reader.describe(TOPIC)["files"][0].as_py()
    }


def stream_locally(produce: Callable[[Store], tuple[float, int]], expected: Digest) -> Measures:
    with scratch() as folder:
        measures = stream_to(Store(folder, create=True), Store(folder), produce, expected)
        return measures | _stored(folder, expected)


def run_batches(run: Run) -> Findings:
    data = list(batches(run.size(500_000, 10_000)))
    expected = digest_all(data)
    file_rows = []

    def transactions() -> Measures:
        measures = stream_locally(partial(in_transactions, items=data), expected)
        file_rows.append(round(measures["records per file"]))
        return measures

    samples = run.interleave(
        {
            TRANSACTIONS: transactions,
            PLAIN: partial(stream_locally, partial(without_transactions, items=data), expected),
            PYARROW: lambda: _bare_parquet(pa.concat_tables(data), file_rows[-1], expected),
        },
        rounds=18,
    )
    work, ours = "Arrow batches of 1 KB records", samples.series(TRANSACTIONS, RATE)
    plain = at_least(0.98, "≥ 0.98 of its throughput")
    return Findings(
        [
            Row(work, ours, samples.series(PLAIN, RATE), "yes", plain),
            Row(work, ours, samples.series(PYARROW, RATE), "yes", at_least(0.9, "≥ 0.9")),
        ],
        [
            *(samples.figure(name, "time between commits", "ms") for name in (TRANSACTIONS, PLAIN)),
            *(samples.figure(name, "records per file") for name in samples.rounds),
            *(samples.figure(name, "size on disk", "% of raw") for name in (TRANSACTIONS, PYARROW)),
        ],
        f"{expected.rows:,} records in batches of 1 MB. {PACING} Transactions use `commit_async`, "
        "while the plain producer waits for each flush. pyarrow writes files of txstore's mean "
        "size on a thread per core, with no checksums and a dictionary only for the account, and "
        "syncs each file and its folder.",
    )


def _bare_parquet(table: pa.Table, file_rows: int, expected: Digest) -> Measures:
    with scratch() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def write(first: int) -> None:
            path = folder / f"{first}.parquet"
            part = table.slice(first, file_rows)
            pq.write_table(part, path, compression=CODEC, use_dictionary=["account"])
            _sync(path)
            _sync(folder)

        seconds, files = timed(lambda: list(pool.map(write, range(0, table.num_rows, file_rows))))
        check("pyarrow's files", digest(ds.dataset(folder).scanner().to_reader()), expected)
        sizes = {"records per file": expected.rows / len(files)} | _stored(folder, expected)
        return rate_of(expected, seconds, len(files)) | sizes


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stored(folder: Path, expected: Digest) -> Measures:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return {"size on disk": 100 * size / (expected.rows * RECORD_BYTES)}
