"""Many busy producers on a bucket with 25 ms requests. Time is simulated, so nothing is timed."""

from collections import Counter
from functools import partial

import pyarrow as pa
import pytest

from tests.simulation.faults import Network
from tests.simulation.shortcuts import skip_log_parquet
from tests.simulation.world import World
from txstore.client.producing.pacing import count_rivals
from txstore.protocol.state_log import IdState, Row, TransactionGroup

REQUEST_SECONDS = 0.025
RECORD = pa.table({"id": [1]})


class _Bucket(Network):
    def send(self, request):
        request.process.sleep(REQUEST_SECONDS + self.delay())
        return request.apply()


def race(processes, threads, seconds):
    """Return each producer's commits, and the requests for each commit by what they were."""
    with World(seed=0) as world:
        world.remote, world.storage_timeout, scheduler = True, 30, world.scheduler
        skip_log_parquet(world)
        stores = [world.connect(world.process(f"p{n}")).store for n in range(processes)]
        stores[0].create_topic("t", RECORD.schema)
        world.network = _Bucket(world)
        seats = enumerate(stores * threads)
        starts = [scheduler.spawn(partial(store.producer, f"id{n}")) for n, store in seats]
        producers = [start.result() for start in starts]
        end, requests = scheduler.now + seconds, Counter()

        def count(verb, key, answer):
            requests[verb] += 1
            requests["topic entries"] += verb == "claim" and "topics/" in key and answer
            requests["lost races"] += verb == "claim" and not answer

        def commit_until_the_end(producer):
            while scheduler.now < end:
                with producer.transaction() as transaction:
                    transaction.write("t", RECORD)
            return transaction.commit().number

        world.observers.append(count)
        tasks = [scheduler.spawn(partial(commit_until_the_end, each)) for each in producers]
        commits = [task.result() for task in tasks]
        world.observers.clear()
        assert stores[0].read_arrow("t").num_rows == sum(commits)
        return commits, {name: total / sum(commits) for name, total in requests.items()}


def test_processes_take_even_turns_and_carry_each_other_s_markers():
    commits, per_commit = race(processes=16, threads=1, seconds=8)

    assert min(commits) >= 0.5 * sum(commits) / 16
    assert sum(commits) > 2 * race(processes=1, threads=1, seconds=8)[0][0]
    assert per_commit["topic entries"] < 1.25
    assert per_commit["lost races"] < 1.5


def test_a_producer_with_no_rival_never_pauses():
    [commits], _ = race(processes=1, threads=1, seconds=4)

    assert commits >= 4 / (6.5 * REQUEST_SECONDS)


def test_threads_share_their_checks_of_the_store():
    _, per_commit = race(processes=1, threads=32, seconds=2)

    # A thread by itself reads two witnesses and looks at the state log.
    assert per_commit["get"] < 1.5


@pytest.mark.parametrize(
    ("seconds_before", "own_ids", "rivals"),
    [
        ([], [], 0),
        ([0.1, 0.2, 0.3], [], 3),
        ([0.5, 0.55, 0.6], [], 3),
        ([0.1, 0.2, 60, 3600], [], 2),
        ([1, 2, 3], [], 0),
        ([-3600], [], 0),
        ([0.1, 0.2, 0.3], ["id2"], 0),
        ([0.1, 0.2, 60], ["id3"], 2),
    ],
)
def test_rivals_are_the_other_clients_ids_that_fill_half_of_the_slots(
    seconds_before, own_ids, rivals
):
    rows = [
        Row(f"id{n}", n, 0, 0, 0, "Empty", "start", round(1e12 - seconds * 1e6), "", 0)
        for n, seconds in enumerate([0, *seconds_before])
    ]
    head = TransactionGroup(ids={row.transactional_id: IdState(row) for row in rows})

    assert count_rivals(head, "id0", ["id0", *own_ids], slot_seconds=0.1) == rivals
