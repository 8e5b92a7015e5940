"""Small commits, one after another."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean

import pyarrow as pa
from deltalake import DeltaTable, WriterProperties, write_deltalake

from benchmarks.harness import Measures, Run, check, folder_in, scratch, timed
from benchmarks.records import CODEC, SCHEMA, digest, digest_all, records
from benchmarks.results import Findings, Row, at_most
from txstore import Producer, Store

TOPICS = ("debits", "credits")
ROWS = 100
DELTALAKE = "two deltalake appends"

Commit = dict[str, pa.Table]
"""The records for each topic."""


def commits_to(topics: Sequence[str], count: int) -> list[Commit]:
    return [
        {
            topic: records((number * len(topics) + at) * ROWS, ROWS)
            for at, topic in enumerate(topics)
        }
        for number in range(count)
    ]


def create_topics(store: Store, commits: Sequence[Commit]) -> None:
    for topic in commits[0]:
        store.create_topic(topic, SCHEMA, compression=CODEC)


def commit(producer: Producer, tables: Commit) -> None:
    with producer.transaction() as transaction:
        for topic, table in tables.items():
            transaction.write(topic, table)


def check_topics(store: Store, commits: Sequence[Commit]) -> None:
    for topic in commits[0]:
        expected = digest_all(tables[topic] for tables in commits)
        check(f"topic {topic}", digest(store.read_arrow(topic)), expected)


def run_two_topics(run: Run) -> Findings:
    commits = commits_to(TOPICS, 1 + run.size(64, 4))
    with scratch() as parent:
        trials = {"txstore": _txstore, DELTALAKE: _deltalake}
        samples = run.interleave(
            {name: partial(trial, commits, parent) for name, trial in trials.items()}, rounds=12
        )
    ours, theirs = (samples.series(name, "ms") for name in samples.rounds)
    work = "A commit of 100 rows to each of two topics"
    return Findings(
        [Row(work, ours, theirs, "no", at_most(0.4, "≤ 0.4 of the time"))],
        [],
        f"The mean of {len(commits) - 1} commits of 1 KB records, each waited for, after one that "
        "is not timed. Both start every round afresh, which is deltalake's best case, as its "
        "appends slow down with a table's age. Its tables stay open between appends, and its two "
        "appends are not atomic together.",
    )


def _txstore(commits: Sequence[Commit], parent: Path) -> Measures:
    folder = folder_in(parent)
    store = Store(folder, create=True)
    create_topics(store, commits)
    with store.producer("bench") as producer:
        seconds = [timed(partial(commit, producer, tables))[0] for tables in commits]
    check_topics(Store(folder), commits)
    return {"ms": 1000 * mean(seconds[1:])}


def _deltalake(commits: Sequence[Commit], parent: Path) -> Measures:
    properties = WriterProperties(compression="SNAPPY")
    folder = folder_in(parent)
    opened = {topic: DeltaTable.create(folder / topic, SCHEMA) for topic in TOPICS}

    def append(tables: Commit) -> None:
        for topic, table in tables.items():
            write_deltalake(opened[topic], table, mode="append", writer_properties=properties)

    seconds = [timed(partial(append, tables))[0] for tables in commits]
    for topic in TOPICS:
        found = digest(DeltaTable(folder / topic).to_pyarrow_table())
        check(f"Delta table {topic}", found, digest_all(tables[topic] for tables in commits))
    return {"ms": 1000 * mean(seconds[1:])}
