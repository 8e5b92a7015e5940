"""Parquet's own checksums leave out the footer and the page headers.

One wrong bit there can rename a column or change how it is decoded. So txstore writes a file with a
blank value in its footer, and then *signs* it: it overwrites the blank with checksums that cover
every byte.
"""

from collections.abc import Callable

import pyarrow as pa
from zlib_ng.zlib_ng import crc32

from txstore.storage.envelope import damaged

KEY = "txstore.crc32"
BLANK = "0" * 16
"""Room for two checksums in hexadecimal: that of all before the footer, and the footer's own."""

WHOLE_FILE_BYTES = 8 * 2**20
"""A larger file is read in parts, so only its footer and its pages are checked."""

_TRAILER_BYTES = 8  # The footer's length, and "PAR1".
_DIGITS_AFTER_KEY = len(KEY) + 2  # Past Thrift's field header and the value's length.


class Signer:
    """Passes a file's bytes on, and holds its end back to fill the checksums in."""

    def __init__(self, consume: Callable[[memoryview], object]) -> None:
        self._consume = consume
        self._crc32 = 0
        self._end: bytearray | None = None

    def write(self, data: memoryview) -> None:
        """Take the next bytes."""
        if self._end is None:
            self._crc32 = crc32(data, self._crc32)
            self._consume(data)
        else:
            self._end += data

    def expect_footer(self) -> None:
        """Hold back all that follows."""
        self._end = bytearray()

    def finish(self) -> None:
        """Pass the end on, signed."""
        end = memoryview(self._end or bytearray())
        sign(end, self._crc32)
        self._consume(end)


def sign(end: memoryview, earlier_crc32: int = 0) -> None:
    """Fill the checksums in, given a file's end and the checksum of the bytes before that."""
    start = len(end) - _footer_bytes(end)
    footer = bytes(end[start:])
    digits = _find_digits(footer)
    if footer[digits : digits + len(BLANK)] != BLANK.encode():
        raise RuntimeError("Arrow wrote a Parquet footer with no room for its checksums.")
    is_whole = len(end) <= WHOLE_FILE_BYTES
    body_crc32 = b"%08x" % (crc32(end[:start], earlier_crc32) if is_whole else 0)
    footer_crc32 = _footer_crc32(
        footer[:digits] + body_crc32 + footer[digits + len(body_crc32) :], digits
    )
    end[start + digits : start + digits + len(BLANK)] = body_crc32 + footer_crc32


def checked(source: pa.NativeFile, where: str) -> pa.NativeFile:
    """Return a file to read in the place of `source`, if its checksums match."""
    size = source.size()
    if is_whole := size <= WHOLE_FILE_BYTES:
        source = pa.BufferReader(data := source.read_buffer())
    footer = checked_footer(source, where)
    digits = _find_digits(footer)
    if is_whole and footer[digits : digits + 8] != b"%08x" % crc32(data[: size - len(footer)]):
        raise damaged(where, "its checksum does not match")
    return source


def checked_footer(source: pa.NativeFile, where: str) -> bytes:
    """Return a file's footer, if its checksum matches. Nothing else is read."""
    if (size := source.size()) < _TRAILER_BYTES:
        raise damaged(where, f"it has only {size} bytes")
    start = size - _footer_bytes(source.read_at(_TRAILER_BYTES, size - _TRAILER_BYTES))
    footer: bytes = source.read_at(size - start, start) if start >= 0 else b""
    digits = _find_digits(footer)
    if footer[digits + 8 : digits + 16] != _footer_crc32(footer, digits):
        raise damaged(where, "its footer is cut short, or its checksum does not match")
    return footer


def _footer_bytes(end: bytes | memoryview) -> int:
    return int.from_bytes(end[-_TRAILER_BYTES:-4], "little") + _TRAILER_BYTES


def _find_digits(footer: bytes) -> int:
    """Return the position of the checksums in a footer."""
    # Search from the end: column names and statistics come earlier, and may hold the same text.
    return footer.rfind(KEY.encode()) + _DIGITS_AFTER_KEY


def _footer_crc32(footer: bytes, digits: int) -> bytes:
    """Return the checksum of a footer, less the digits that hold that checksum."""
    return b"%08x" % crc32(footer[digits + 16 :], crc32(footer[: digits + 8]))
