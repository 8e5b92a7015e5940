"""The processes of a run. Each is forked from a parent that has imported all but opened nothing."""

import json
from dataclasses import replace
from datetime import timedelta

import txstore
from tests.checker import actors
from tests.checker.corrections import PREFIX
from tests.checker.corrections import actors as correcting
from tests.checker.workers import AutomaticWorker, hastened
from tests.torture.child import Child, Role
from txstore.protocol import membership

WORKLOAD = actors.Workload(
    ids={"a": "default", "b": "default", "c": "eu", "d": "default", "e": "eu"},
    erasable=("output", "feed"),
    keys=200,
    once_keys=300,
    timeout_seconds=2,
    vacuum_seconds=(0, 2, 5, 30),
    window=40,
)
WORKLOAD.subscriptions["automatic"] = ("input", "offset")
CORRECTIONS = correcting.Workload(
    topics={
        f"{PREFIX}kept": {"partitions": 2},
        f"{PREFIX}dropped": {"partitions": 2, "correction_retention": timedelta(seconds=5)},
        f"{PREFIX}keyed": {"cleanup": "compact", "compaction_lag": timedelta(seconds=5)},
    },
    ids=dict.fromkeys("fghij", "default"),
    erasable=(f"{PREFIX}dropped",),
    keys=8,
    once_keys=100,
    timeout_seconds=WORKLOAD.timeout_seconds,
    vacuum_seconds=(2, 5, 30),
)


class FileBoard:
    """A board that processes share: a file for each subject, with a line for each note."""

    def __init__(self, folder):
        self._folder = folder

    def post(self, subject, note):
        with (self._folder / f"{subject}.board").open("ab", buffering=0) as file:
            file.write(json.dumps(note).encode() + b"\n")

    def read(self, subject):
        path = self._folder / f"{subject}.board"
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return list(map(json.loads, lines))


def set_up(client):
    WORKLOAD.create(client)
    CORRECTIONS.create(client)


def settle(history, client):
    # Each group is drained from where it stopped, which is too slow for all that a long run made.
    correcting.settle(client, FileBoard(history).read("groups")[-20:])
    actors.settle(client, WORKLOAD)


ROLES = (
    *(Role(actors.Writer, 0.15, id_) for id_ in "abc"),
    *(Role(actors.Worker, 0.15, id_, "by-offset") for id_ in "de"),
    *(Role(AutomaticWorker, 0.05, group="automatic") for _ in range(3)),
    Role(actors.Consumer, 0.03, group="by-commit"),
    Role(actors.PlainWriter, 0.02),
    Role(actors.Reader, 0.06),
    *(Role(actors.Maintainer, 0.06) for _ in range(2)),
    Role(actors.Operator, 0.001),
    Role(correcting.Corrector, 0.1, "f"),
    Role(correcting.Corrector, 0.05, "g"),
    Role(correcting.Reverter, 0.08, "h"),
    *(Role(correcting.Publisher, 0.06, id_) for id_ in "ij"),
    Role(correcting.Reader, 0.04),
    Role(correcting.Follower, 0.03),
    Role(correcting.Maintainer, 0.03),
)


def workload_of(role, history):
    is_correcting = role.actor.__module__ == correcting.__name__
    return replace(CORRECTIONS, board=FileBoard(history)) if is_correcting else WORKLOAD


def fork(name, location, history, work):
    """Return a `Child` that does some work with today's txstore."""

    def connect(_recorder):
        # So that a stop of a few seconds gets an automatic worker taken for dead.
        vars(membership).update(hastened(5))
        # The nemesis has it upgraded in the middle of the run.
        options = location.storage_options
        return txstore.Store(location.url, create=True, format=1, storage_options=options)

    return Child(name, history, connect, work)
