"""Many writers of one topic on S3, against the released commit and against deltalake."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from deltalake import DeltaTable

from benchmarks.against_release import RELEASED
from benchmarks.contention import RATE, ROWS
from benchmarks.harness import Measures, Run, check
from benchmarks.results import Findings, Row, at_least
from benchmarks.s3 import SETTING, Bucket, slow_bucket
from tests.support.released import Interpreter, Release, installed_release
from tests.support.s3 import KEY, REGION, SECRET
from tests.support.tools import ROOT
from txstore import Store

# The same text runs on both releases. Each writer is made ready first, and all begin at one moment.
_PROGRAM = """
import time
from concurrent.futures import ThreadPoolExecutor
import pyarrow as pa

def records(first):
    return pa.table({"id": range(first, first + rows), "text": ["x" * 1000] * rows})

def create(url, options):
    txstore.Store(url, create=True, storage_options=options).create_topic("t", records(0).schema)

def producer(store, index):
    started = store.producer(f"bench-{index}")

    def commit(table):
        with started.transaction() as transaction:
            transaction.write("t", table)

    return commit, started.close

def producers(url, options, indexes):
    store = txstore.Store(url, storage_options=options)
    store.schema("t")
    with ThreadPoolExecutor(len(indexes)) as pool:
        writers[:] = pool.map(lambda index: (index, *producer(store, index)), indexes)

def create_delta(url, options):
    from deltalake import DeltaTable
    DeltaTable.create(url, records(0).schema, storage_options=options)

def delta_writers(url, options, indexes):
    from deltalake import CommitProperties, DeltaTable, write_deltalake
    table = DeltaTable(url, storage_options=options)
    retries = CommitProperties(max_commit_retries=1000)
    append = lambda data: write_deltalake(table, data, mode="append", commit_properties=retries)
    writers[:] = [(index, append, lambda: None) for index in indexes]

def write(writer, start, seconds):
    index, commit, close = writer
    time.sleep(max(0, start - time.time()))
    count = 0
    while time.time() < start + seconds:
        commit(records(index * 10**9 + count * rows))
        count += 1
    elapsed = time.time() - start
    close()
    return index, count, elapsed

def race(start, seconds):
    with ThreadPoolExecutor(len(writers)) as pool:
        return list(pool.map(lambda writer: write(writer, start, seconds), writers))

writers = []
"""
_SHARE = "% of an even share"


def run_s3_rivals(run: Run) -> Findings:
    processes, threads, seconds = run.size((16, 64, 15.0), (2, 8, 0.5))
    with slow_bucket() as bucket, installed_release() as release, ExitStack() as stack:

        def fleet(source: Release) -> list[Interpreter]:
            copies = [Release(source.source, source.packages) for _ in range(processes)]
            for each in copies:
                stack.callback(each.close)
            with ThreadPoolExecutor(processes) as pool:
                return list(pool.map(_started, copies))

        ours, theirs = fleet(Release(ROOT, ROOT)), fleet(release)
        many, shared = f"{processes} processes", f"{threads} threads"
        trials = {
            many: partial(_race, bucket, ours, 1),
            f"{many} of {RELEASED}": partial(_race, bucket, theirs, 1),
            f"{processes} deltalake writers": partial(_race, bucket, ours, 1, is_delta=True),
            shared: partial(_race, bucket, ours[:1], threads),
            f"one producer of {RELEASED}": partial(_race, bucket, theirs[:1], 1),
        }
        samples = run.interleave(
            {name: partial(trial, seconds=seconds) for name, trial in trials.items()},
            rounds=3,
            # Three of the contenders use every process and library between them.
            warm_up={name: partial(trials[name], seconds=0.01) for name in list(trials)[:3]},
        )
    new, old, delta, threaded, one = (samples.series(name, RATE) for name in trials)
    least = min(samples.of(many, "least share"))
    starved = [f"one got {least:.0f}{_SHARE}"] if least < 50 else []
    work = f"S3: {many}, one group, one topic"
    return Findings(
        [
            Row(work, new, old, "yes", at_least(2.5, "≥ 2.5 times, nobody starved"), starved),
            Row(work, new, delta, "yes", at_least(1, "≥ the same rate")),
            Row(f"S3: {shared} of one Store", threaded, one, "yes", at_least(15, "≥ 15 times")),
        ],
        [samples.figure(name, "least share", _SHARE) for name in list(trials)[:-1]],
        f"{SETTING} Each writer has its own id, commits {ROWS} records of 1 KB at a time for "
        f"{seconds:g} s, and then finishes the commit that it has begun. deltalake's writers "
        "append to one table, and retry until they win.",
    )


def _started(release: Release) -> Interpreter:
    interpreter = release.interpreter(rows=ROWS)
    interpreter.run(_PROGRAM)
    return interpreter


def _race(
    bucket: Bucket,
    fleet: Sequence[Interpreter],
    threads: int,
    *,
    seconds: float,
    is_delta: bool = False,
) -> Measures:
    url, delayed = bucket.server.location(via=bucket.proxy)
    direct = bucket.server.storage_options
    if is_delta:
        delayed, direct = map(_delta_options, (bucket.proxy.endpoint, bucket.server.endpoint))
    create, prepare = ("create_delta", "delta_writers") if is_delta else ("create", "producers")
    fleet[0].run(f"{create}(url, options)", url=url, options=direct)

    def make_ready(seat: int) -> None:
        indexes = list(range(seat * threads, (seat + 1) * threads))
        fleet[seat].run(f"{prepare}(url, options, at)", url=url, options=delayed, at=indexes)

    with ThreadPoolExecutor(len(fleet)) as pool:
        list(pool.map(make_ready, range(len(fleet))))
        start = time.time() + 0.1
        raced = pool.map(lambda each: each.run(f"race({start}, {seconds})"), fleet)
        tallies = [tally for own in raced for tally in own]
    table = (
        DeltaTable(url, storage_options=direct).to_pyarrow_table(columns=["id"])
        if is_delta
        else Store(url, storage_options=direct).read_arrow("t", columns=["id"])
    )
    expected = [index * 10**9 + at for index, count, _ in tallies for at in range(count * ROWS)]
    check("the ids are those committed", sorted(table["id"].to_pylist()) == expected, True)
    counts = [count for _, count, _ in tallies]
    return {
        RATE: sum(counts) / max(elapsed for _, _, elapsed in tallies),
        "least share": 100 * min(counts) * len(counts) / max(sum(counts), 1),
    }


def _delta_options(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_ALLOW_HTTP": "true",
    }
