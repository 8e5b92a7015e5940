"""A Parquet file's types and footer are honoured, or the file is refused with a way to load it."""

import gzip
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.formats.rig import in_pieces, outcome, whole
from tests.support.versions import needs_early_int96
from txstore import SchemaError

ID = uuid.UUID("12345678-1234-5678-1234-567812345678")
INT96 = {"use_deprecated_int96_timestamps": True, "store_schema": False}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.parquet"


def write(path, columns, footer=None, **options):
    table = pa.table(columns)
    with pq.ParquetWriter(path, table.schema, **options) as writer:
        writer.write_table(table, row_group_size=2)
        writer.add_key_value_metadata(footer or {})


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"cents": [5, 7, 9]}, pd.RangeIndex(1001, 995, -2, name="order_id")),
        pd.DataFrame({"cents": [5, 7, 9]}, pd.Index([3, 1, 7], name="order_id")),
        pd.DataFrame({"cents": [5, 7, 9, 3]}).query("cents != 7"),
        pd.DataFrame({"cents": [5, 7], "order_id": [8, 2]}).set_index("order_id", drop=False),
    ],
    ids=["named range", "named", "filtered", "also a column"],
)
def test_a_pandas_file_gives_what_writing_its_frame_does(store, path, frame):
    frame.to_parquet(path, row_group_size=2)
    names = ["cents", "order_id"] if frame.index.name else ["cents"]
    store.create_topic("t", [(name, pa.int64()) for name in names])
    with store.producer("p") as producer, producer.transaction() as txn:
        txn.write("t", frame)

    assert whole(path) == in_pieces(path, [1]) == store.read_arrow("t")


def test_an_unnamed_index_of_dates_is_not_left_out_in_silence(path, caplog):
    pd.DataFrame({"cents": [5, 7]}, [3, 1]).to_parquet(path)
    assert (whole(path).schema.names, caplog.messages) == (["cents"], [])

    pd.DataFrame({"cents": [5]}, pd.date_range("2024-01-31", periods=1)).to_parquet(path)
    assert whole(path).schema.names == ["cents"]
    assert "Give --rename __index_level_0__=NEW" in caplog.text
    kept = whole(path, rename=["__index_level_0__=day"])
    assert str(kept["day"][0]) == "2024-01-31 00:00:00"


def test_a_topic_may_lack_a_range_index_and_is_told_so(path, caplog):
    pd.DataFrame({"cents": [5, 7]}, pd.RangeIndex(1001, 1003, name="order_id")).to_parquet(path)

    assert whole(path, pa.schema([("cents", pa.int64())])).to_pydict() == {"cents": [5, 7]}
    assert '"order_id" is left out' in "\n".join(caplog.messages)


def test_a_range_index_that_was_left_from_other_rows_is_not_believed(path, caplog):
    frame = pd.DataFrame({"cents": [5, 7]}, pd.RangeIndex(1001, 1003, name="order_id"))
    pq.write_table(pa.Table.from_pandas(frame).slice(1), path)

    assert whole(path).to_pydict() == {"cents": [7]}
    assert '"order_id" is for other rows' in "\n".join(caplog.messages)


def test_a_pandas_period_is_not_taken_for_a_number_unasked(path):
    pd.DataFrame({"month": pd.period_range("1970-03", periods=1, freq="M")}).to_parquet(path)

    assert "--type 'month=int64'" in outcome(whole, path)["refused"]
    assert whole(path, types={"month": pa.int64()}).to_pydict() == {"month": [2]}


def test_types_that_a_topic_lacks_are_loaded_with_nothing_lost(path, caplog):
    ids = pa.array([ID.bytes, None], pa.uuid())
    write(
        path,
        {
            "count": pa.array([2**64 - 1, None], pa.uint64()),
            "id": ids,
            "document": pa.array(['{"a":1}', None], pa.json_()),
            "clock": [time(9, 14, 2, 5), None],
            "took": pa.array([timedelta(seconds=90), None], pa.duration("s")),
            "tags": [[], None],
            "none": [None, None],
            "inner": pa.StructArray.from_arrays([ids, pa.array([[time(1)], []])], ["id", "at"]),
        },
    )

    table = whole(path)

    assert table.to_pydict() == {
        "count": [Decimal(2**64 - 1), None],
        "id": [str(ID), None],
        "document": ['{"a":1}', None],
        "clock": ["09:14:02.000005", None],
        "took": [90_000_000, None],
        "tags": [[], None],
        "none": [None, None],
        "inner": [{"id": str(ID), "at": ["01:00:00.000000"]}, {"id": None, "at": []}],
    }
    assert table["tags"].type == pa.list_(pa.string())
    assert 'the durations in "took" are loaded as microseconds' in "\n".join(caplog.messages)


@pytest.mark.oldest
def test_durations_in_a_map_are_microseconds_or_are_not_taken_for_numbers_unasked(path):
    laps = pa.array([{"a": 3000}, None], pa.map_(pa.string(), pa.duration("ns")))
    write(path, {"laps": laps})

    if pq.ParquetFile(path).schema_arrow.field("laps").type.item_type == pa.duration("ns"):
        assert whole(path).to_pydict() == {"laps": [[("a", 3)], None]}
    else:
        assert "a map of durations" in outcome(whole, path)["refused"]


def test_a_uuid_is_its_bytes_in_a_binary_column(path):
    write(path, {"id": pa.array([ID.bytes], pa.uuid())})

    assert whole(path, pa.schema([("id", pa.binary())])).to_pydict() == {"id": [ID.bytes]}


def test_an_empty_list_takes_its_type_from_another_file(tmp_path):
    write(tmp_path / "a.parquet", {"tags": [[]]})
    write(tmp_path / "b.parquet", {"tags": [[7]]})

    assert whole(tmp_path).to_pydict() == {"tags": [[], [7]]}


@pytest.mark.parametrize(
    "options", [{}, pytest.param(INT96, marks=needs_early_int96)], ids=["int64", "int96"]
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_nanoseconds_are_refused_unless_they_are_to_be_rounded(path, options, is_nested):
    kind, counts = pa.timestamp("ns", "UTC"), [0, 1000, 2000, -1, 123_456_789]
    times = pa.array([[n] for n in counts], pa.list_(kind)) if is_nested else pa.array(counts, kind)
    write(path, {"at": times}, **options)

    refusal = outcome(whole, path)["refused"]
    rounded = whole(path, round_nanoseconds=True)["at"].combine_chunks()

    assert 'x.parquet: row 4: column "at"' in refusal
    assert "--round-nanoseconds" in refusal
    assert outcome(in_pieces, path, [1])["refused"] == refusal
    micros = (rounded.flatten() if is_nested else rounded).cast(pa.int64())
    assert micros.to_pylist() == [0, 1, 2, -1, 123_456]


def write_int96(path, day, nanoseconds):
    table = pa.table({"at": [datetime.combine(day, time(1), UTC)]})
    pq.write_table(table, path, compression="none", **INT96)
    hour, wanted = (n.to_bytes(8, "little", signed=True) for n in (3600 * 10**9, nanoseconds))
    path.write_bytes(path.read_bytes().replace(hour, wanted))


def test_the_last_int96_nanosecond_of_9999_can_be_rounded(path):
    write_int96(path, date.max, 86_400 * 10**9 - 1)

    rounded = whole(path, round_nanoseconds=True)["at"].to_pylist()

    assert rounded == [datetime.max.replace(tzinfo=UTC)]


@pytest.mark.parametrize("rounds", [False, True])
def test_int96_with_a_negative_time_of_day_is_refused(path, rounds):
    write_int96(path, date(1970, 1, 1), -3600 * 10**9)

    with pytest.raises(SchemaError, match='row 1: column "at" has a malformed INT96 time'):
        whole(path, round_nanoseconds=rounds)


def test_int96_beyond_the_range_of_nanoseconds_is_exact(path):
    times = [datetime(9999, 12, 31, 0, 0, 0, 1, tzinfo=UTC), datetime(1, 1, 1, tzinfo=UTC)]
    write(path, {"at": times}, **INT96)

    assert whole(path)["at"].to_pylist() == times


@pytest.mark.parametrize(
    "footer", [{"org.apache.spark.legacyDateTime": ""}, {"org.apache.spark.version": "2.4.8"}]
)
def test_dates_in_sparks_legacy_calendar_keep_their_day(path, footer):
    # These are 0001-01-01 and 1582-10-04 in the Julian calendar, and the day after the latter.
    write(path, {"day": pa.array([-719_164, -141_428, -141_427, None], pa.date32())}, footer)

    days = [date(1, 1, 1), date(1582, 10, 4), date(1582, 10, 15), None]
    assert whole(path)["day"].to_pylist() == days


def test_an_old_time_in_the_legacy_calendar_of_another_zone_is_refused(path):
    footer = {"org.apache.spark.legacyDateTime": "", "org.apache.spark.timeZone": "Europe/Paris"}
    times = [datetime(1950, 1, 1, tzinfo=UTC), datetime(1850, 1, 1, tzinfo=UTC)]
    write(path, {"at": times}, footer)

    with pytest.raises(SchemaError, match='row 2: column "at" has a time before 1900'):
        whole(path)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_name_that_ends_in_gz_may_be_either(path, pack):
    write(path, {"id": [1]})
    (named := path.with_name("x.parquet.gz")).write_bytes(pack(path.read_bytes()))

    assert whole(named).to_pydict() == {"id": [1]}


def test_a_file_with_no_rows_still_gives_a_topic_its_columns(path):
    write(path, {"id": pa.array([], pa.int32())})

    assert whole(path) == pa.schema([("id", pa.int32())]).empty_table()
    assert 'column "id" is not in' in outcome(whole, path, pa.schema([("n", pa.int8())]))["refused"]
