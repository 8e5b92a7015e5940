"""Files as people save them, and what both `txstore produce` and ingest.py must make of them."""

import bz2
import gzip
import io
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

PAYMENTS = pa.schema([("id", pa.int32()), ("name", pa.string()), ("amount", pa.decimal128(9, 2))])
CLEAN = 'id,name,amount\n1,Zoë,1012.5\n2,"Bo, ""Jr"" \\",\n'
ROWS = [
    {"id": 1, "name": "Zoë", "amount": Decimal("1012.50")},
    {"id": 2, "name": 'Bo, "Jr" \\', "amount": None},
]
BODY = CLEAN.partition("\n")[2]

SAME_WITHOUT_OPTIONS = {
    "bom.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "MAC.CSV": CLEAN.replace("\n", "\r"),
    "blank rows.csv": "\n,,\n" + CLEAN.replace("\n1", "\n\n  \n,,\n1") + ",,\n\n",
    "empty column.csv": CLEAN.replace("\n", ",\n"),
    "order.tsv": 'AMOUNT \tName\tID\n1.0125e3\tZoë\t1.0\n\t"Bo, ""Jr"" \\"\t 2',
    "[a]{b,c}*?%20.csv": CLEAN,
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "packed.txt.bz2": bz2.compress(CLEAN.encode()),
    "bom.jsonl": '\ufeff{"ID":1,"name":"Zo\\u00eb","amount":1012.5}\r\n'
    '{"name":"Bo, \\"Jr\\" \\\\","ID":"2"}',
}
SAME_WITH_OPTIONS = {
    "utf-16": (CLEAN.encode("utf-16"), ["--encoding", "utf-16"]),
    "a spreadsheet's": (
        'id; name; amount\n1; Zoë ; 1.012,5\n2; "Bo, ""Jr"" \\"; €\n'.encode("cp1252"),
        [
            "--encoding=cp1252",
            "--separator=;",
            "--decimal=,",
            "--thousands=.",
            "--trim",
            "--null=€",
        ],
    ),
    "a title": ("Report for May\n\nBy us,,\n" + CLEAN, ["--skip-lines", "3"]),
    "no header": ("\ufeff" + BODY, ["--names", "id,name,amount"]),
    "no header, in utf-16": (BODY.encode("utf-16"), ["--names=id,name,amount", "--encoding=utf16"]),
}
REFUSED = [
    ("x.csv", "id;name;amount\n1;a;2\n", "--separator ';'"),
    ("x.csv", "id\n1\n", 'has 1 of the topic\'s 3 columns, and lacks "name"'),
    ("x.csv", "Report for May\n\n" + CLEAN, "--skip-lines"),
    ("x.csv", "Report,,\n" + CLEAN, "--skip-lines"),
    ("x.csv", BODY, "--names"),
    ("x.csv", CLEAN + CLEAN, "line 4 repeats the header"),
    ("x.csv", CLEAN + 'Total:,,"1,012.50"\n,,\n', "line 4, the last, looks like a row of totals"),
    ("x.csv", CLEAN + "3,c\n", "line 4 has 2 values"),
    ("x.csv", CLEAN + "3,c,1,5\n", "line 4 has 4 values"),
    ("x.csv", CLEAN + '3,"c,1\n4,d,1\n', "the quotes of the record at line 4"),
    ("x.csv", "id,name,NAME\n1,a,b\n", '"name" 2 times'),
    ("x.csv", "id, name, amount\n1, a, 2\n", "--trim"),
    ("x.csv", "id,name,amount,extra\n1,a,2,3\n", 'column "extra" is not in the schema'),
    ("x.csv", CLEAN.encode("cp1252"), "it is not utf-8 text"),
    ("x.csv", CLEAN.encode("utf-16-le").replace(b"\xeb", b"e"), "--encoding"),
    ("x.csv", "", "it is empty"),
    ("x.csv", CLEAN + "3,c,1.005\n", 'line 4: column "amount"'),
    ("x.csv", CLEAN + '3,c,"1,50"\n', "line 4, column \"amount\": '1,50' is not a number"),
    ("x.csv", CLEAN + "2147483648,c,1\n", 'line 4: column "id"'),
    ("x.csv.gz", gzip.compress(CLEAN.encode())[:-9], "it is not readable csv"),
    ("x.jsonl", '{"id":1}\n{"id":2', "line 2 is not a JSON record"),
    ("x.jsonl", '{"id":1}{"id":2}\n', "line 1 is not a JSON record"),
    ("x.jsonl", '[{"id":1}]\n', "it is not an object"),
    ("x.jsonl", '{"id":1,"id":2}\n', '"id" is in one object twice'),
    ("x.jsonl", '{"name":"\\ud83d"}\n', 'line 1: column "name"'),
    ("x.jsonl", '{"id":1}\n{"idd":2}\n', 'column "idd" is not in the schema'),
    ("x.jsonl", '{"id":1.5}\n', 'line 1: column "id"'),
    ("x.jsonl", "\n", "it is empty"),
    ("x.parquet", "id\n1\n", "it is not readable parquet"),
]

_INSTANT = datetime(2024, 1, 31, 10, tzinfo=UTC)
_WALL = datetime.fromisoformat("2024-03-10T02:30")
_UTC = pa.timestamp("us", "UTC")
_SPARKS = pa.table({"at": [_INSTANT], "in": [{"n": 1, "all": [_INSTANT]}]})


def _as_spark_writes(table):
    pq.write_table(
        table, file := io.BytesIO(), use_deprecated_int96_timestamps=True, store_schema=False
    )
    return file.getvalue()


NEW_TOPICS = {
    "orders.csv": (
        (
            "id,zip,big,exact,ratio,ok,day,at,wall,none\n"
            "1,01234,9007199254740993,0.1234567890123456789,1e3,TRUE,2024-01-31,"
            "2024-01-31 15:30+05:30,2024-03-10T02:30:00,NA\n"
            "2,90210,99999999999999999999,1,NA,false,2024-02-29,"
            "2024-01-31T05:00:00.000000-0500,2024-03-10T02:30:00,\n"
        ),
        ["--null", "NA"],
        {
            "id": pa.array([1, 2]),
            "zip": ["01234", "90210"],
            "big": pa.array([2**53 + 1, 10**20 - 1], pa.decimal128(38, 0)),
            "exact": pa.array([Decimal("0.1234567890123456789"), 1], pa.decimal128(38, 19)),
            "ratio": [1000.0, None],
            "ok": [True, False],
            "day": [date(2024, 1, 31), date(2024, 2, 29)],
            "at": [_INSTANT] * 2,
            "wall": [_WALL] * 2,
            "none": pa.nulls(2, pa.string()),
        },
    ),
    "local.csv": (
        "day;at;size;price\n01/02/2024;31/01/2024 11:00;1;1.234,5\n",
        [
            *("--separator=;", "--decimal=,", "--thousands=.", "--timezone=Europe/Paris"),
            *("--date-format=%d/%m/%Y", "--date-format=%d/%m/%Y %H:%M"),
            *("--type=size=string", "--type=price=decimal(9,2)"),
        ],
        {
            "day": [date(2024, 2, 1)],
            "at": [_INSTANT],
            "size": ["1"],
            "price": pa.array([Decimal("1234.5")], pa.decimal128(9, 2)),
        },
    ),
    "notes.jsonl": (
        (
            '{"id":1,"code":"007","in":{"tags":["a"],"x":0.1234567890123456789},"any":"a"}\n\n'
            '{"id":2,"at":"2024-01-31T10:00:00Z","any":1.50,"exact":0.1234567890123456789}'
        ),
        [],
        {
            "id": [1, 2],
            "code": ["007", None],
            "in": pa.array(
                [{"tags": ["a"], "x": Decimal("0.1234567890123456789")}, None],
                pa.struct([("tags", pa.list_(pa.string())), ("x", pa.decimal128(38, 19))]),
            ),
            "any": ["a", "1.50"],
            "at": pa.array([None, _INSTANT], _UTC),
            "exact": pa.array([None, Decimal("0.1234567890123456789")], pa.decimal128(38, 19)),
        },
    ),
    "figures.jsonl": (
        '{"any":0.0000001,"in":[1E2]}\n{"any":"a","in":["a"]}\n',
        [],
        {"any": ["0.0000001", "a"], "in": [["1E2"], ["a"]]},
    ),
    "spark.parquet": (_as_spark_writes(_SPARKS), [], _SPARKS),
}
DOUBTFUL = [
    (["01/02/2024", "03/04/2024"], "'01/02/2024' is not written like"),
    (['"1,5"', "2"], "'1,5' is not a number"),
    (["1", "2", "n/a"], "'n/a' is not a number"),
    (["1", "2", "Total"], "'Total' is not a number"),
    (["$5", "$6"], "'$5' is not a number"),
    (["2024-01-31T10:00:00.123456789Z"], "is finer than the microsecond"),
    (["true", "false", "-"], "'-' is not true or false"),
    (["2024-01-31T10:00:00Z", "2024-01-31T12:00:00"], "has no time zone"),
]


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def short(value):
    """Name a case by its file and its cause."""
    return value if isinstance(value, str) and "\n" not in value else ""
