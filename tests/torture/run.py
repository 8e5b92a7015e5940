"""One run on one back end: the ordeal, the calm after it, and the checker's verdict."""

import asyncio
import importlib
import time
from collections import Counter
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import s3fs
from aiobotocore.session import AioSession

from tests.checker.check import check
from tests.checker.facts import COMMITTED, Anomaly, Facts
from tests.checker.history import load
from tests.support.clouds import azure_server, gcs_server
from tests.support.proxy import proxy_process
from tests.support.s3 import Location, minio_server
from tests.torture import cast, mixed
from tests.torture.nemesis import Nemesis

FAULT_RATES = {
    "drop_request": 0.005,
    "drop_reply": 0.01,
    "delay": 0.01,
    "late": 0.005,
    "500": 0.01,
    "503": 0.01,
}
SERVERS = {"local": nullcontext, "minio": minio_server, "gcs": gcs_server, "azure": azure_server}
# Only S3 answers 409 to a conditional write that meets another. Google throttles with 429.
OWN_FAULT_RATES = {"minio": {"409": 0.03}, "gcs": {"429": 0.02}, "azure": {}}
# Imported once here, these are not imported again by each process that is restarted.
CLIENT_MODULES = {"gcs": "gcs_client", "azure": "azure_client"}
CALM_SECONDS = 600


class Verdict(NamedTuple):
    counts: dict
    anomalies: list


def torture(backend, folder, seconds, kills, seed, release=None):
    """Run with the history, and a local store, in `folder`. A `release` works beside today's."""
    history = folder / "history"
    history.mkdir(parents=True)
    if release:
        set_up, settle = mixed.set_up, mixed.settle
        nemesis_for = partial(mixed.MixedNemesis, release=release)
    else:
        set_up, settle, nemesis_for = cast.set_up, partial(cast.settle, history), Nemesis
    with SERVERS[backend]() as server:
        direct = server.location() if server else Location(str(folder / "store"), None)
        anomalies = _in_calm("setup", direct, history, set_up)
        with _faulty(backend, server, direct, seed) as (location, proxy):
            with closing(nemesis_for(location, history, seed)) as nemesis:
                nemesis.run(seconds, kills)
            faults = proxy.faults if proxy else 0
            time.sleep(cast.WORKLOAD.timeout_seconds + 0.1)
        anomalies += nemesis.anomalies
        anomalies += _in_calm("judge", direct, history, settle)
    events = list(load(history))
    counts = {name: nemesis.counts[name] for name in ("kills", "stops")}
    facts = Facts(events)
    counts |= {"storage faults": faults, **_work_done(facts)}
    counts |= mixed.work_of_released(facts) if release else {}
    corrected = Counter()
    anomalies += check(events, corrected)
    return Verdict(counts | dict(sorted(corrected.items())), anomalies)


@contextmanager
def _faulty(backend, server, direct, seed):
    if server is None:
        yield direct, None
        return
    rates = FAULT_RATES | OWN_FAULT_RATES[backend]
    with proxy_process(server.endpoint, rates=rates, seed=seed) as proxy:
        options = server.location(via=proxy).storage_options
        if backend == "minio":
            options |= {"session": _warm_session(server)}
        else:
            importlib.import_module(f"txstore.storage.backends.{CLIENT_MODULES[backend]}")
        yield Location(direct.url, options), proxy


def _warm_session(server):
    """Load botocore's description of S3 once, which is most of what a restart would cost."""
    session = AioSession()

    async def use():
        options = server.storage_options | {"session": session, "skip_instance_cache": True}
        client = await s3fs.S3FileSystem(asynchronous=True, **options).set_session()
        await client.list_buckets()
        await client.close()

    asyncio.run(use())
    return session


def _in_calm(name, location, history, work):
    """Do some work in a child, because a parent that has used a store is unsafe to fork."""
    child = cast.fork(name, location, history, lambda _, client: work(client))
    try:
        child.wait(CALM_SECONDS)
    finally:
        code = child.kill()
    return [Anomaly("crash", f"{name} ended with status {code}")] if code else []


def _work_done(facts):
    transactions = [each for each in facts.transactions.values() if each.start and each.records]
    committed = [each for each in transactions if each.outcome == COMMITTED]
    cut_short = [op for op in facts.operations if not op.is_ok and op.error is None]
    errors = Counter(op.error for op in facts.operations if op.error)
    automatic = [each for each in committed if each.id.startswith("automatic-")]
    return {
        "kills inside a call": len({op.process for op in cut_short}),
        "kills inside a commit": len({op.process for op in cut_short if op.f == "commit"}),
        "commits": len(committed),
        "commits never acknowledged": sum(each.acknowledged == float("inf") for each in committed),
        "commits by automatic workers": len(automatic),
        "ids of those workers": len({each.id for each in automatic}),
        "aborts": len(transactions) - len(committed),
        "fenced calls": errors["ProducerFencedError"],
        "reads": len(facts.done("read")),
        "polls": len(facts.done("poll")),
        "compactions": len(facts.done("compact")),
        "erasures": len(facts.done("erase")),
        "vacuums": len(facts.done("vacuum")),
        "upgrades": len(facts.done("upgrade")),
    }
