"""The command's exit codes. Those that the Spark jobs have mean the same there."""

from txstore import errors
from txstore.spark.jobs import FAILED, FENCED, TRY_AGAIN

__all__ = ["BROKEN_PIPE", "DAMAGED", "FAILED", "STUCK", "USAGE", "code_of"]

USAGE = 2
NOT_FOUND = 4
STUCK = 5
DAMAGED = 6
UNKNOWN_OUTCOME = 7
BROKEN_PIPE = 141

_CODES: dict[type[errors.TxStoreError], int] = {
    errors.ProducerFencedError: FENCED,
    errors.NotFoundError: NOT_FOUND,
    errors.CorruptStoreError: DAMAGED,
    errors.DataLossError: DAMAGED,
    errors.CommitUnknownError: UNKNOWN_OUTCOME,
    errors.StorageError: TRY_AGAIN,
    errors.TransactionAbortedError: TRY_AGAIN,
    errors.SnapshotExpiredError: TRY_AGAIN,
}


def code_of(error: errors.TxStoreError) -> int:
    """Return the exit code that tells a script what to do about an error."""
    return next((code for kind, code in _CODES.items() if isinstance(error, kind)), FAILED)
