"""Many producers write to one topic at once, and every record needs an offset of its own.

These functions plan, from a topic's head and with no I/O, which offsets an append or a marker
takes. One that the topic already has is planned as nothing, so it is safe to send again.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from txstore.errors import Advice, NotFoundError, TransactionAbortedError
from txstore.protocol.producers import Marker, Writer, check_horizon
from txstore.protocol.topic import Appended, DataFile, Marked, Settings, Topic, oldest_micros

Marking = tuple[Marker, Sequence[int]]
"""A transaction's marker, and the partitions that it has registered in one topic."""


def settings_of(topic: Topic, name: str) -> Settings:
    """Return a topic's settings if it exists under exactly this name."""
    if topic.settings is None:
        raise NotFoundError(
            f'There is no topic "{name}".',
            advice=Advice(
                python="Create it, or check store.topics().",
                command_line="Create it with `txstore create` or `txstore produce --create`, or "
                "check `txstore topics`.",
            ),
        )
    if topic.settings.name != name:
        raise NotFoundError(f'There is no topic "{name}". Did you mean "{topic.settings.name}"?')
    return topic.settings


def check_partition(settings: Settings, partition: object) -> int:
    """Return a partition's number if the topic has it."""
    if type(partition) is not int or not 0 <= partition < settings.partitions:
        raise NotFoundError(
            f'Topic "{settings.name}" has no partition {partition!r:.80}: '
            f"they go from 0 to {settings.partitions - 1}."
        )
    return partition


def check_same_topic(topic: Topic, staged_for: Settings) -> Settings:
    """Return a topic's settings, if it is still the topic that some files were staged for."""
    settings = settings_of(topic, staged_for.name)
    if settings.id != staged_for.id:
        raise TransactionAbortedError(
            f'Topic "{staged_for.name}" was deleted and created again while records were being '
            "written to it. Write them again."
        )
    return settings


def check_not_deleted(appended_under: Settings, current: Settings | None) -> None:
    """Refuse to go on with a transaction whose earlier records went with a deleted topic."""
    if current is None or current.id != appended_under.id:
        raise TransactionAbortedError(
            f'Topic "{appended_under.name}" was deleted after this transaction had flushed records '
            "to it, and they went with it. Run the transaction again."
        )


def plan_append(
    topic: Topic,
    staged_for: Settings,
    writer: Writer,
    sequence: int,
    files: Sequence[DataFile],
    at_micros: int,
) -> list[Appended]:
    """Give staged files their offsets, unless this very append has them already."""
    begun = oldest_micros(files)
    if topic.producers.is_repeat(writer, sequence, begun):
        return []
    check_same_topic(topic, staged_for)
    check_horizon(f'topic "{staged_for.name}"', begun, topic.horizon_micros)
    ends: dict[int, int] = {}
    placed = []
    for file in files:
        start = ends.get(file.partition, topic.partitions[file.partition].end)
        ends[file.partition] = start + file.rows
        placed.append(replace(file, start=start, end=start + file.rows))
    return [Appended(writer, sequence, max(at_micros, topic.last_stamp_micros + 1), tuple(placed))]


def plan_markers(topic: Topic, markers: Sequence[Marking]) -> list[Marked]:
    """Write transactions' markers in the order given, each in all its registered partitions."""
    ends = [partition.end for partition in topic.partitions]
    planned = []
    for marker, partitions in markers:
        # Anyone may finish a transaction, so repeats are routine and must not take an offset.
        if topic.producers.is_closed(marker.writer):
            continue
        # If the topic was deleted meanwhile, it may have fewer partitions or none. The marker is
        # still written, so that a late append of this transaction is refused.
        offsets = {index: ends[index] for index in partitions if index < len(ends)}
        for index in offsets:
            ends[index] += 1
        planned.append(Marked(marker, offsets))
    return planned
