"""The 1 KB records, and the checksum by which a copy of them is known."""

from collections.abc import Iterable, Iterator
from functools import cache
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np
import pyarrow as pa

SCHEMA = pa.schema(
    [
        ("id", pa.int64()),
        ("account", pa.string()),
        ("cents", pa.int64()),
        ("created_micros", pa.int64()),
        ("reference", pa.string()),
        ("note", pa.string()),
    ]
)
CODEC = "snappy"
RECORD_BYTES = 1024
BATCH_ROWS = 1024
DISTINCT_ROWS = 8 * BATCH_ROWS
"""Contents repeat after 8 MB, far beyond Snappy's window and Parquet's largest dictionary."""

_NOTE_BYTES = RECORD_BYTES - 3 * 8 - 12 - 32
_WORDS = 20_000


class Digest(NamedTuple):
    """Equal for the same records in any order."""

    rows: int
    checksum: int


def records(first_id: int, count: int) -> pa.Table:
    """Return the records with some consecutive ids. They are the same in every process."""
    parts, at, end = [], first_id, first_id + count
    while at < end:
        parts.append(_contents().slice(at % DISTINCT_ROWS, end - at))
        at += parts[-1].num_rows
    return pa.concat_tables(parts).add_column(0, "id", pa.array(np.arange(first_id, end)))


def batches(count: int) -> Iterator[pa.Table]:
    """Yield the first so many records, a megabyte at a time."""
    for first in range(0, count, BATCH_ROWS):
        yield records(first, min(BATCH_ROWS, count - first))


def digest(data: pa.Table | pa.RecordBatchReader) -> Digest:
    """Count records, and sum a hash of all the fields of each."""
    # Imported here to stay out of the processes whose memory is measured.
    import duckdb

    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        totals = f"count(*), coalesce(sum(hash({', '.join(SCHEMA.names)})), 0)"
        return Digest(*connection.from_arrow(data).aggregate(totals).fetchall()[0])


def digest_all(tables: Iterable[pa.Table]) -> Digest:
    return digest(pa.concat_tables([SCHEMA.empty_table(), *tables]))


@cache
def _contents() -> pa.Table:
    random = np.random.default_rng(0)
    letters = list(ascii_lowercase)
    words = [
        "".join(letters[at] for at in spelling[:length]) + " "
        for spelling, length in zip(
            random.integers(26, size=(_WORDS, 10)).tolist(),
            random.integers(2, 11, _WORDS).tolist(),
            strict=True,
        )
    ]
    # Word frequencies follow Zipf's law, as in prose.
    weights = 1 / np.arange(1, _WORDS + 1)
    weights /= weights.sum()
    notes = [
        "".join([words[at] for at in chosen.tolist()])[:_NOTE_BYTES].ljust(_NOTE_BYTES)
        for _ in range(DISTINCT_ROWS // 256)
        for chosen in random.choice(_WORDS, (256, _NOTE_BYTES // 6), p=weights)
    ]
    return pa.table(
        {
            "account": [f"acct-{at:07}" for at in random.integers(10**6, size=DISTINCT_ROWS)],
            "cents": random.integers(1, 10**6, DISTINCT_ROWS),
            "created_micros": 1_750_000_000 * 10**6
            + random.integers(1000, size=DISTINCT_ROWS).cumsum(),
            "reference": [random.bytes(16).hex() for _ in range(DISTINCT_ROWS)],
            "note": notes,
        }
    )
