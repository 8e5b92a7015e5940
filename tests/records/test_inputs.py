import math
from datetime import UTC, date, datetime

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.records.extremes import exactly, extremes
from txstore.errors import SchemaError
from txstore.records.casts import key_table, tables_of
from txstore.records.schema import columns_from, file_schema

SCHEMA = pa.schema([("account", pa.string()), pa.field("cents", pa.int64(), nullable=False)])
COLUMNS = columns_from(SCHEMA)
ROWS = [{"account": "a", "cents": 1}, {"account": None, "cents": 2}]
TABLE = pa.Table.from_pylist(ROWS)


def rows_of(data, columns=COLUMNS):
    tables = list(tables_of(data, columns))
    assert all(table.schema.equals(file_schema(columns), check_metadata=True) for table in tables)
    return [row for table in tables for row in table.to_pylist()]


def one_dict_reused():
    record = {}
    for row in ROWS:
        record.update(row)
        yield record


INPUTS = {
    "table": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "reader": lambda: TABLE.to_reader(max_chunksize=1),
    "batches": lambda: TABLE.to_batches(max_chunksize=1),
    "dicts": lambda: ROWS,
    "generator": one_dict_reused,
    "dicts and batches": lambda: [ROWS[0], TABLE.slice(1)],
    "pandas": lambda: pd.DataFrame(ROWS, index=[7, 3]),
    "pandas chunks": lambda: (pd.DataFrame([row]) for row in ROWS),
    "pandas named index": lambda: pd.DataFrame(ROWS).set_index("cents"),
    "pandas index and column": lambda: pd.DataFrame(ROWS).set_index("cents", drop=False),
    "pandas categories": lambda: pd.DataFrame(ROWS).astype("category"),
    "pandas nullable": lambda: pd.DataFrame(ROWS).convert_dtypes(),
    "pandas on arrow": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.DataFrame(ROWS),
    "polars categories": lambda: pl.DataFrame(ROWS).cast({"account": pl.Categorical}),
    "duckdb": lambda: duckdb.sql("from (values ('a', 1), (null, 2)) t(account, cents)"),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input_gives_the_same_rows(kind):
    assert rows_of(INPUTS[kind]()) == ROWS


@pytest.mark.parametrize("data", [[], TABLE.slice(0, 0), pd.DataFrame()], ids=type)
def test_empty_input_gives_no_rows(data):
    assert rows_of(data) == []


def test_every_type_comes_back_from_polars():
    table = extremes()
    stored = pa.concat_tables(tables_of(pl.from_arrow(table), columns_from(table.schema)))
    assert exactly(stored) == exactly(table)


def test_long_input_keeps_every_row_in_order():
    frame = pd.DataFrame({"cents": range(140_000)})
    for data, rows in [(frame, 140_000), (frame[:9000].to_dict("records"), 9000)]:
        tables = list(tables_of(data, COLUMNS))
        assert len(tables) > 1
        assert pa.concat_tables(tables)["cents"].to_pylist() == list(range(rows))


def test_endless_input_is_read_a_batch_at_a_time():
    assert next(tables_of(iter(lambda: ROWS[0], None), COLUMNS)).num_rows == 4096


def test_pandas_missing_values_are_null():
    values = {
        "whole": (pa.int8(), [1, math.nan], 1),
        "real": (pa.float64(), [0.5, math.nan], 0.5),
        "text": (pa.string(), ["a", math.nan], "a"),
        "nothing": (pa.string(), [math.nan, math.nan], None),
        "flag": (pa.bool_(), [True, pd.NA], True),
        "day": (pa.date32(), pd.to_datetime(["2026-01-02", None]), date(2026, 1, 2)),
        "at": (
            pa.timestamp("us", "UTC"),
            pd.to_datetime(["2026-01-02T01:00+01:00", None]),
            datetime(2026, 1, 2, tzinfo=UTC),
        ),
        "list": (pa.list_(pa.int8()), [np.array([1]), math.nan], [1]),
    }
    columns = columns_from(pa.schema([(name, each[0]) for name, each in values.items()]))
    frame = pd.DataFrame({name: each[1] for name, each in values.items()})
    first = {name: each[2] for name, each in values.items()}
    assert rows_of(frame, columns) == [first, dict.fromkeys(values)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("text", "cannot write a str"),
        (None, "cannot write a NoneType"),
        (ROWS[0], "cannot write a dict"),
        (pa.chunked_array([[1]]), "cannot write a ChunkedArray"),
        ([("a", 1)], "a record cannot be the tuple"),
        (pd.DataFrame({"cents": [1, True]}), '"cents" is int64, which cannot hold the bool'),
        (pd.DataFrame({"cents": pd.Categorical([2.0, True])}), "cannot hold the bool"),
        (pd.DataFrame({"cents": [1j]}), '"cents" is int64, but complex128'),
        (pd.DataFrame({"cents": [1, math.nan]}), '"cents" is null'),
        (pd.DataFrame([[1, 2]]), '"0" is not in the schema'),
        (pd.DataFrame([[1, 2]], columns=["cents", "cents"]), "given twice"),
        (pd.DataFrame(ROWS).rename_axis("line"), '"line" is not in the schema'),
        (pa.RecordBatchReader.from_batches(pa.schema([("odd", pa.int8())]), []), '"odd"'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_input_is_refused(data, cause):
    with pytest.raises(SchemaError, match=cause):
        rows_of(data)


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b"],
        [("a",), ("b",)],
        [{"account": "a", "cents": 5}, {"account": "b"}],
        iter("ab"),
        np.array(["a", "b"]),
        pa.array(["a", "b"]),
        pa.table({"account": ["a", "b"], "cents": [1, 2]}),
        pd.Series(["a", "b"]),
        pd.DataFrame({"account": ["a", "b"]}),
        pd.MultiIndex.from_tuples([("a",), ("b",)]),
        pl.Series(["a", "b"]),
    ],
    ids=lambda keys: type(keys).__name__,
)
def test_tombstones_hold_only_the_key(keys):
    table = key_table(keys, COLUMNS, ["account"])
    assert table.schema.equals(file_schema(COLUMNS), check_metadata=True)
    assert table.to_pydict() == {"account": ["a", "b"], "cents": [None, None]}


def test_composite_keys_are_tuples_in_the_order_of_the_key():
    assert key_table([(1, "a")], COLUMNS, ["cents", "account"]).to_pylist() == ROWS[:1]
    assert key_table([], COLUMNS, ["cents", "account"]).num_rows == 0


@pytest.mark.parametrize(
    ("keys", "key", "cause"),
    [
        ("ab", ["account"], "Give a list of keys"),
        (5, ["cents"], "Give a list of keys"),
        ({"account": "a"}, ["account"], "Give a list of keys"),
        ([None], ["account"], "is null"),
        (pa.array(["a", None]), ["account"], "is null"),
        ([{"cents": 1}], ["account"], "is null or missing"),
        ([1], ["account"], "cannot hold the int 1"),
        (("a", 1), ["account", "cents"], "as a tuple"),
        (["a"], [], "has no key"),
    ],
)
def test_bad_keys_are_refused(keys, key, cause):
    with pytest.raises(SchemaError, match=cause):
        key_table(keys, COLUMNS, key)
