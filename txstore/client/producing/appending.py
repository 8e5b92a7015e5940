"""Staged files are nobody's until a topic's log names them.

Transactions and plain producers both check here that their files are still in the store, and then
append them. Corrections and drafts need more, which is in `guarded_append`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from txstore.client.client import Client
from txstore.client.targets import TargetWrite
from txstore.protocol.appends import Marking, plan_append, plan_markers
from txstore.protocol.paths import is_older
from txstore.protocol.producers import Span, Writer
from txstore.protocol.registrations import Registration
from txstore.protocol.topic import DataFile, Settings, Topic, TopicAction
from txstore.storage.files.datafiles import TopicFiles
from txstore.storage.log.checkpoints import LogState
from txstore.storage.log.witnesses import Check


def check_uploaded(
    client: Client,
    settings: Settings,
    files: Sequence[DataFile],
    is_appended: Callable[[Topic], bool] = lambda _topic: False,
) -> None:
    """Raise if the store has been put back to a copy from before the newest of these files.

    No log names a staged file yet, so checking the logs would not show that it has gone.
    `is_appended` tells whether an earlier attempt has given the files to the topic after all.
    """
    if not files:
        return
    storage, newest = client.storage, max(files, key=lambda file: file.name)
    key = TopicFiles(storage, settings).key(newest)
    if storage.retry(lambda: storage.backend.first_of([key])) is None:
        # If vacuum has deleted it, the append will be refused, and will say so. A file that was
        # appended and then replaced may be deleted whatever time its name says.
        topic = client.logs.topic(settings.name).refresh().head
        if not is_older(newest.name, topic.horizon_micros) and not is_appended(topic):
            client.logs.witnesses.refuse(key)


def append(
    client: Client,
    settings: Settings,
    writer: Writer,
    sequence: int,
    files: Sequence[DataFile],
    check: Check | None = None,
    put_off: Registration | None = None,
    carried: Sequence[Marking] = (),
) -> Mapping[int, Span]:
    """Add staged files to their topic with one log entry, and return the offsets they took.

    `carried` are other transactions' markers, which go into the same entry if they are missing.
    """
    plan = partial(
        plan_append,
        staged_for=settings,
        writer=writer,
        sequence=sequence,
        files=files,
        at_micros=client.runtime.now_micros(),
    )
    log = client.logs.topic(settings.name)

    def decide(state: LogState[Topic]) -> Sequence[TopicAction]:
        marked = plan_markers(state.head, carried) if carried else []
        appended = plan(log.preview(state, marked).head)
        return [*marked, *appended] if appended else []

    writers = [writer, *(marker.writer for marker, _ in carried)]
    write = TargetWrite(client.logs, log, writers, decide, put_off)
    return write.run(check).producers.known[writer.producer_id].offsets
