"""A run in which processes of the released commit work beside today's, through an upgrade.

A log is closed to the release once a producer that may commit short has used it. Left alone,
today's restarted writers would close every log within a second of the upgrade. So they move to the
topics one by one, and some released processes have a transaction group and a consumer group that
only they write to. The others share theirs with today's processes, and so lose them at once.
"""

import math
from dataclasses import asdict, replace

from tests.checker import actors
from tests.checker.facts import COMMITTED
from tests.checker.workers import AutomaticWorker
from tests.support.released import ROOT
from tests.torture import cast
from tests.torture.child import Role
from tests.torture.nemesis import Nemesis

# With corrections or `sequence_by`, the release could never maintain or verify the whole store.
WORKLOAD = replace(
    cast.WORKLOAD,
    topics={topic: cast.WORKLOAD.topics[topic] for topic in ("input", "output", "state")},
    ids=cast.WORKLOAD.ids | {"p": "released", "q": "released", "r": "eu"},
    subscriptions=cast.WORKLOAD.subscriptions | {"released": ("input", "offset")},
    erasable=("output",),
)
MOVES_AT = (0.25, 0.55, 0.85)
"""How far into a run today's new writers get each topic. They get the first before the upgrade."""


class ReleasedRole(Role):
    """A role that the released txstore plays."""


class Recoverer(actors.Actor):
    """Finishes released transactions that have a closed log among their targets, as they cannot."""

    def act(self):
        self.client.recover()
        self.sleep(0.5)


ROLES = (
    *(Role(actors.Writer, 0.1, id_) for id_ in "abc"),
    *(Role(actors.Worker, 0.1, id_, "by-offset") for id_ in "de"),
    Role(AutomaticWorker, 0.05, group="automatic"),
    Role(actors.Consumer, 0.03, group="by-commit"),
    Role(actors.Reader, 0.06),
    Role(actors.Maintainer, 0.06),
    Role(actors.Operator, 0.001),
    Role(Recoverer, 0.05),
    ReleasedRole(actors.Writer, 0.05, "a"),
    ReleasedRole(actors.Writer, 0.15, "p"),
    ReleasedRole(actors.Worker, 0.15, "q", "released"),
    ReleasedRole(actors.Worker, 0.1, "r", "by-offset"),
    ReleasedRole(actors.Consumer, 0.03, group="by-commit"),
    ReleasedRole(actors.PlainWriter, 0.02),
    ReleasedRole(actors.Reader, 0.1),
    ReleasedRole(actors.Maintainer, 0.1),
    ReleasedRole(actors.Operator, 0.001),
)
_START_PARENT = """
import sys
sys.path.insert(0, root)
from tests.torture.released_parent import Parent
parent = Parent(*arguments)
"""


def set_up(client):
    WORKLOAD.create(client)


def settle(client):
    actors.settle(client, WORKLOAD)


class MixedNemesis(Nemesis):
    roles = ROLES
    upgrade_at = 0.3

    def __init__(self, location, history, seed, release):
        super().__init__(location, history, seed)
        self._release = release
        self._parent = None
        self._workload_of_writers = WORKLOAD

    def run(self, seconds, kills):
        url, options = self._location
        options = options and {name: at for name, at in options.items() if name != "session"}
        packages, history = str(self._release.packages), str(self._history)
        arguments = (packages, url, options, history, asdict(WORKLOAD))
        self._parent = self._release.interpreter(root=str(ROOT), arguments=arguments)
        self._parent.run(_START_PARENT)
        # The input comes last, since workers and consumers can do nothing without it.
        topics = [*self._random.sample(("output", "state"), 2), "input"]
        for count, at in enumerate(MOVES_AT, 1):
            self._later(seconds * at, self._move_writers, topics[:count])
        super().run(seconds, kills)

    def close(self):
        try:
            super().close()
        finally:
            self._release.close()

    def _move_writers(self, topics):
        options = {topic: WORKLOAD.topics[topic] for topic in topics}
        self._workload_of_writers = replace(WORKLOAD, topics=options)

    def _workload(self, role):
        return self._workload_of_writers if issubclass(role.actor, actors.Writer) else WORKLOAD

    def _spawn(self, name, role, seed):
        if isinstance(role, ReleasedRole):
            return ReleasedChild(self._parent, f"Released{name}", role, seed)
        return super()._spawn(name, role, seed)


class ReleasedChild:
    """Stands for a `Child` of the released parent."""

    def __init__(self, parent, name, role, seed):
        self.name, self._parent = name, parent
        parent.run("parent.start(*what)", what=[name, role.actor.__name__, *role[1:], seed])

    @property
    def is_busy(self):
        return self._ask("is_busy")

    def signal(self, number):
        self._ask(f"signal({number:d})")

    def retire(self):
        self._ask("retire()")

    def wait(self, seconds):
        return self._ask(f"wait({seconds})")

    def kill(self):
        return self._parent.run("parent.children.pop(name).kill()", name=self.name)

    def _ask(self, what):
        return self._parent.run(f"parent.children[name].{what}", name=self.name)


def work_of_released(facts):
    """Count what the released processes did before the upgrade, and after it."""
    upgraded = min((op.end for op in facts.done("upgrade")), default=math.inf)
    calls = [op for op in facts.operations if op.process in facts.released]
    refused = [op for op in calls if op.error == "UnsupportedFormatError"]
    by_logs = [op for op in refused if op.f != "open"]
    closed = min((op.end for op in by_logs), default=math.inf)
    committed = {
        each.name: each.asked
        for each in facts.transactions.values()
        if each.begin.process in facts.released
        and each.start
        and each.records
        and each.outcome == COMMITTED
    }
    counts = {
        "kills of released processes": sum(
            op.args["victim"].startswith("Released") for op in facts.all("killed")
        ),
        "released commits before the upgrade": sum(at < upgraded for at in committed.values()),
        "released commits after the upgrade": sum(at > upgraded for at in committed.values()),
        "released commits after a log had closed": sum(at > closed for at in committed.values()),
    }
    for f in ("read", "poll", "compact", "vacuum"):
        done = sum(op.f == f and op.is_ok and op.start > closed for op in calls)
        counts[f"released {f}s after a log had closed"] = done
    cut_short = {op.args["transaction"] for op in refused if op.f == "commit"}
    return counts | {
        "released calls with UnsupportedFormatError": len(refused),
        "of those, openings of the store": len(refused) - len(by_logs),
        "of those, commits": sum(op.f == "commit" for op in refused),
        "transactions that committed in spite of it": len(cut_short & committed.keys()),
    }
