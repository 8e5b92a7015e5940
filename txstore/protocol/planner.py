"""The read planner: from a topic's state to files, offset bounds and hidden ranges."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from txstore.errors import DataLossError, SnapshotExpiredError
from txstore.protocol.machine import NEVER
from txstore.protocol.producers import Span, Writer
from txstore.protocol.pruning import Conditions, may_match
from txstore.protocol.topic import DataFile, Partition, Range, Settings, Topic

Isolation = Literal["read_committed", "read_uncommitted"]


class Contents(Struct, frozen=True):
    """A partition's files and ranges, or those from some offset on, each in offset order."""

    files: tuple[DataFile, ...]
    ranges: tuple[Range, ...]

    @classmethod
    def of(cls, partition: Partition, items: Iterable[object]) -> "Contents":
        """Sort a partition's inventory, and add the open ranges from its head."""
        ordered = sorted(
            (item for item in (*items, *partition.open) if isinstance(item, DataFile | Range)),
            key=lambda item: item.start,
        )
        return cls(
            tuple(item for item in ordered if isinstance(item, DataFile)),
            tuple(item for item in ordered if isinstance(item, Range)),
        )

    def ranges_in(self, start: int, end: int) -> tuple[Range, ...]:
        """Return the ranges that overlap some offsets."""
        first = bisect_right(self.ranges, start, key=lambda taken: taken.end)
        return self.ranges[first : bisect_left(self.ranges, end, key=lambda taken: taken.start)]

    def files_in(self, start: int, end: int) -> tuple[DataFile, ...]:
        """Return the files that overlap some offsets."""
        first = bisect_right(self.files, start, key=lambda file: file.end)
        return self.files[first : bisect_left(self.files, end, key=lambda file: file.start)]


class Cut(Struct, frozen=True):
    """Which transactions a snapshot shows."""

    stamps: dict[str, int]
    """The last visible stamp of each transaction group, and of plain records."""
    prepared: dict[Writer, int] = {}
    """The stamps of the commits that may still lack markers."""


class Window(Struct, frozen=True):
    """The stamps that a read keeps: `since` up to but not including `until`, within a cut."""

    since_micros: int = 0
    until_micros: int = NEVER
    cuts: dict[str, int] | None = None

    def bounds(self, group: str) -> tuple[int, int]:
        """Return the first stamp of a group that is kept, and the first after it that is not."""
        # A group that a snapshot did not see had committed nothing by then.
        cut = NEVER - 1 if self.cuts is None else self.cuts.get(group, -1)
        return self.since_micros, min(self.until_micros, cut + 1)

    def keeps(self, group: str, stamp_micros: int) -> bool:
        """Whether a record with this stamp is kept."""
        since, until = self.bounds(group)
        return since <= stamp_micros < until


class Selection(Struct, frozen=True, kw_only=True):
    """What a reader asks for."""

    visibility: Isolation | Cut = "read_committed"
    starts: dict[int, int] = {}
    ends: dict[int, int] = {}
    since_micros: int = 0
    until_micros: int = NEVER
    conditions: Conditions | None = None
    prune: bool = True


class FileScan(Struct, frozen=True):
    """The records to take from one file: those from `start` to `end` that are not hidden."""

    file: DataFile
    start: int
    end: int
    hidden: tuple[Span, ...] = ()
    ranges: tuple[Range, ...] = ()
    """Who wrote the records that do not say so themselves."""
    check_stamps: bool = False
    """Whether the records that carry a stamp must also pass the plan's window."""

    @property
    def is_whole(self) -> bool:
        """Whether every record of the file is taken."""
        bounded = self.start > self.file.start or self.end < self.file.end
        return not (bounded or self.hidden or self.check_stamps)

    def spans(self) -> list[Span]:
        """Return the offsets that are left between the hidden ones."""
        edges = [self.start, *(edge for span in self.hidden for edge in span), self.end]
        return [span for span in zip(edges[::2], edges[1::2], strict=True) if span[0] < span[1]]


class Plan(Struct, frozen=True):
    """Everything that an engine needs to read. Each file appears once."""

    settings: Settings
    scans: tuple[FileScan, ...]
    window: Window = Window()
    prune: bool = True
    """Whether an engine may leave out the steps that would change nothing."""


def plan_read(
    topic: Topic, settings: Settings, contents: Mapping[int, Contents], selection: Selection
) -> Plan:
    """Plan a read of some partitions, by partition and then by offset."""
    cut = selection.visibility if isinstance(selection.visibility, Cut) else None
    window = Window(selection.since_micros, selection.until_micros, cut.stamps if cut else None)
    if cut:
        check_not_compacted_away(topic, settings, cut)
    scans = []
    for index, held in sorted(contents.items()):
        partition = topic.partitions[index]
        if index in selection.starts:
            check_not_lost(settings, index, selection.starts[index], partition.lost_end)
        is_stable = selection.visibility == "read_committed"
        limit = partition.last_stable_offset if is_stable else partition.end
        start, end = selection.starts.get(index, 0), min(limit, selection.ends.get(index, limit))
        for file in held.files_in(start, end) if start < end else ():
            scan = scan_file(file, held, start, end, selection.visibility, window)
            if not selection.prune or _may_show(scan, window, selection.conditions):
                scans.append(scan)
    return Plan(settings, tuple(scans), window, selection.prune)


def scan_file(
    file: DataFile,
    contents: Contents,
    start: int,
    end: int,
    visibility: Isolation | Cut,
    window: Window,
) -> FileScan:
    """Work out which of a file's records between two offsets a reader sees."""
    start, end = max(start, file.start), min(end, file.end)
    ranges = contents.ranges_in(start, end)
    if isinstance(visibility, Cut):
        ranges = tuple(_as_decided(taken, visibility) for taken in ranges)
    hidden = join_spans(
        (max(start, taken.start), min(end, taken.end))
        for taken in ranges
        if not (taken.outcome == "committed" or visibility == "read_uncommitted")
        or not window.keeps(taken.writer.group, taken.stamp_micros)
    )
    stamps = file.stored.stamps if file.stored else {}
    check = not all(window.keeps(group, stamp) for group in stamps for stamp in stamps[group])
    return FileScan(file, start, end, hidden, ranges, check)


def join_spans(spans: Iterable[Span]) -> tuple[Span, ...]:
    """Join the ones that touch among ascending spans."""
    joined: list[Span] = []
    for start, end in spans:
        if joined and joined[-1][1] == start:
            joined[-1] = (joined[-1][0], end)
        else:
            joined.append((start, end))
    return tuple(joined)


def check_not_lost(settings: Settings, partition: int, start: int, lost_end: int) -> None:
    """Refuse to read from an offset if retention has dropped a visible record at or after it."""
    if start < lost_end:
        raise DataLossError(
            f'Retention dropped offsets {start} to {lost_end - 1} of topic "{settings.name}", '
            f"partition {partition}, before they were read. To go on without them, start from "
            "the earliest record; to avoid this, lengthen the topic's retention."
        )


def check_not_compacted_away(topic: Topic, settings: Settings, cut: Cut) -> None:
    """Refuse a cut from before a record that may have displaced one which the cut shows."""
    for group, stamp in topic.compacted_stamps.items():
        if stamp > cut.stamps.get(group, -1):
            raise SnapshotExpiredError(
                f'Topic "{settings.name}" has been compacted by key since this snapshot. Take a '
                "new one, or set the topic's compaction_lag to keep recent snapshots readable."
            )


def _as_decided(taken: Range, cut: Cut) -> Range:
    stamp = cut.prepared.get(taken.writer) if taken.outcome == "open" else None
    return taken if stamp is None else replace(taken, outcome="committed", stamp_micros=stamp)


def _may_show(scan: FileScan, window: Window, conditions: Conditions | None) -> bool:
    file = scan.file
    if conditions is not None and not may_match(conditions, file.statistics, file.rows):
        return False
    spans = scan.spans()
    if spans and file.stored and spans[-1][1] <= file.stored.end:
        return any(
            _overlap(window.bounds(group), stamps) for group, stamps in file.stored.stamps.items()
        )
    return bool(spans)


def _overlap(bounds: tuple[int, int], stamps: Sequence[int]) -> bool:
    return max(bounds[0], stamps[0]) < min(bounds[1], stamps[1] + 1)
