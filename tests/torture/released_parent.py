"""The parent of a run's released processes, and their actors. It runs on the released txstore.

The release cannot open an upgraded store. So the parent opens it beforehand, as a server that
forks its workers would, and a child that is refused goes on with the `Store` that it inherited.
"""

import logging
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiobotocore.session import AioSession

import txstore
from tests.checker import actors
from tests.torture.child import Child, Role

REFUSED_REST_SECONDS = 0.05


class Persistent(actors.Actor):
    """Goes on after a refusal, in the logs that are still open to it."""

    def step(self):
        with suppress(txstore.TxStoreError):
            try:
                self.act()
            except txstore.UnsupportedFormatError:
                # Whatever was refused must stay right if it is used again, but may never work.
                if self.chance(0.5):
                    self.producer = self.consumer = None
                self.sleep(REFUSED_REST_SECONDS)


class Maintainer(actors.Maintainer):
    def act(self):
        # One log that is closed to it stops a vacuum of the whole store before it deletes a file.
        if self.chance(0.3):
            topic = self.pick(self.workload.topics)
            self.client.vacuum(self.pick(self.workload.vacuum_seconds), topic)
        else:
            super().act()


class Parent:
    def __init__(self, packages, url, storage_options, history, workload):
        """`packages` is where the release is installed. `workload` has a `Workload`'s fields."""
        # The nemesis ends the children through this process, after Ctrl-C too.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        logging.getLogger("txstore").setLevel(logging.ERROR)
        self._packages, self._history = packages, history
        self._workload = actors.Workload(**workload)
        # The session keeps botocore's description of S3, which is most of what a start would cost.
        options = storage_options and storage_options | {"session": AioSession()}
        self._open = partial(txstore.Store, url, storage_options=options)
        self._inherited = self._open()
        self.children = {}

    def start(self, name, actor, core_share, id_, group, seed):
        kind = Maintainer if actor == "Maintainer" else getattr(actors, actor)
        role = Role(type(actor, (Persistent, kind), {}), core_share, id_, group)
        work = partial(Child.play, role=role, workload=self._workload, seed=seed)
        self.children[name] = Child(name, self._history, self._connect, work)

    def _connect(self, recorder):
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "txstore":
                assert Path(module.__file__).is_relative_to(self._packages), module.__file__
        try:
            return recorder.call("open", self._open, released=True)
        except (txstore.UnsupportedFormatError, txstore.StorageError):
            return self._inherited
