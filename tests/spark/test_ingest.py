"""The ingest job loads a file exactly, or names it and the cause and loads nothing."""

import gzip
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_jobs import ingest, read_committed
from tests.records.extremes import FLAT, exactly, extremes
from tests.spark.agreement import commit, flushed

PAYMENTS = pa.schema([("id", pa.int32()), ("name", pa.string()), ("amount", pa.decimal128(9, 2))])
CLEAN = 'id,name,amount\n1,Zoë,12.5\n2,"Bo, ""Jr"" \\",\n'
ROWS = [
    {"id": 1, "name": "Zoë", "amount": Decimal("12.50")},
    {"id": 2, "name": 'Bo, "Jr" \\', "amount": None},
]


@pytest.fixture
def run(spark, store, tmp_path, capsys):
    """Write files, give them to the job, and return its exit code and what it printed."""

    def run(files, *options):
        inputs = []
        for target, content in files.items():
            topic, name = target.split("=", 1)
            path = tmp_path / name
            if content is not None:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            inputs.append(f"{topic}={path}")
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
        "orders=orders.csv": (
            "id,zip,big,exact,ratio,ok,day,at,wall,none\n"
            "1,01234,9007199254740993,0.1234567890123456789,1e3,TRUE,2024-01-31,"
            "2024-01-31 15:30+05:30,2024-03-10T02:30:00,NA\n"
            "2,90210,99999999999999999999,1,NA,false,2024-02-29,"
            "2024-01-31T05:00:00.000001-0500,2024-03-10T02:30:00,\n"
        ),
        "notes=notes.jsonl": '{"id":1,"code":"007","in":{"tags":["a"],"n":2}}\n\n{"id":2}',
    }
    options = ["--null", "NA", "--key", "orders=ID", "--partitions", "orders=3", "--once", "day 1"]

    code, printed = run(files, *options, "--tag", "run=7")

    assert code == 0, printed
    assert 'orders: 2 records\nnotes: 2 records\nCommitted transaction 1 of "ingest"' in printed
    assert store.read_arrow("orders").sort_by("id").to_pydict() == {
        "id": [1, 2],
        "zip": ["01234", "90210"],
        "big": [2**53 + 1, 10**20 - 1],
        "exact": [Decimal("0.1234567890123456789"), 1],
        "ratio": [1000.0, None],
        "ok": [True, False],
        "day": [date(2024, 1, 31), date(2024, 2, 29)],
        "at": [datetime(2024, 1, 31, 10, 0, 0, micros, UTC) for micros in (0, 1)],
        "wall": [datetime.fromisoformat("2024-03-10T02:30")] * 2,
        "none": [None, None],
    }
    assert store.read_arrow("notes").to_pylist() == [
        {"code": "007", "id": 1, "in": {"n": 2, "tags": ["a"]}},
        {"code": None, "id": 2, "in": None},
    ]
    assert store.describe("orders").num_rows == 3
    assert [("run", "7")] in store.history()["tags"].to_pylist()
    history = store.history()
    assert run(files, *options) == (
        0,
        '"ingest" has already committed "day 1". Nothing was loaded.\n',
    )
    assert store.history().equals(history)


def test_the_usual_spellings_of_a_file_give_the_same_records(run, payments):
    files = {
        "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "MAC.CSV": CLEAN.replace("\n", "\r"),
        "blank rows.csv": "\n" + CLEAN.replace("\n1", "\n\n  \n,,\n1") + ",,\n\n",
        "order.tsv": 'AMOUNT \tName\tID\n1.25e1\tZoë\t1.0\n\t"Bo, ""Jr"" \\"\t 2',
        "[a]{b,c}*?%20.csv": CLEAN,
        "packed.csv.gz": gzip.compress(CLEAN.encode()),
        "bom.jsonl": '\ufeff{"ID":1,"name":"Zo\\u00eb","amount":12.5}\r\n'
        '{"name":"Bo, \\"Jr\\" \\\\","ID":"2"}',
    }

    code, printed = run({f"payments={name}": content for name, content in files.items()})

    assert code == 0, printed
    assert payments() == ROWS * len(files)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
        (
            'id; name; amount\n1; Zoë ; 12,5\n2; "Bo, ""Jr"" \\"; €\n'.encode("cp1252"),
            ["--encoding=windows-1252", "--separator=;", "--decimal-comma", "--trim", "--null=€"],
        ),
    ],
    ids=["utf-16", "a spreadsheet's"],
)
def test_other_spellings_are_read_with_their_options(run, payments, content, options):
    code, printed = run({"payments=in.csv": content}, *options)

    assert code == 0, printed
    assert payments() == ROWS


def test_line_ends_in_quotes_stay_in_the_value(run, payments):
    files = {
        "payments=a.csv": 'id,amount,name\r\n1,,"a\nb"\r\n2,,c\r\n',
        "payments=b.csv": 'id,amount,name\n3,,"a\n\nb"\n4,,c\r\n5,,""\n',
    }

    assert run(files)[0] == 0
    assert [row["name"] for row in payments()] == ["a\nb", "c", "a\n\nb", "c", ""]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("x.csv", "id;name;amount\n1;a;2\n", "--separator ';'"),
        ("x.csv", "id\n1\n", 'has 1 of the topic\'s 3 columns, and lacks "name"'),
        ("x.csv", "Report for May\n\n" + CLEAN, "line 3 has 3 values, but the header has 1"),
        ("x.csv", "Report,,\n" + CLEAN, "column 2 of the header has no name"),
        ("x.csv", CLEAN + "3,c\n", "line 4 has 2 values"),
        ("x.csv", CLEAN + "3,c,1,5\n", "line 4 has 4 values"),
        ("x.csv", CLEAN + '3,"c,1\n4,d,1\n', "the quotes are wrong at line 5"),
        ("x.csv", "id,name,NAME\n1,a,b\n", 'the column "name" twice'),
        ("x.csv", "id, name, amount\n1, a, 2\n", "--trim"),
        ("x.csv", "id,name,amount,extra\n1,a,2,3\n", 'column "extra" is not in the schema'),
        ("x.csv", CLEAN.encode("cp1252"), "it is not utf-8 text"),
        ("x.csv", CLEAN.encode("utf-16-le").replace(b"\xeb", b"e"), "--encoding"),
        ("x.csv", "", "it is empty"),
        ("x.csv", CLEAN + "3,c,1.005\n", 'decimal(9,2), which cannot hold "1.005"'),
        ("x.csv", CLEAN + '3,c,"1,50"\n', 'cannot hold "1,50"'),
        ("x.csv", CLEAN + "2147483648,c,1\n", 'int, which cannot hold "2147483648"'),
        ("x.jsonl", '{"id":1}\n{"id":2', "line 2 is not a JSON record"),
        ("x.jsonl", '{"id":1}{"id":2}\n', "line 1 is not a JSON record"),
        ("x.jsonl", '[{"id":1}]\n', "it is not an object"),
        ("x.jsonl", '{"id":1,"id":2}\n', "the same key twice"),
        ("x.jsonl", '{"name":"\\ud83d"}\n', "surrogates not allowed"),
        ("x.jsonl", '{"id":1}\n{"idd":2}\n', 'column "idd" is not in the schema'),
        ("x.jsonl", '{"id":1.5}\n', 'cannot hold "1.5"'),
        ("x.parquet", "id\n1\n", "not a Parquet file"),
        ("x.xlsx", CLEAN, "--format"),
        ("_x.csv", CLEAN, "Rename it"),
        ("x.csv", None, "There is no file"),
    ],
    ids=lambda value: None if isinstance(value, str) and "\n" not in value else "",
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
    assert 'bad.csv: column "id" is int, which cannot hold "x"' in printed
    assert store.topics() == ["payments"]
    assert store.read_arrow("payments", isolation="read_uncommitted").num_rows == 0


@pytest.mark.parametrize(
    ("values", "example"),
    [
        (["01/02/2024", "03/04/2024"], "01/02/2024"),
        (['"1,5"', "2"], "1,5"),
        (["1", "2", "n/a"], "n/a"),
        (["2024-01-31T10:00:00Z", "2024-01-31T11:00:00Z", "2024-01-31T12:00:00"], "T12:00:00"),
    ],
)
def test_a_new_column_of_doubtful_type_is_refused(run, store, values, example):
    code, printed = run({"new=x.csv": "\n".join(["value", *values])})

    assert code == 1
    assert 'x.csv: column "value" has "' in printed
    assert f'{example}"' in printed
    assert store.topics() == []


def test_options_settle_a_doubtful_type(run, store):
    options = ["--date-format", "dd/MM/yyyy", "--type", "size=string"]

    assert run({"new=x.csv": "day,size\n01/02/2024,1\n03/04/2024,XL\n"}, *options)[0] == 0
    assert store.read_arrow("new").to_pydict() == {
        "day": [date(2024, 2, 1), date(2024, 4, 3)],
        "size": ["1", "XL"],
    }


def test_a_time_without_a_zone_is_not_taken_for_an_instant(run, store):
    store.create_topic("t", [("at", pa.timestamp("us", "UTC"))])

    code, printed = run({"t=x.csv": "at\n2024-01-31T10:00:00\n"})

    assert code == 1
    assert "Write it with its zone" in printed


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
