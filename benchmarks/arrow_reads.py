"""Reading a whole topic into Arrow."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.dataset as ds

from benchmarks.harness import Measures, Run, check, scratch, timed
from benchmarks.records import CODEC, SCHEMA, digest, digest_all, records
from benchmarks.results import Findings, Row, at_most
from txstore import Store

TOPIC = "events"
PARTITIONS = 8
COMMITTED, UNCOMMITTED, DATASET = "read_committed", "read_uncommitted", "pyarrow's dataset"


def run_read_arrow(run: Run) -> Findings:
    count, rows = run.size((80, 5000), (8, 500))
    tables = [records(number * rows, rows) for number in range(count)]
    expected = digest_all(tables)

    def trial(name: str, read: Callable[[], pa.Table]) -> Measures:
        seconds, table = timed(read)
        check(name, digest(table), expected)
        return {"ms": 1000 * seconds}

    with scratch() as folder:
        store = Store(folder, create=True)
        store.create_topic(TOPIC, SCHEMA, partitions=PARTITIONS, compression=CODEC)
        with store.producer("bench") as producer:
            for number, table in enumerate(tables):
                with producer.transaction() as transaction:
                    transaction.write(TOPIC, table, partition=number % PARTITIONS)
        files = sorted(map(str, folder.glob(f"topics/{TOPIC}/[0-9]*/*.parquet")))
        reads = {
            COMMITTED: lambda: Store(folder).read_arrow(TOPIC),
            UNCOMMITTED: lambda: Store(folder).read_arrow(TOPIC, isolation="read_uncommitted"),
            DATASET: lambda: ds.dataset(files, SCHEMA).to_table(),
        }
        trials = {name: partial(trial, name, read) for name, read in reads.items()}
        samples = run.interleave(trials, rounds=36)
    ours, uncommitted, dataset = (samples.series(name, "ms") for name in reads)
    isolation = "`read_arrow`, read_committed, nothing aborted"
    return Findings(
        [
            Row("`read_arrow`", ours, dataset, "only reads", at_most(1.05, "≤ 1.05 of the time")),
            Row(isolation, ours, uncommitted, "only reads", at_most(1.02, "≤ 1.02 of the time")),
        ],
        [],
        f"{expected.rows:,} records of 1 KB in {len(files)} files, from the page cache. txstore "
        "opens the store each time and verifies checksums. pyarrow is handed the same files and "
        "their schema, uses every core, and verifies nothing.",
    )
