import json
import sys
from typing import NamedTuple

import pyarrow as pa
import pytest

from txstore import cli


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def refusal(self):
        """The one line of a command that failed."""
        (line,) = self.err.splitlines()
        assert self.code in (1, 2)
        assert self.out == ""
        return line


@pytest.fixture
def run(capsys):
    """Run a command line in this process."""

    def run(*arguments):
        return Ran(cli.run([str(each) for each in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def tx(run, store):
    """Run a command on the store."""
    return lambda command, *arguments: run(command, store.url, *arguments)


@pytest.fixture
def program():
    """The words that start the command as a process."""
    return [sys.executable, "-m", "txstore.cli"]


@pytest.fixture
def events(store):
    """A topic of one column, and a function that commits ids to it."""
    store.create_topic("events", [("id", pa.int64())])

    def commit(*ids):
        with store.producer("writer") as producer, producer.transaction() as txn:
            txn.write("events", [{"id": each} for each in ids])

    return commit
