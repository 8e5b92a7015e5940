"""A Parquet column whose type a topic lacks, as one that a topic has, with nothing lost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from txstore.formats.footers import Footer
from txstore.formats.spelling import TOO_FINE
from txstore.records.arrays import fit_column
from txstore.records.exact_json import json_of_column
from txstore.records.misfits import Misfits, Rows, taken
from txstore.records.names import fold_case, refusal

_DAY_MICROS = 86_400 * 10**6
_FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15
_YEAR_1900_MICROS = -25_567 * _DAY_MICROS
_INSTANT = pa.timestamp("us", "UTC")


class Storing(NamedTuple):
    """How one column of a file is stored, and how it is to be read."""

    footer: Footer
    is_int96: tuple[bool, ...]
    """For each of its leaves in order. Spark writes instants so, and Arrow gives them no zone."""
    round_nanoseconds: bool


def topic_type(kind: pa.DataType, is_int96: Iterator[bool]) -> pa.DataType:
    """Return the type that a new topic gives a stored one."""
    if isinstance(kind, pa.BaseExtensionType):
        stored = topic_type(kind.storage_type, is_int96)
        special = {pa.UuidType: pa.string(), pa.Bool8Type: pa.bool_()}
        return special.get(type(kind), stored)
    if kind.num_fields:
        return with_parts(kind, [topic_type(part.type, is_int96) for part in parts_of(kind)])
    if next(is_int96, False):
        return _INSTANT
    if pa.types.is_uint64(kind):
        return pa.decimal128(20, 0)
    if pa.types.is_time(kind):
        return pa.string()
    return pa.int64() if pa.types.is_duration(kind) else kind


def parts_of(kind: pa.DataType) -> list[pa.Field]:
    """Return the fields of a struct, the item of a list, or the key and the value of a map."""
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def leaves_of(kind: pa.DataType) -> list[pa.DataType]:
    """Return the flat types within a type, in the order of Parquet's own columns."""
    stored = kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind
    return [leaf for part in parts_of(stored) for leaf in leaves_of(part.type)] or [kind]


def with_parts(kind: pa.DataType, types: list[pa.DataType]) -> pa.DataType:
    """Return a nested type with other types for its parts."""
    parts = [part.with_type(new) for part, new in zip(parts_of(kind), types, strict=True)]
    if parts == parts_of(kind):
        return kind
    if pa.types.is_map(kind):
        return pa.map_(*parts)
    return pa.struct(parts) if pa.types.is_struct(kind) else pa.list_(*parts)


@dataclass(frozen=True)
class StoredColumn:
    """Some rows of a Parquet column."""

    array: pa.Array
    storing: Storing
    in_nanoseconds: pa.Array | None = None
    """The same rows again with INT96 in nanoseconds, which overflow but have the last digits."""

    def __len__(self) -> int:
        return len(self.array)

    def slice(self, start: int, length: int) -> "StoredColumn":
        """Return some of the rows."""
        twin = None if self.in_nanoseconds is None else self.in_nanoseconds.slice(start, length)
        return replace(self, array=self.array.slice(start, length), in_nanoseconds=twin)

    def fitted(self, field: pa.Field) -> pa.ChunkedArray:
        """Return the values with the type of a topic's column, or refuse them."""
        return fit_column(self._as_topics_have_it(field), field)

    def sifted(self, field: pa.Field, misfits: Misfits) -> pa.ChunkedArray:
        """Like `fitted`, but a value that does not fit is refused in `misfits` and becomes null."""
        column = self
        if (excess := self._excess_nanoseconds()) is not None:
            misfits.add(np.flatnonzero(excess), refusal(field.name, f"has a time that {TOO_FINE}"))
            column = self._rounded()
        return misfits.fit_arrow(column._as_topics_have_it(field), field)

    def as_json(self, rows: Rows) -> pa.Array:
        """Return the values in some rows as JSON, to the nanosecond."""
        field, excess = pa.field("", pa.string()), self._excess_nanoseconds()
        if excess is None:
            return json_of_column(taken(self._as_topics_have_it(field), rows))
        if self.in_nanoseconds is None:
            return json_of_column(self.array.take(rows))
        # Neither reading of INT96 is whole: the one lacks the last digits, and the other the year.
        times = json_of_column(taken(self._rounded()._as_topics_have_it(field), rows)).to_pylist()
        texts = [
            time.replace("Z", f"{more:03}Z") for time, more in zip(times, excess[rows], strict=True)
        ]
        return pa.array(texts, pa.large_string())

    def _excess_nanoseconds(self) -> NDArray[np.int64] | None:
        """Return by how much each value of a flat column is finer than it may be, if any is."""
        finer, kind = self.in_nanoseconds, self.array.type
        if self.storing.round_nanoseconds or not (
            pa.types.is_timestamp(kind) or pa.types.is_duration(kind)
        ):
            return None
        if finer is None and kind.unit != "ns":
            return None
        counts = self.array.view(pa.int64()).fill_null(0).to_numpy()
        if finer is None:
            excess = counts % 1000
        else:
            # Both sides overflow alike, so their difference is right.
            excess = finer.view(pa.int64()).fill_null(0).to_numpy() - counts * 1000
        return excess if excess.any() else None

    def _rounded(self) -> "StoredColumn":
        return StoredColumn(self.array, self.storing._replace(round_nanoseconds=True))

    def _as_topics_have_it(self, field: pa.Field) -> pa.ChunkedArray:
        array, is_int96 = self.array, iter(self.storing.is_int96)
        if any(map(_may_need_work, leaves_of(array.type))) or _is_extension(array.type):
            twin = array if self.in_nanoseconds is None else self.in_nanoseconds
            array = self._adapted(array, twin, field.type, field.name, is_int96)
        return pa.chunked_array([array])

    def _adapted(
        self,
        array: pa.Array,
        twin: pa.Array,
        target: pa.DataType,
        name: str,
        is_int96: Iterator[bool],
    ) -> pa.Array:
        kind = array.type
        if isinstance(kind, pa.UuidType | pa.Bool8Type):
            next(is_int96)
            return _plain_extension(array, target)
        if _is_extension(kind):
            return self._adapted(array.storage, twin.storage, target, name, is_int96)
        if not kind.num_fields:
            return self._leaf(array, twin, name, is_int96=next(is_int96))
        parts = [
            self._adapted(part, twin_part, part_target, name, is_int96)
            for part, twin_part, part_target in zip(
                _parts(array), _parts(twin), _targets(kind, target), strict=True
            )
        ]
        if pa.types.is_struct(kind):
            return pa.StructArray.from_arrays(parts, kind.names, mask=array.is_null())
        lengths = pc.list_value_length(_as_list(array)).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
        nested = pa.MapArray if pa.types.is_map(kind) else pa.ListArray
        return nested.from_arrays(offsets, *parts, mask=array.is_null())

    def _leaf(self, array: pa.Array, twin: pa.Array, name: str, *, is_int96: bool) -> pa.Array:
        kind, footer = array.type, self.storing.footer
        if pa.types.is_time(kind):
            return array.cast(pa.string())
        if pa.types.is_duration(kind):
            return self._in_microseconds(array, pa.duration("us"), name).view(pa.int64())
        if pa.types.is_date32(kind) and footer.has_julian_times:
            days = array.view(pa.int32())
            return pc.add(days, _days_to_gregorian(days).cast(pa.int32())).view(kind)
        if not pa.types.is_timestamp(kind):
            return array
        if is_int96:
            if twin.type.unit == "ns":
                self._check_int96(array.view(pa.int64()), twin.view(pa.int64()), name)
            array = array.view(_INSTANT)
        elif kind.unit == "ns":
            array = self._in_microseconds(array, pa.timestamp("us", kind.tz), name)
        is_julian = footer.has_julian_int96 if is_int96 else footer.has_julian_times
        return self._in_gregorian(array, name) if is_julian and array.type.tz else array

    def _check_int96(self, micros: pa.Array, nanoseconds: pa.Array, name: str) -> None:
        # Both sides overflow alike, so they are equal unless digits were cut off.
        finer = micros.filter(pc.not_equal(pc.multiply(micros, 1000), nanoseconds)).to_numpy()
        # Arrow reads a time before 1970 with a negative time of day 584 years too late, and with
        # stray nanoseconds. From 1678 on, that puts it where no count of nanoseconds can reach.
        if ((finer > 2**63 // 1000) & (finer < 2**64 // 1000)).any():
            raise refusal(
                name,
                "has a malformed INT96 time, as older versions of pyarrow write those before 1970. "
                "Write the file again without INT96.",
            )
        if len(finer) and not self.storing.round_nanoseconds:
            raise refusal(name, f"has a time that {TOO_FINE}")

    def _in_microseconds(self, array: pa.Array, kind: pa.DataType, name: str) -> pa.Array:
        if array.type.unit == "ns":
            counts = array.view(pa.int64())
            excess = counts.fill_null(0).to_numpy() % 1000
            if excess.any() and not self.storing.round_nanoseconds:
                raise refusal(name, f"has a time that {TOO_FINE}")
            array = pc.subtract_checked(counts, excess).view(array.type)
        return array.cast(kind)

    def _in_gregorian(self, array: pa.Array, name: str) -> pa.Array:
        array = array.cast(_INSTANT)
        micros = array.view(pa.int64())
        if not pc.less(micros, _YEAR_1900_MICROS).true_count:
            return array
        # In any other zone, the instant that was meant depends on Java's old tables of offsets.
        if not self.storing.footer.is_in_utc:
            raise refusal(
                name,
                "has a time before 1900 in Spark's legacy calendar. Read it with Spark, and write "
                "it again with the rebase modes set to CORRECTED, or give --drop.",
            )
        days = pa.array(micros.fill_null(0).to_numpy() // _DAY_MICROS)
        return pc.add(micros, pc.multiply(_days_to_gregorian(days), _DAY_MICROS)).view(_INSTANT)


def _is_extension(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.BaseExtensionType)


def _may_need_work(kind: pa.DataType) -> bool:
    return pa.types.is_temporal(kind) or _is_extension(kind)


def _plain_extension(array: pa.Array, target: pa.DataType) -> pa.Array:
    if isinstance(array.type, pa.Bool8Type):
        return pc.not_equal(array.storage, 0)
    if not pa.types.is_string(target):
        return array.storage
    texts = [value and str(UUID(bytes=value)) for value in array.storage.to_pylist()]
    return pa.array(texts, pa.string())


def _as_list(array: pa.Array) -> pa.Array:
    return array.cast(pa.list_(array.type.field(0))) if pa.types.is_map(array.type) else array


def _parts(array: pa.Array) -> list[pa.Array]:
    if pa.types.is_struct(array.type):
        return list(array.flatten())
    items = _as_list(array).flatten()
    return list(items.flatten()) if pa.types.is_map(array.type) else [items]


def _targets(kind: pa.DataType, target: pa.DataType) -> list[pa.DataType]:
    """Return the topic's type for each part of a stored type. A misfit is refused later."""
    parts, wanted = parts_of(kind), parts_of(target)
    if pa.types.is_struct(kind):
        by_name = {fold_case(part.name): part.type for part in wanted}
        return [by_name.get(fold_case(part.name), pa.null()) for part in parts]
    return [part.type for part in (wanted if len(wanted) == len(parts) else parts)]


def _days_to_gregorian(days: pa.Array) -> pa.Array:
    """Return what to add to each day so that it keeps the date it had in the Julian calendar."""
    numbers = days.fill_null(0).to_numpy().astype(np.int64)
    # Years are counted from March of 4801 BC, so that a leap day is the last of its year.
    years = (4 * (numbers + 2_472_670) + 3) // 1461
    return pa.array(np.where(numbers < _FIRST_GREGORIAN_DAY, 38 - years // 100 + years // 400, 0))
