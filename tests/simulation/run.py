"""One seed: a random cast of clients under random faults, then a calm end, then the verdict."""

from collections import Counter
from datetime import timedelta
from typing import NamedTuple

from tests.checker.recorded import EPOCH
from tests.simulation import appends, corrections, feeds, workers
from tests.simulation.changed_store import ChangedStoreRun
from tests.simulation.faults import FaultyNetwork, Network
from tests.simulation.scheduler import Killed
from tests.simulation.sharing import SharingPlot
from tests.simulation.shortcuts import open_data_files_once, skip_log_parquet
from tests.simulation.world import World
from txstore import StorageError
from txstore.client.producing import pacing
from txstore.maintenance import erasure
from txstore.protocol.upkeep import merging
from txstore.storage.files import staging
from txstore.storage.log import lists, log, shared_reads, turns

WORKLOADS = ("both", "appends", "corrections", "restores", "workers", "sharing", "feeds")
"""With "both", every fourth seed has corrections, every tenth a store that is changed, every tenth
automatic workers, and every twentieth shared tables."""


class Outcome(NamedTuple):
    seed: int
    anomalies: list
    counts: Counter
    trace: str | None


def simulate(seed, *, workload="both", trace=False):
    """Run a seed. The outcome has a trace if that is asked for, or if anything went wrong."""
    with World(seed) as world:
        is_corrections = workload == "corrections" or (workload == "both" and seed % 4 == 0)
        if workload == "restores" or (workload == "both" and seed % 10 == 9):
            run = ChangedStoreRun(world)
        elif workload == "workers" or (workload == "both" and seed % 10 == 3):
            run = _Run(world, workers)
        elif workload == "feeds":
            run = _Run(world, feeds)
        elif workload == "sharing" or (workload == "both" and seed % 20 == 7):
            run = _Run(world, SharingPlot(world.random.choice((appends, corrections))))
        else:
            run = _Run(world, corrections if is_corrections else appends)
        try:
            run.play()
        except Exception as error:
            world.crashed(error)
        anomalies = world.anomalies()
        counts = Counter({f"fault: {name}": n for name, n in run.network.injected.items()})
        counts += world.counts
        counts += Counter(f"call: {event['f']}" for event in world.events if "f" in event)
        counts["requests"] = world.requests
        text = f"{run.workload}\n{world.trace()}" if trace or anomalies else None
        return Outcome(seed, anomalies, counts, text)


class _Run:
    def __init__(self, world, plot):
        """`plot` is the module that chooses the topics and the cast."""
        self._world, self._plot = world, plot
        self._random = random = world.random
        self.network = FaultyNetwork(world)
        self.workload = plot.workload(world)
        self._skew_seconds = random.choice((0, 0, 0.01, 0.3, 3))
        self._steps = random.choice(plot.STEPS)
        world.remote = random.random() < 0.4
        world.format = random.choice((1, 2, 2, 2))
        if world.format == 1:
            self.workload.upgrade_chance = random.choice((0, 0.2, 0.5))
        self._long_commit_chance = random.choice((0, 0, 0.3))
        self._thread_chance = random.choice((0, 0, 0.9))
        """That of an actor being one more thread of the last process, if that is still alive."""
        self._last_client = None
        world.tune(turns, PATIENCE_SECONDS=random.choice((0.01, 1)))
        world.tune(shared_reads, PATIENCE_SECONDS=random.choice((0.01, 1)))
        # Requests take a millisecond here, and there are few producers to be each other's rivals.
        world.tune(
            pacing, SLOT_REQUESTS=random.choice((2.5, 100)), CARRY_RIVALS=random.choice((1, 6))
        )
        world.tune(log, CHECKPOINT_ENTRIES=random.choice((2, 3, 5, 8, 32)), GAP_ENTRIES=8)
        world.tune(
            lists, JOIN_AT_LISTS=random.choice((2, 4)), FULL_LIST_ROWS=random.choice((6, 99))
        )
        world.tune(staging, BUFFER_TABLES=random.choice((1, 4096, 4096)))
        world.tune(merging, TARGET_ROWS=random.choice((6, 1000)), MAX_INPUTS=random.choice((2, 99)))
        world.tune(erasure, ENTRY_FILES=random.choice((1, 64)))
        if random.random() < 0.9:
            skip_log_parquet(world)
            open_data_files_once(world)

    def play(self):
        world, random = self._world, self._random
        self._plot.set_up(world.connect(world.process("setup")), self.workload, random)
        world.network = self.network
        # Leaving some kinds out makes the others meet more often than an even mix would.
        cast = self._plot.CAST
        weights = [weight * random.choice((0.1, 1, 1, 3)) for weight in cast.values()]
        others = random.choices(list(cast), weights, k=random.choice(self._plot.OTHERS))
        kinds = [random.choice(self._plot.LEADS), *others]
        tasks = [
            world.scheduler.spawn(lambda kind=kind, seat=seat: self._act(kind, seat))
            for seat, kind in enumerate(kinds)
        ]
        for task in tasks:
            task.result()
        world.scheduler.run_until_idle()
        world.network = Network(world)
        # Deadlines were set by clocks that may be ahead, and have to pass by this one.
        calm = world.process("calm")
        calm.skew_seconds = 2 * world.scheduler.now + 60
        self._plot.settle(world.connect(calm), self.workload)

    def _act(self, kind, seat):
        """Take one actor's steps, in a new process whenever the last one has been killed."""
        world, random, actor = self._world, self._random, None
        is_read_only = kind in self._plot.READERS and random.random() < 0.3
        think_seconds = random.choice(self._plot.THINK_SECONDS)
        if kind not in self._plot.EARLY:
            world.scheduler.sleep(0.1 * random.random())
        for step in range(self._steps + self._plot.EXTRA_STEPS.get(kind, 0)):
            world.scheduler.sleep(think_seconds * random.expovariate(1))
            try:
                actor = actor or self._start(
                    kind, f"{kind.__name__}{seat}{chr(97 + step)}", is_read_only
                )
                actor.step()
            except (Killed, StorageError):
                actor = None
        if actor and random.random() < 0.5:
            try:
                actor.close()
            except Killed:
                return
        elif isinstance(actor, workers.AutomaticWorker):
            # Its heartbeats would go on for ever.
            actor.client.process.kill()

    def _start(self, kind, name, is_read_only):
        client = self._client(name.lower(), is_read_only)
        process = client.process
        return kind(
            client,
            self.workload,
            self._random,
            sleep=process.sleep,
            now=lambda: EPOCH + timedelta(microseconds=process.now_micros()),
        )

    def _client(self, name, is_read_only):
        random, last = self._random, None if is_read_only else self._last_client
        if last and not last.process.is_dead and random.random() < self._thread_chance:
            return last
        process = self._world.process(name)
        process.skew_seconds = self._skew_seconds * random.uniform(-1, 1)
        is_long = random.random() < self._long_commit_chance
        client = self._world.connect(process, read_only=is_read_only, before_upgrade=is_long)
        if not is_read_only:
            self._last_client = client
        return client
