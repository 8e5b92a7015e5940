"""Every type that a topic can have, with the values most likely to be mangled."""

import math
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa


def _integers(bits):
    return [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0, -1, 1]


def _decimals(precision, scale):
    digits = ["-" + "9" * precision, "9" * precision, "0", "1", "-1"]
    return pa.decimal128(precision, scale), [Decimal(f"{each}e-{scale}") for each in digits]


_SPECIAL_FLOATS = [math.nan, math.inf, -math.inf, -0.0, 0.0, 1.5]
_TIMES = [
    "0001-01-01T00:00:00",
    "9999-12-31T23:59:59.999999",
    "1582-10-10T12:00:00",  # skipped when the Julian calendar ended
    "1899-12-31T23:59:59",
    "1969-12-31T23:59:59.999999",
    "2024-03-10T02:30:00",  # skipped by American daylight saving
    "2024-11-03T01:30:00",  # repeated by it
]
_WALL_CLOCKS = [datetime.fromisoformat(text) for text in _TIMES]
_STRICT = pa.struct(
    [
        pa.field("id", pa.int64(), nullable=False),
        pa.field("inner", pa.struct([pa.field("a.b", pa.string(), nullable=False)]), False),
        pa.field("tags", pa.list_(pa.field("item", pa.int8(), nullable=False)), nullable=False),
    ]
)

VALUES = {
    "boolean": (pa.bool_(), [True, False]),
    "int8": (pa.int8(), _integers(8)),
    "int16": (pa.int16(), _integers(16)),
    "int32": (pa.int32(), _integers(32)),
    "int64": (pa.int64(), [*_integers(64), 2**53 + 1]),
    "float32": (pa.float32(), [*_SPECIAL_FLOATS, 2.0**-149, (2 - 2**-23) * 2.0**127]),
    "float64": (pa.float64(), [*_SPECIAL_FLOATS, 5e-324, sys.float_info.max, 0.1]),
    "decimal_1_0": _decimals(1, 0),
    "decimal_18_2": _decimals(18, 2),
    "decimal_38_0": _decimals(38, 0),
    "decimal_38_38": _decimals(38, 38),
    "string": (
        pa.string(),
        ["", "\0", "é", "\uffff", "😀", "a" * 50, "a" * 50 + "b", "\U0010ffff" * 50, "\ud7ff" * 50],
    ),
    "binary": (pa.binary(), [b"", b"\0", b"\xff\xfe", b"a", bytes(range(256))]),
    "date": (pa.date32(), [moment.date() for moment in _WALL_CLOCKS]),
    "timestamp": (pa.timestamp("us", "UTC"), [each.replace(tzinfo=UTC) for each in _WALL_CLOCKS]),
    "timestamp_ntz": (pa.timestamp("us"), _WALL_CLOCKS),
    "list": (pa.list_(pa.int64()), [[], [None], _integers(64)]),
    "struct": (
        pa.struct([("day", pa.date32()), ("the `text`", pa.string())]),
        [{"day": date.min, "the `text`": ""}, {"day": None, "the `text`": None}],
    ),
    "strict_struct": (_STRICT, [{"id": -1, "inner": {"a.b": ""}, "tags": []}]),
    "map": (pa.map_(pa.string(), pa.float64()), [[], [("", None), ("b", -0.0), ("a", math.nan)]]),
    "deep": (
        pa.list_(pa.map_(pa.int32(), pa.struct([("at", pa.list_(pa.timestamp("us", "UTC")))]))),
        [[None, [], [(0, None), (1, {"at": [None, datetime.min.replace(tzinfo=UTC)]})]]],
    ),
    "a name.with `odd` {signs}, =;()": (pa.int32(), [1]),
    "名前": (pa.string(), ["値"]),
}
FLAT = [name for name, (kind, _) in VALUES.items() if not pa.types.is_nested(kind)]


def extremes():
    """Return a table of all the values, numbered by `row`. Each column ends in a null or more."""
    rows = max(len(values) for _, values in VALUES.values()) + 1
    arrays = {
        name: pa.array(values + [None] * (rows - len(values)), kind)
        for name, (kind, values) in VALUES.items()
    }
    return pa.table({"row": pa.array(range(rows), pa.int32()), **arrays})


def exactly(table):
    """Return a table's values in a form where NaN equals NaN, and -0.0 differs from 0.0."""
    return {name: [repr(value) for value in table[name].to_pylist()] for name in table.schema.names}
