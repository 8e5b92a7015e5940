"""Computing the column bounds that the log keeps for each file, so that readers can skip it."""

import math
import sys
from decimal import Context, Decimal
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from txstore.protocol.columns import Bound, Bounds, Statistics
from txstore.records.schema import MAX_DECIMAL_DIGITS, Columns

MAX_COLUMNS = 32
MAX_BOUND_CHARACTERS = 40
# A column of longer strings is taken for a payload that nobody filters by, and gets no bounds.
_MAX_MEAN_STRING_BYTES = 256
_INT64 = range(-(1 << 63), 1 << 63)
_SURROGATES = range(0xD800, 0xE000)
_EXACT = Context(prec=MAX_DECIMAL_DIGITS)


def statistics_of(table: pa.Table, columns: Columns) -> Statistics:
    """Return the bounds of the first flat columns. The table has all of `columns`."""
    return {key: _bounds(table[name]) for name, key in _measured(columns)}


def statistics_after(
    earlier: Statistics, rows: int, table: pa.Table, columns: Columns
) -> Statistics:
    """Return the bounds of a file with so many rows, once a table has been added to it."""
    return {
        key: _widened(earlier.get(key, Bounds(None, None, 0)), rows, bounds, table.num_rows)
        for key, bounds in statistics_of(table, columns).items()
    }


def _widened(first: Bounds, first_rows: int, second: Bounds, second_rows: int) -> Bounds:
    """Return the bounds of a column over two parts of a file.

    A part without bounds makes the result unknown, unless it has none because it is all null.
    """
    parts = [
        bounds
        for bounds, rows in ((first, first_rows), (second, second_rows))
        if bounds.nulls < rows
    ]
    lows = [bounds.low for bounds in parts if bounds.low is not None]
    highs = [bounds.high for bounds in parts if bounds.high is not None]
    return Bounds(
        min(lows) if parts and len(lows) == len(parts) else None,
        max(highs) if parts and len(highs) == len(parts) else None,
        first.nulls + second.nulls,
    )


def bound_of(scalar: pa.Scalar) -> Bound:
    """Encode a value as bounds store it: as days, microseconds, an unscaled decimal, or itself."""
    if isinstance(scalar, pa.Date32Scalar | pa.TimestampScalar):
        ticks: int = scalar.value
        return ticks
    value: Bound | Decimal = scalar.as_py()
    if isinstance(value, Decimal):
        return int(value.scaleb(scalar.type.scale, _EXACT))
    return value


@lru_cache(maxsize=256)
def _measured(columns: Columns) -> list[tuple[str, str]]:
    flat = [column for column in columns if not column.children and column.type != "binary"]
    return [(column.name, column.bounds_key) for column in flat[:MAX_COLUMNS]]


def _bounds(column: pa.ChunkedArray) -> Bounds:
    nulls = column.null_count
    if nulls == len(column) or _is_payload(column):
        return Bounds(None, None, nulls)
    extremes = pc.min_max(column)
    low, high = bound_of(extremes[0]), bound_of(extremes[1])
    if isinstance(low, str) and isinstance(high, str):
        return Bounds(low[:MAX_BOUND_CHARACTERS], _shorten_upwards(high), nulls)
    if isinstance(high, float) and pc.any(pc.is_nan(column)).as_py():
        # Arrow's extremes skip NaN, which filters take as the greatest value.
        high = None
    return Bounds(_if_portable(low), _if_portable(high), nulls)


def _is_payload(column: pa.ChunkedArray) -> bool:
    limit = _MAX_MEAN_STRING_BYTES * len(column)
    return bool(
        pa.types.is_string(column.type)
        and column.get_total_buffer_size() > limit
        and column.nbytes > limit
    )


def _if_portable(bound: Bound) -> Bound:
    """Return None for a number that not every JSON reader can take."""
    if isinstance(bound, float):
        return bound if math.isfinite(bound) else None
    return None if isinstance(bound, int) and bound not in _INT64 else bound


def _shorten_upwards(text: str) -> str | None:
    """Return a short string that is not below `text`, if there is one."""
    if len(text) <= MAX_BOUND_CHARACTERS:
        return text
    prefix = text[:MAX_BOUND_CHARACTERS].rstrip(chr(sys.maxunicode))
    if not prefix:
        return None
    following = ord(prefix[-1]) + 1
    return prefix[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)
