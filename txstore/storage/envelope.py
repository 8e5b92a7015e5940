"""JSON with a checksum, and the format features that a file may ask for."""

import zlib
from functools import cache
from typing import Any, TypeVar

import msgspec

from txstore.errors import CorruptStoreError, UnsupportedFormatError

T = TypeVar("T")

KNOWN_FEATURES = frozenset({"format-1"})


class Features(msgspec.Struct, frozen=True):
    """What a client must understand to read a log, and what more to write it."""

    reader: tuple[str, ...] = ("format-1",)
    writer: tuple[str, ...] = ()

    def check(self, where: str, *, writing: bool) -> None:
        """Stop at a feature that this version does not have."""
        needed = (*self.reader, *self.writer) if writing else self.reader
        if unknown := sorted(set(needed) - KNOWN_FEATURES):
            raise UnsupportedFormatError(
                f"To {'write' if writing else 'read'} {where} takes the format features "
                f"{unknown}, which this version of txstore lacks. Upgrade it."
            )


class _Sealed(msgspec.Struct):
    crc32: int
    body: msgspec.Raw


class _Featured(msgspec.Struct):
    features: Features | None = None


def seal(value: object) -> bytes:
    """Encode a value so that damage to it is noticed."""
    body = msgspec.json.encode(value)
    return b'{"crc32":%d,"body":%s}' % (zlib.crc32(body), body)


def unseal(data: bytes, kind: type[T], where: str) -> T:
    """Decode what `seal` made, or name the file that does not hold it."""
    sealed = decode(data, _Sealed, where)
    if zlib.crc32(sealed.body) != sealed.crc32:
        raise damaged(where, "its checksum does not match")
    try:
        return decode(sealed.body, kind, where)
    except CorruptStoreError:
        # A newer format is not damage, and says so in the one field that never changes.
        if features := decode(sealed.body, _Featured, where).features:
            features.check(where, writing=False)
        raise


def decode(data: bytes | msgspec.Raw, kind: type[T], where: str) -> T:
    """Decode JSON of a known shape, or name the file that does not hold it."""
    try:
        value: T = _decoder(kind).decode(data)  # type: ignore[arg-type]
    except (ValueError, RecursionError) as error:
        raise damaged(where, str(error)) from error
    return value


def damaged(where: str, cause: str) -> CorruptStoreError:
    """Return the error for a file that is not as txstore wrote it."""
    return CorruptStoreError(
        f"{where} is damaged: {cause}. Restore it from a backup or an earlier object version."
    )


@cache
def _decoder(kind: Any) -> "msgspec.json.Decoder[Any]":
    return msgspec.json.Decoder(kind)
