"""The producer without an id: idempotent, but not transactional."""

from functools import partial
from types import TracebackType
from typing import Self

from txstore.client.client import Client
from txstore.client.outbox import Outbox, append
from txstore.errors import (
    CommitUnknownError,
    InvalidStateError,
    NotFoundError,
    StorageError,
    TransactionAbortedError,
)
from txstore.protocol.producers import Writer
from txstore.protocol.topic import DataFile, Settings
from txstore.records.casts import Record
from txstore.storage.runtime import parallel


def fresh_writer(client: Client) -> Writer:
    """Return an identity for writing outside transactions."""
    return Writer(int(client.runtime.token()[:15], 16))


class PlainProducer:
    """Appends records that are visible as soon as they are flushed, each exactly once."""

    def __init__(self, client: Client) -> None:
        client.site.check_writable()
        self._client = client
        self._writer = fresh_writer(client)
        self._turn = self._writer.producer_id
        self._outbox = Outbox(client, self._turn)
        self._sequences: dict[str, int] = {}
        self._unsettled: dict[str, tuple[Settings, list[DataFile]]] = {}
        self._is_closed = False

    def write(self, topic: str, data: object, *, partition: int | None = None) -> None:
        """Stage a Spark or pandas DataFrame, Arrow data or a list of dicts."""
        self._open_outbox().write(topic, data, partition)

    def send(self, topic: str, record: Record, *, partition: int | None = None) -> None:
        """Stage one record."""
        self._open_outbox().send(topic, record, partition)

    def delete(self, topic: str, keys: object) -> None:
        """Stage tombstones for some keys of a compacted topic."""
        self._open_outbox().delete(topic, keys)

    def flush(self) -> None:
        """Publish what is staged, topic by topic.

        After a `StorageError` or a `CommitUnknownError`, call it again: no record is lost
        or repeated. If vacuum has made the outcome unknowable, every later call says so too.
        """
        self._settle()
        self._unsettled = {held[0].name: held for held in self._outbox.take()}
        self._turn += 1
        self._outbox = Outbox(self._client, self._turn)
        self._settle()

    def close(self) -> None:
        """Flush, and take no more records."""
        self.flush()
        self._is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    def _open_outbox(self) -> Outbox:
        if self._is_closed:
            raise InvalidStateError("This producer is closed. Get another from store.producer().")
        return self._outbox

    def _settle(self) -> None:
        topics = list(self._unsettled)
        answers = parallel(self._client.runtime, [partial(self._append, topic) for topic in topics])
        # Refused records must not hold up later ones, but they go only as the caller is told.
        self._unsettled = {}
        if refusals := [error for error in answers if error]:
            raise type(refusals[0])(" ".join(map(str, refusals))) from None

    def _append(self, topic: str) -> TransactionAbortedError | NotFoundError | None:
        """Publish one topic's files, or return why it will never take them."""
        settings, files = self._unsettled[topic]
        sequence = self._sequences.get(topic, 0)
        try:
            append(self._client, settings, self._writer, sequence, files)
        except StorageError as error:
            raise CommitUnknownError(
                f'Records may or may not have reached topic "{topic}". Call flush() again, which '
                f"will not repeat them. {error}"
            ) from error
        except (TransactionAbortedError, NotFoundError) as refusal:
            return refusal
        self._sequences[topic] = sequence + 1
        del self._unsettled[topic]
        return None
