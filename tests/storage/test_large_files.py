"""A task's records that outgrow its buffer go into few files, which say what a small one would."""

import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import txstore
from txstore.records.casts import conform
from txstore.storage.backends import transfers
from txstore.storage.files import copying, large_files, staging
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.files.scanner import Query, read_all

SCHEMA = pa.schema([("id", pa.int64()), ("note", pa.string()), ("score", pa.float64())])


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    monkeypatch.setattr(staging, "BUFFER_TABLES", 2)


def files_of(store, **options):
    store.create_topic("t", SCHEMA, key="id", **options)
    client = store._client
    return TopicFiles(client.storage, client.logs.topic("t").refresh().head.settings)


def batches(topic_files, count, tombstones_in=()):
    chance, settings = random.Random(count), topic_files.settings
    for number in range(count):
        ids = range(50 * number, 50 * number + 50)
        columns = {
            "id": ids,
            "note": pa.array([f"n{n}" if number else None for n in ids], pa.string()),
            "score": [chance.uniform(-1, 1) for _ in ids],
        }
        if number in tombstones_in:
            columns["_tombstone"] = [n % 5 == 0 for n in ids]
        yield conform(pa.table(columns), settings.columns, staging.compaction_key(settings))


def content(topic_files, files):
    query = Query(topic_files.settings, (*SCHEMA.names, "_partition", "_tombstone"))
    ordered = sorted(files, key=lambda file: file.partition)
    return read_all(topic_files.storage, copying.whole(query, ordered), query)


def staged_at_once(topic_files, tables):
    stager = staging.Stager(topic_files, 0)
    stager.add([staging.joined(list(tables))])
    return stager.files()


@pytest.mark.parametrize("count", [1, 2, 9])
def test_each_partition_gets_one_file_as_if_all_had_fitted_the_buffer(location, count):
    store = txstore.Store(location.url, create=True, storage_options=location.storage_options)
    topic_files = files_of(store, partitions=3)

    files, _ = large_files.stage_large(topic_files, batches(topic_files, count), None, 0)

    expected = staged_at_once(topic_files, batches(topic_files, count))
    assert content(topic_files, files) == content(topic_files, expected)
    assert [(f.partition, f.rows, f.end, f.statistics) for f in files] == [
        (f.partition, f.rows, f.end, f.statistics) for f in expected
    ]
    assert [f.size for f in files] == [
        len(store._client.storage.get(topic_files.key(f))) for f in files
    ]


@pytest.mark.parametrize(
    ("limits", "tombstones_in", "file_count"),
    [
        ({"TARGET_ROWS": 90}, (), 4),
        ({"TARGET_BYTES": 1}, (), 8),
        ({"OPEN_FILES": 1}, (), 1 + 4),
        ({}, (2,), 6),
    ],
)
def test_a_file_ends_at_a_limit_or_where_tombstones_come_or_go(
    store, monkeypatch, limits, tombstones_in, file_count
):
    topic_files = files_of(store, partitions=2, cleanup="compact")
    for name, value in limits.items():
        monkeypatch.setattr(large_files, name, value)
    tables = list(batches(topic_files, 8, tombstones_in))

    files, _ = large_files.stage_large(topic_files, tables, None, 0)

    assert content(topic_files, files) == content(topic_files, staged_at_once(topic_files, tables))
    assert len(files) == file_count
    assert sum(file.tombstones for file in files) == 10 * len(tombstones_in)


def test_ignored_tombstones_are_reported(store):
    topic_files = files_of(store)

    files, has_ignored = large_files.stage_large(topic_files, batches(topic_files, 6, [4]), None, 0)

    assert (has_ignored, [(file.rows, file.tombstones) for file in files]) == (True, [(300, 0)])


def test_a_refused_batch_leaves_no_file(store):
    topic_files = files_of(store, partitions=2)

    def tables():
        yield from batches(topic_files, 6)
        raise txstore.SchemaError("no good")

    with pytest.raises(txstore.SchemaError, match="no good"):
        large_files.stage_large(topic_files, tables(), None, 0)

    assert list(Path(store.url).glob("topics/t/[0-9]/*")) == []


def test_a_failing_disk_is_raised_and_leaves_no_file(store, monkeypatch):
    topic_files = files_of(store, partitions=2)
    written = []

    def write(_file, data):
        written.append(len(data))
        if sum(written) > 3000:
            raise txstore.StorageError("the disk is full")

    monkeypatch.setattr("txstore.storage.backends.local._TempFile.write", write)

    with pytest.raises(txstore.StorageError, match="the disk is full"):
        large_files.stage_large(topic_files, batches(topic_files, 9), None, 0)

    assert list(Path(store.url).glob("topics/t/[0-9]/*")) == []


@pytest.mark.minio
def test_a_file_is_uploaded_in_parts_and_copied_a_row_group_at_a_time(minio, monkeypatch):
    monkeypatch.setattr(transfers, "PART_BYTES", 5 * 2**20)
    url, options = minio.location()
    topic_files = files_of(txstore.Store(url, create=True, storage_options=options))
    notes = [random.Random(n).randbytes(2**20).hex() for n in range(5)]
    rows = (pa.table({"id": [n], "note": [note]}) for n, note in enumerate(notes))
    tables = (conform(table, topic_files.settings.columns) for table in rows)

    [file], _ = large_files.stage_large(topic_files, tables, None, 0)
    copy = copying.duplicate(topic_files, file)

    assert content(topic_files, [copy])["note"].to_pylist() == notes
    data = topic_files.storage.get(topic_files.key(copy))
    assert (len(data), pq.read_metadata(pa.BufferReader(data)).num_row_groups) == (copy.size, 3)
