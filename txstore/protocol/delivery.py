"""What a consumer or a stream takes next from a topic, in offset order or commit order."""

import heapq
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from txstore.errors import DataLossError
from txstore.protocol.offsets import Order, Position
from txstore.protocol.planner import (
    Contents,
    FileScan,
    Plan,
    Window,
    check_not_lost,
    join_spans,
    scan_file,
)
from txstore.protocol.producers import Writer
from txstore.protocol.topic import DataFile, Partition, Range, Settings, Topic


class FileIndex(Protocol):
    """What only a file made by maintenance can tell: the manifests no longer do."""

    def count(self, file: DataFile, start: int, end: int) -> int:
        """Return how many records the file has between two offsets."""

    def skip(self, file: DataFile, start: int, records: int) -> int:
        """Return the offset just after so many records from an offset."""

    def ranges(self, file: DataFile) -> Sequence[Range]:
        """Return the ranges that the file stores, sorted by their `last`."""


class Run(NamedTuple):
    """Visible records that lie in one file and are delivered together."""

    file: DataFile
    start: int
    end: int
    stamp_micros: int
    writer: Writer | None = None
    marker: int | None = None

    def before(self, offset: int) -> tuple[int, int]:
        """Return the commit-order position that comes just before one of its offsets."""
        return (offset if self.marker is None else self.marker, offset)


def position_at(settings: Settings, partition: Partition, order: Order, offset: int) -> Position:
    """Return the position before an offset. In commit order, that is before the place there."""
    if order == "offset":
        return Position(settings.id, offset, None, partition.log_start)
    return Position(settings.id, 0, offset, partition.log_start)


def end_position(settings: Settings, partition: Partition, order: Order) -> Position:
    """Return the position after everything that can be delivered now."""
    offset = partition.last_stable_offset if order == "offset" else partition.end
    return position_at(settings, partition, order, offset)


def rank(position: Position) -> tuple[int, int]:
    """Return a key that sorts positions of one order."""
    return (position.offset if position.place is None else position.place, position.offset)


def check_position(topic: Topic, settings: Settings, index: int, position: Position) -> None:
    """Refuse to go on from a position if records that were owed to it are gone."""
    if position.topic_id != settings.id:
        raise DataLossError(
            f'Topic "{settings.name}" was deleted and created again while it was being read. '
            "Start a new consumer or stream to read the new topic."
        )
    partition = topic.partitions[index]
    if position.place is None:
        check_not_lost(settings, index, position.offset, partition.lost_end)
    elif partition.lost_end > position.log_start and rank(position) <= partition.lost_last:
        # A transaction's records lie before its marker, so the offsets alone cannot tell.
        check_not_lost(settings, index, position.log_start, partition.lost_end)


def runs_between(
    contents: Contents, index: FileIndex, start: Position, end: Position
) -> Iterator[Run]:
    """Yield a partition's runs from one position to another, in the positions' order."""
    if start.place is None:
        return _by_offset(contents, start.offset, end.offset)
    return _by_commit(contents, index, rank(start), rank(end))


def take(
    sources: Mapping[int, Iterator[Run]], index: FileIndex, limit: int | None, *, whole: bool
) -> tuple[list[Run], dict[int, Run]]:
    """Take up to `limit` records, oldest first. Also return each unfinished partition's next run.

    With `whole`, go past the limit until no transaction is split, across partitions too.
    """
    taken: list[Run] = []
    heap: list[tuple[int, int, Run]] = []

    def push(run: Run | None) -> None:
        if run:
            heapq.heappush(heap, (run.stamp_micros, run.file.partition, run))

    for runs in sources.values():
        push(next(runs, None))
    while heap and (limit is None or limit > 0):
        _, partition, run = heapq.heappop(heap)
        count = 0 if limit is None else index.count(run.file, run.start, run.end)
        if limit is not None and count > limit:
            middle = index.skip(run.file, run.start, limit)
            taken.append(run._replace(end=middle))
            push(run._replace(start=middle))
            break
        limit = None if limit is None else limit - count
        taken.append(run)
        push(next(sources[partition], None))
    if not whole:
        return taken, {partition: run for _, partition, run in heap}
    left = {partition: [run, *sources[partition]] for _, partition, run in heap}
    taken += _finish_transactions(taken, left)
    return taken, {partition: runs[0] for partition, runs in left.items() if runs}


def position_before(run: Run, position: Position) -> Position:
    """Move a position up to a run."""
    place = None if position.place is None else run.before(run.start)[0]
    return replace(position, offset=run.start, place=place)


def plan_runs(settings: Settings, contents: Mapping[int, Contents], runs: Iterable[Run]) -> Plan:
    """Plan a read of exactly these runs, by partition and then by offset."""
    by_file: dict[str, list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.file.partition, run.start)):
        by_file.setdefault(run.file.name, []).append(run)
    scans = []
    for group in by_file.values():
        file, spans = group[0].file, join_spans((run.start, run.end) for run in group)
        start, end = spans[0][0], spans[-1][1]
        hidden = tuple((a[1], b[0]) for a, b in pairwise(spans))
        ranges = contents[file.partition].ranges_in(start, end)
        scans.append(FileScan(file, start, end, hidden, ranges))
    return Plan(settings, tuple(scans))


def _by_offset(contents: Contents, start: int, end: int) -> Iterator[Run]:
    for file in contents.files_in(start, end) if start < end else ():
        scan = scan_file(file, contents, start, end, "read_committed", Window())
        stored = [low for low, _ in file.stored.stamps.values()] if file.stored else []
        stamp = min([*stored, *(taken.stamp_micros for taken in scan.ranges)], default=0)
        for span in scan.spans():
            yield Run(file, *span, stamp)


def _by_commit(
    contents: Contents, index: FileIndex, start: tuple[int, int], end: tuple[int, int]
) -> Iterator[Run]:
    # No record's place is before its offset, so a file is opened only when its turn has come.
    waiting: list[tuple[tuple[int, int], Run, Iterator[Run]]] = []

    def push(runs: Iterator[Run]) -> None:
        if run := next(runs, None):
            heapq.heappush(waiting, (run.before(run.start), run, runs))

    def drain(place: int) -> Iterator[Run]:
        while waiting and waiting[0][0][0] < place:
            _, run, runs = heapq.heappop(waiting)
            yield run
            push(runs)

    for file in contents.files_in(0, end[0] + 1):
        yield from drain(file.start)
        listed = sorted(contents.ranges_in(file.start, file.end), key=lambda taken: taken.last)
        push(_clip(file, listed, start, end))
        if file.stored and file.stored.last >= start:
            push(_clip(file, index.ranges(file), start, end))
    yield from drain(end[0] + 1)


def _clip(
    file: DataFile, ranges: Sequence[Range], start: tuple[int, int], end: tuple[int, int]
) -> Iterator[Run]:
    """Yield the committed parts of a file's ranges that lie between two positions."""
    for at in range(bisect_left(ranges, start, key=lambda taken: taken.last), len(ranges)):
        taken = ranges[at]
        if taken.outcome != "committed":
            continue
        first = max(taken.start, file.start, _first_at(taken, start))
        last = min(taken.end, file.end, _first_at(taken, end))
        if first < last:
            yield Run(file, first, last, taken.stamp_micros, taken.writer, taken.marker)


def _first_at(taken: Range, position: tuple[int, int]) -> int:
    """Return the offset from which a range's records are at or after a position."""
    place, offset = position
    if taken.marker is None:
        return place
    if taken.marker == place:
        return offset
    return taken.start if taken.marker > place else taken.end


def _finish_transactions(taken: Sequence[Run], left: dict[int, list[Run]]) -> list[Run]:
    """Move out of `left` the rest of each begun transaction, and whatever comes before it."""
    begun = {run.writer for run in taken if run.marker is not None}
    extra: list[Run] = []
    while True:
        before = len(extra)
        for runs in left.values():
            count = max((at + 1 for at, run in enumerate(runs) if run.writer in begun), default=0)
            begun |= {run.writer for run in runs[:count] if run.marker is not None}
            extra += runs[:count]
            del runs[:count]
        if len(extra) == before:
            return extra
