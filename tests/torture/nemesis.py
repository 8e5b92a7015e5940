"""Kills, pauses and restarts the processes of a run, on a seeded schedule."""

import random
import sched
import signal
import time
from collections import Counter
from functools import partial
from itertools import count

from tests.checker.facts import Anomaly
from tests.checker.history import Recorder
from tests.torture.cast import ROLES, WORKLOAD, fork, workload_of
from tests.torture.child import Child

STOPS_PER_KILL = 0.5
PATIENCE_SECONDS = 120
"""A process that takes longer to end when asked is stuck."""


class Nemesis:
    roles = ROLES
    upgrade_at = 0.15
    """How far into a run the store is upgraded. Each process commits long until it is restarted."""

    def __init__(self, location, history, seed):
        self.counts = Counter()
        self.anomalies = []
        self._location, self._history = location, history
        self._random = random.Random(seed)
        self._recorder = Recorder.to_file("nemesis", history)
        self._schedule = sched.scheduler()
        self._numbers = count()
        self._children = []
        self._targets = {}
        """The role of each child that is running and has not been replaced."""

    def run(self, seconds, kills):
        """Return once every kill has been dealt, the time is up, and every process has ended."""
        for role in self.roles:
            self._start(role)
        for strike, times in ((self._kill, kills), (self._stop, round(kills * STOPS_PER_KILL))):
            for turn in range(times):
                self._later(seconds * (turn + self._random.random()) / times, self._aim, strike)
        self._later(seconds * self.upgrade_at, self._upgrade)
        self._later(seconds, lambda: None)
        self._schedule.run()
        for child in self._children:
            child.retire()
        deadline = time.monotonic() + PATIENCE_SECONDS
        for child in self._children:
            self._check_exit(child, child.wait(max(0, deadline - time.monotonic())))

    def close(self):
        for child in self._children:
            child.kill()

    def _later(self, seconds, action, *arguments):
        self._schedule.enter(seconds, 0, action, arguments)

    def _start(self, role):
        name = f"{role.actor.__name__}{next(self._numbers)}"
        child = self._spawn(name, role, self._random.getrandbits(64))
        self._children.append(child)
        self._targets[child] = role

    def _spawn(self, name, role, seed):
        work = partial(Child.play, role=role, workload=self._workload(role), seed=seed)
        return fork(name, self._location, self._history, work)

    def _workload(self, role):
        return workload_of(role, self._history)

    def _upgrade(self):
        self._children.append(
            fork("upgrader", self._location, self._history, lambda _, client: client.upgrade())
        )

    def _aim(self, strike, victim=None, tries=100):
        """Strike in the middle of a call if there is one soon, since a rest is easy to survive.

        The victim is chosen first. Otherwise maintenance, whose calls are long, would end none.
        """
        if victim not in self._targets:
            victim = self._random.choice(list(self._targets) or [None])
        if victim and (victim.is_busy or tries <= 0):
            strike(victim, self._targets.pop(victim))
        else:
            self._later(0.01, self._aim, strike, victim, tries - 1)

    def _kill(self, child, role):
        self._check_exit(child, child.kill(), -signal.SIGKILL)
        self._children.remove(child)
        self._recorder.killed(child.name)
        self.counts["kills"] += 1
        # Without a successor for so long, it is the others who must clear what it left.
        is_late = self._random.random() < 0.2
        self._later(1.5 * WORKLOAD.timeout_seconds if is_late else 0, self._start, role)

    def _stop(self, child, role):
        child.signal(signal.SIGSTOP)
        self.counts["stops"] += 1
        seconds = WORKLOAD.timeout_seconds * self._random.choice((0.1, 0.5, 1.5, 3))
        self._later(seconds, child.signal, signal.SIGCONT)
        if self._random.random() < 0.5:
            self._later(seconds, self._targets.__setitem__, child, role)
        else:
            # It is taken for dead and replaced, and then wakes as a zombie beside its successor.
            self._start(role)
            self._later(seconds + 0.5, child.retire)

    def _check_exit(self, child, code, expected=0):
        if code is None:
            self.anomalies.append(Anomaly("stuck client", f"{child.name} did not end when asked"))
        elif code != expected:
            self.anomalies.append(Anomaly("crash", f"{child.name} ended with status {code}"))
