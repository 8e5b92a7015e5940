"""Kill and pause real writers, consumers and maintenance, then check every promise."""

import argparse
import logging
import random
import shutil
import signal
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from tests.support.clouds import isolate_from_clouds
from tests.support.released import COMMIT, installed_release, is_in_history
from tests.support.s3 import isolate_from_aws
from tests.support.tools import NEEDS
from tests.torture.run import SERVERS, torture

SHOWN_ANOMALIES = 20
WHEN = ("before", "after")
GROUPS = {"both": ("local", "minio"), "clouds": ("gcs", "azure"), "all": tuple(SERVERS)}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.torture", description=__doc__)
    parser.add_argument("--backend", choices=(*SERVERS, *GROUPS), default="both")
    parser.add_argument("--minutes", type=float, default=2, help="of a run (default: 2)")
    parser.add_argument("--kills", type=int, help="in a run (default: 50 a minute)")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--runs", type=int, default=1, help="each with the next seed (default: 1)")
    parser.add_argument(
        "--released", action="store_true", help=f"run processes of commit {COMMIT[:7]} too"
    )
    arguments = parser.parse_args()
    backends = GROUPS.get(arguments.backend, (arguments.backend,))
    kills = round(50 * arguments.minutes) if arguments.kills is None else arguments.kills
    if arguments.minutes <= 0 or arguments.runs <= 0 or kills < 0:
        parser.error("--minutes and --runs must be above 0, and --kills cannot be negative")
    if arguments.released and not set(backends) <= set(GROUPS["both"]):
        parser.error("the released commit has only the back ends local and minio")
    if arguments.released and not is_in_history():
        parser.error(f"--released needs commit {COMMIT[:7]}: `git fetch --unshallow`")
    for find, description in (NEEDS[backend] for backend in backends if backend in NEEDS):
        if find() is None:
            parser.error(f"this needs {description}: run `make tools`, or pass --backend local")

    isolate_from_aws()
    isolate_from_clouds()
    logging.getLogger("txstore").setLevel(logging.ERROR)
    # Ending by an exception stops the children and the servers.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    seconds, kills = 60 * arguments.minutes / len(backends), -(-kills // len(backends))
    seeds, totals = range(arguments.seed, arguments.seed + arguments.runs), Counter()
    with installed_release() if arguments.released else nullcontext() as release:
        passed = [
            _run(backend, seconds, kills, seed, release, totals)
            for seed in seeds
            for backend in backends
        ]
    if len(passed) > 1:
        print("In all:")
        _show({"runs": len(passed), "failed runs": passed.count(False), **totals})
    return 0 if all(passed) else 1


def _show(counts):
    for name, count in counts.items():
        print(f"  {name:<44}{count:>8}")


def _run(backend, seconds, kills, seed, release, totals):
    """Return whether a run on a new store passes, and add its counts to `totals`."""
    folder = Path(tempfile.mkdtemp(prefix="txstore-torture-"))
    print(f"{backend}: {seconds:g} seconds, seed {seed}, in {folder}", flush=True)
    counts, anomalies = torture(backend, folder, seconds, kills, seed, release)
    counts |= {"anomalies": len(anomalies)}
    _show(counts)
    totals.update(counts)
    for anomaly in anomalies[:SHOWN_ANOMALIES]:
        print(anomaly)
    cause = None
    if anomalies:
        cause = "A promise was broken"
    elif not counts["commits"]:
        cause = "Nothing committed, so nothing was shown"
    elif release and not sum(counts[f"released commits {at} the upgrade"] for at in WHEN):
        cause = "The release committed nothing, so nothing was shown of it"
    if cause:
        print(f"FAILED. {cause}. The history is kept in {folder}.", flush=True)
        return False
    shutil.rmtree(folder)
    print("Passed.", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
