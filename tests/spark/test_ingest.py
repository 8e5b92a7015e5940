"""The ingest job loads a file exactly, or names it and the cause and loads nothing."""

from dataclasses import fields
from inspect import signature
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_jobs import ingest, read_committed
from tests.cli import files as samples
from tests.cli.files import CLEAN, PAYMENTS, ROWS, save
from tests.records.extremes import FLAT, exactly, extremes
from tests.spark.agreement import commit, flushed
from txstore import cli
from txstore.cli.produce import produce
from txstore.formats.options import FileOptions


@pytest.fixture
def run(spark, store, tmp_path, capsys):
    """Write files, give them to the job, and return its exit code and what it printed."""

    def run(files, *options):
        inputs = []
        for target, content in files.items():
            topic, name = target.split("=", 1)
            if content is not None:
                save(tmp_path, name, content)
            inputs.append(f"{topic}={tmp_path / name}")
        code = ingest.main(["--store", store.url, *inputs, *options])
        printed = capsys.readouterr()
        return code, printed.err if code else printed.out

    return run


@pytest.fixture
def payments(store):
    store.create_topic("payments", PAYMENTS)
    return lambda: store.read_arrow("payments").to_pylist()


def test_files_become_new_topics_in_one_transaction_and_only_once(run, store):
    files = {
        "orders=a.csv": "id,n\n1,NA\n",
        "orders=b.csv": "n,id\n0.5,2\n",
        "notes=c.json": '{"a":1}',
    }
    options = ["--null", "NA", "--key", "orders=ID", "--partitions", "orders=3", "--once", "day 1"]

    code, printed = run(files, *options, "--tag", "run=7")

    assert code == 0, printed
    assert 'orders: 2 records\nnotes: 1 records\nCommitted transaction 1 of "ingest"' in printed
    assert store.read_arrow("orders").sort_by("id").to_pydict() == {"id": [1, 2], "n": [None, 0.5]}
    assert store.read_arrow("notes").to_pylist() == [{"a": 1}]
    assert store.describe("orders").num_rows == 3
    assert [("run", "7")] in store.history()["tags"].to_pylist()
    history = store.history()
    assert run(files, *options) == (
        0,
        '"ingest" has already committed "day 1". Nothing was loaded.\n',
    )
    assert store.history().equals(history)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--key=t=id", "key=['id']"),
        ("--partitions=t=2", "partitions=2"),
        ("--type=ID=string", "id"),
    ],
)
def test_a_topic_that_is_not_as_asked_for_is_refused(run, store, option, message):
    store.create_topic("t", pa.schema([("id", pa.int64())]))

    code, printed = run({"t=a.csv": "id\n1\n"}, option)

    assert (code, store.read_arrow("t").num_rows) == (1, 0)
    assert 'Topic "t" exists' in printed
    assert message in printed


@pytest.mark.parametrize("name", samples.NEW_TOPICS)
def test_a_file_gives_the_same_topic_as_with_produce(run, store, tmp_path, name):
    content, options, expected = samples.NEW_TOPICS[name]

    code, printed = run({f"ingested={name}": content}, *options)
    cli.run(["produce", store.url, "produced", str(tmp_path / name), "--create", *options])

    assert code == 0, printed
    assert store.read_arrow("ingested") == store.read_arrow("produced") == pa.table(expected)


def test_the_options_and_their_defaults_are_those_of_produce():
    parsed = ingest.parser().parse_args(["--store", "lake", "topic=file"])
    parameters = signature(produce).parameters

    for field in fields(FileOptions):
        assert getattr(parsed, field.name) == parameters[field.name].default == field.default


def test_the_usual_spellings_of_a_file_give_the_same_records(run, payments):
    files = samples.SAME_WITHOUT_OPTIONS

    code, printed = run({f"payments={name}": content for name, content in files.items()})

    assert code == 0, printed
    assert payments() == ROWS * len(files)


@pytest.mark.parametrize("case", samples.SAME_WITH_OPTIONS)
def test_other_spellings_are_read_with_their_options(run, payments, case):
    content, options = samples.SAME_WITH_OPTIONS[case]

    code, printed = run({"payments=in.csv": content}, *options)

    assert code == 0, printed
    assert payments() == ROWS


def test_line_ends_in_quotes_stay_in_the_value(run, payments):
    files = {
        "payments=a.csv": 'id,amount,name\r\n1,,"a\nb"\r\n2,,c\r\n',
        "payments=b.csv": 'id,amount,name\n3,,"a\n\nb"\n4,,c\n5,,""\n',
    }

    assert run(files)[0] == 0
    assert [row["name"] for row in payments()] == ["a\nb", "c", "a\n\nb", "c", ""]


def test_only_the_first_split_of_a_file_loses_its_header(run, payments, spark):
    spark.conf.set("spark.sql.files.maxPartitionBytes", "100")
    try:
        content = "id,name,amount\n" + "".join(f"{at},name,1\n" for at in range(30))
        assert run({"payments=a.csv": content, "payments=b.csv": content})[0] == 0
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")

    assert [row["id"] for row in payments()] == [*range(30)] * 2


# The strict reading is that of `txstore produce`, whose tests go through every case.
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *samples.REFUSED[::4],
        ("x.jsonl", '{"id":1}\n{"ID":2}\n', 'column "id" is given twice'),
        ("x.csv", 'id,amount,name\n3,,"a\nb"\n4,,c\r\n', "rows end in more than one"),
        ("_x.csv", CLEAN, "Rename it"),
        ("x.csv", None, "There is no file"),
    ],
    ids=samples.short,
)
def test_a_file_that_would_be_misread_is_refused_by_name(run, payments, name, content, cause):
    code, printed = run({f"payments={name}": content})

    assert code == 1
    assert name in printed
    assert cause in printed
    assert printed.count("\n") == 1
    assert payments() == []


def test_one_bad_value_leaves_no_record_and_no_new_topic(run, store, payments):
    files = {"new=new.csv": CLEAN, "payments=good.csv": CLEAN, "payments=bad.csv": CLEAN + "x,y,1"}

    code, printed = run(files)

    assert code == 1
    assert "bad.csv: line 4, column \"id\": 'x' is not a number" in printed
    assert store.topics() == ["payments"]
    assert store.read_arrow("payments", isolation="read_uncommitted").num_rows == 0


def test_a_doubtful_type_is_refused_in_the_file_that_raises_the_doubt(run, store):
    code, printed = run({"new=a.csv": "value\n1\n2\n", "new=b.csv": "value\nn/a\n"})

    assert code == 1
    assert "b.csv: line 2, column \"value\": 'n/a' is not a number" in printed
    assert store.topics() == []


def test_parquet_keeps_its_types(run, store, tmp_path):
    pq.write_table(extremes(), tmp_path / "all.parquet")

    assert run({"all=all.parquet": None})[0] == 0
    assert exactly(store.read_arrow("all")) == exactly(extremes())


@pytest.mark.parametrize("kind", ["csv", "json"])
def test_an_export_has_only_committed_records_and_loads_back_equal(run, store, tmp_path, kind):
    nested = ["list", "struct", "map", "deep"] if kind == "json" else []
    table = extremes().select(["row", *(name for name in FLAT if name != "binary"), *nested])
    for topic in ("original", "copy"):
        store.create_topic(topic, table.schema)
    producer = store.producer("writer")
    commit(producer, "original", table)
    flushed(producer, "original", table).abort()
    export = ["--store", store.url, "original", "--output", f"{tmp_path}/out", "--format", kind]

    assert read_committed.main(export) == 0
    code, printed = run({"copy=out": None})

    assert code == 0, printed
    assert exactly(store.read_arrow("copy")) == exactly(table)
    files = sorted(Path(tmp_path, "out").iterdir())
    assert read_committed.main(export) == 1
    assert sorted(Path(tmp_path, "out").iterdir()) == files
