"""Every error that txstore raises, sorted by what the caller does next."""


class TxStoreError(Exception):
    """The base of all txstore errors."""


class ProducerFencedError(TxStoreError):
    """Another instance has taken this transactional id. Stop this one."""


class TransactionAbortedError(TxStoreError):
    """The transaction did not commit and never will. Run it again."""


class CommitUnknownError(TxStoreError):
    """The commit may have happened. Call `commit()` again, or start a new producer."""


class SnapshotExpiredError(TxStoreError):
    """Maintenance has removed something that this read needs. Read again from a new snapshot."""


class StorageError(TxStoreError):
    """The disk or bucket failed. Retry later; the cause is chained."""


class SchemaError(TxStoreError):
    """Records, filters or a schema do not fit the topic. Fix the program."""


class NotFoundError(TxStoreError):
    """The store, topic, partition or id does not exist."""


class InvalidStateError(TxStoreError):
    """The call or its arguments are not allowed here. Fix the program."""


class UnsupportedFormatError(TxStoreError):
    """The store uses a feature that this version lacks. Upgrade txstore."""


class DataLossError(TxStoreError):
    """Going on would skip records that were never read. A person must decide."""


class CorruptStoreError(TxStoreError):
    """A file of the store is missing or damaged. A person must look."""


def public_name(error: Exception) -> str:
    """Return the name under which an error is documented, which is never a subclass's."""
    kinds = (kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    return next(kinds, type(error)).__name__
