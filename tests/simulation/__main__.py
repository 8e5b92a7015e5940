"""Run the seeded simulator. A seed always gives the same run, so a failure can be replayed."""

import argparse
import gc
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.run import WORKLOADS, simulate

TRACE_LINES = 200


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument(
        "--workload", choices=WORKLOADS, default="both", help="what the clients do (default: both)"
    )
    parser.add_argument("--trace", action="store_true", help="print the first seed's whole trace")
    arguments = parser.parse_args()
    if min(arguments.seeds, arguments.jobs) < 1:
        parser.error("--seeds and --jobs must be 1 or more")
    run = partial(simulate, workload=arguments.workload)
    if arguments.trace:
        print(run(arguments.first, trace=True).trace)

    seeds = range(arguments.first, arguments.first + arguments.seeds)
    began, counts, failed = time.monotonic(), Counter(), []
    for done, outcome in enumerate(_outcomes(run, seeds, arguments.jobs), 1):
        counts += outcome.counts
        if outcome.anomalies:
            _print_failure(outcome, arguments.workload, with_trace=not (failed or arguments.trace))
            failed.append(outcome.seed)
        if done % 1000 == 0:
            print(f"{done:,} seeds, {len(failed)} failed", flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:14,} {name}")
    seconds = time.monotonic() - began
    print(f"{len(seeds):,} seeds in {seconds:.0f} s, {len(seeds) / seconds:.1f} a second.")
    print(f"Failed: {failed}" if failed else "Every promise was kept.")
    return bool(failed)


def _outcomes(run, seeds, jobs):
    if jobs == 1:
        yield from map(run, seeds)
        return
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), gc.freeze) as pool:
        yield from pool.map(run, seeds, chunksize=20)


def _print_failure(outcome, workload, *, with_trace):
    if with_trace:
        # The requests of the calm at the end would crowd out the calls that went wrong.
        lines = [line for line in outcome.trace.splitlines() if " calm " not in line]
        print(*lines[-TRACE_LINES:], sep="\n")
    print(f"Seed {outcome.seed} failed:", *outcome.anomalies[:3], sep="\n  ")
    replay = f"python -m tests.simulation --first {outcome.seed} --seeds 1 --trace"
    print(f"  Replay it with: {replay} --workload {workload}", flush=True)


if __name__ == "__main__":
    sys.exit(main())
