"""No byte of a Parquet file changes unnoticed."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from txstore import CorruptStoreError
from txstore.storage import checksums
from txstore.storage.parquet import decode_parquet, encode_parquet, parquet_writer

# The checksums' own key, in a name and in the statistics, must not be taken for them.
TABLE = pa.table({checksums.KEY: [checksums.KEY + "0" * 20, None], "cents": [1, 400]})


def in_memory():
    return bytes(encode_parquet(TABLE, "name", "snappy"))


def streamed():
    sink = pa.BufferOutputStream()
    with parquet_writer(sink, TABLE.schema, "name", "snappy") as writer:
        writer.write_table(TABLE, row_group_size=1)
    return sink.getvalue().to_pybytes()


def flips(data, start):
    for bit in range(8 * start, 8 * len(data)):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        yield bytes(flipped)


@pytest.mark.parametrize("write", [in_memory, streamed])
def test_every_flipped_bit_and_every_cut_is_noticed(write):
    data = write()
    assert decode_parquet(data, "name", "here") == TABLE == pq.read_table(io.BytesIO(data))

    for harmed in (*flips(data, 0), *(data[:size] for size in range(len(data)))):
        with pytest.raises(CorruptStoreError, match=r"^here is damaged"):
            decode_parquet(harmed, "name", "here")


def test_a_file_too_large_to_check_whole_has_its_footer_and_pages_checked(monkeypatch):
    monkeypatch.setattr(checksums, "WHOLE_FILE_BYTES", 0)
    data = in_memory()
    assert decode_parquet(data, "name", "here") == TABLE

    footer_start = len(data) - 8 - pq.read_metadata(io.BytesIO(data)).serialized_size
    in_last_page = data[: footer_start - 1] + b"\xff" + data[footer_start:]
    for harmed in (*flips(data, footer_start), in_last_page):
        with pytest.raises(CorruptStoreError, match=r"^here is damaged"):
            decode_parquet(harmed, "name", "here")
