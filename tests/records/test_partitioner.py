import math
import random
import struct
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.records.extremes import FLAT, extremes
from txstore.records import partitioner
from txstore.records.partitioner import partitions_of, split

# So many partitions that the answer is the whole of Kafka's positive hash.
WHOLE_HASH = 2**31
# The answers that Apache Kafka's own tests expect of Utils.murmur2.
KAFKA_HASHES = {
    "21": -973932308,
    "foobar": -790332482,
    "a-little-bit-long-string": -985981536,
    "a-little-bit-longer-string": -1486304829,
    "lkjh234lh9fiuh90y23oiuhsafujhadof229phr9h19h89h8": -58897971,
    "abc": 479470107,
}


def plain_hash(data):
    def times(number):
        return number * 0x5BD1E995 % 2**32

    state = 0x9747B28C ^ len(data)
    whole = len(data) // 4 * 4
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        state = times(state) ^ times(times(word) ^ times(word) >> 24)
    if data[whole:]:
        state = times(state ^ int.from_bytes(data[whole:], "little"))
    state = times(state ^ state >> 13)
    return (state ^ state >> 15) % WHOLE_HASH


def plain_encoding(scalar):
    kind, value = scalar.type, scalar.as_py()
    if isinstance(value, str | bytes):
        return value.encode() if isinstance(value, str) else value
    if isinstance(value, float):
        if math.isnan(value):
            return bytes.fromhex("7fc00000" if kind == pa.float32() else "7ff8000000000000")
        return struct.pack(">f" if kind == pa.float32() else ">d", value or 0.0)
    if pa.types.is_decimal(kind):
        numerator, denominator = value.as_integer_ratio()
        value = numerator * 10**kind.scale // denominator
    elif pa.types.is_timestamp(kind):
        epoch = value.replace(1970, 1, 1, 0, 0, 0, 0)
        value = (value - epoch) // timedelta(microseconds=1)
    elif pa.types.is_date(kind):
        value = (value - date(1970, 1, 1)).days
    return value.to_bytes(max(kind.bit_width // 8, 1), "big", signed=True)


def hashes(keys):
    return partitions_of(pa.table({"k": keys}), ["k"], WHOLE_HASH).tolist()


@pytest.mark.parametrize("copies", [1, 20])
def test_hashes_are_kafkas(copies):
    expected = [value & 0x7FFFFFFF for value in KAFKA_HASHES.values()] * copies
    keys = list(KAFKA_HASHES) * copies
    assert hashes(keys) == [plain_hash(key.encode()) for key in keys] == expected
    assert partitions_of(pa.table({"k": keys}), ["k"], 7).tolist() == [h % 7 for h in expected]


@settings(derandomize=True, deadline=None, max_examples=80)
@given(st.lists(st.none() | st.binary(max_size=30), max_size=20), st.integers(1, 20), st.data())
def test_any_chunks_and_slices_hash_like_the_plain_algorithm(keys, copies, data):
    keys = keys * copies
    cut, start = (data.draw(st.integers(0, len(keys))) for _ in range(2))
    array = pa.array(keys, pa.binary())
    expected = [0 if key is None else plain_hash(key) for key in keys[start:]]
    assert hashes(pa.chunked_array([array[:cut], array[cut:]])[start:]) == expected


def test_one_huge_key_among_many_small_ones():
    keys = [str(number).encode() for number in range(40_000)]
    keys[35_000] = random.Random(1).randbytes(200_003)
    assert hashes(keys) == list(map(plain_hash, keys))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", FLAT)
def test_each_type_has_its_documented_encoding(name, start):
    column = extremes()[name][start:]
    assert hashes(column) == [plain_hash(plain_encoding(k)) if k.is_valid else 0 for k in column]


def test_composite_key_is_its_parts_with_their_lengths():
    def part(scalar):
        data = plain_encoding(scalar) if scalar.is_valid else b""
        return struct.pack(">i", len(data) if scalar.is_valid else -1) + data

    table = extremes().slice(1)
    rows = zip(*table.select(FLAT).columns, strict=True)
    expected = [plain_hash(b"".join(map(part, row))) for row in rows]
    assert partitions_of(table, FLAT, WHOLE_HASH).tolist() == expected


def test_every_nan_is_one_key():
    bits = np.array([0x7FF8 << 48, 0xFFF8 << 48, (0x7FF0 << 48) + 1], np.uint64)
    assert len(set(hashes(bits.view(np.float64)))) == 1


@pytest.mark.parametrize("take_bytes", [1000, 1 << 30])
@pytest.mark.parametrize("count", [2, 300])
def test_split_keeps_every_row_and_their_order(count, take_bytes, monkeypatch):
    monkeypatch.setattr(partitioner, "_TAKE_BYTES", take_bytes)
    rows = [{"k": str(number % 400), "n": number} for number in range(1000)]
    expected = {}
    for row in rows:
        expected.setdefault(plain_hash(row["k"].encode()) % count, []).append(row)

    parts = split(pa.Table.from_pylist(rows), ["k"], count)

    assert [(number, part.to_pylist()) for number, part in parts] == sorted(expected.items())


def test_one_partition_gets_the_table_itself_and_no_rows_go_nowhere():
    table = pa.table({"k": ["a"]})
    [(number, part)] = split(table, ["k"], 1)
    assert number == 0
    assert part is table
    assert list(split(table.slice(0, 0), ["k"], 4)) == []
