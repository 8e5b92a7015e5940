"""Commits until a small file system is really full, frees some space, and goes on."""

import os
import sys
from itertools import count
from pathlib import Path

import txstore
from tests.torture.ledger import FAILURES, begin_transfer, check_settled, create_ledger


def main(disk):
    ballast = disk / "ballast"
    ballast.write_bytes(bytes(256 * 1024))
    store, committed = create_ledger(disk / "store"), []
    producer = store.producer("settle")
    for number in count():
        transaction = begin_transfer(producer, number, os.urandom(3000))
        try:
            transaction.commit()
        except FAILURES as error:
            failure = error
            break
        committed.append(number)

    ballast.unlink()
    if isinstance(failure, txstore.CommitUnknownError):
        transaction.commit()
    else:
        begin_transfer(producer, number).commit()
    producer.close()
    check_settled(txstore.Store(store.url), [*committed, number])
    assert store.verify() == []
    print(f"After {len(committed)} commits: {failure}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
