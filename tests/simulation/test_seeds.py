import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.__main__ import main
from tests.simulation.faults import FAULTS
from tests.simulation.mutants import MUTANTS
from tests.simulation.run import simulate

DIGEST = """
import hashlib
from tests.simulation.run import simulate
print([hashlib.sha256(simulate(seed, trace=True).trace.encode()).hexdigest() for seed in {}])
"""


def test_a_few_random_runs_keep_every_promise():
    assert [seed for seed in range(300, 320) if simulate(seed).anomalies] == []


@pytest.mark.slow
def test_random_runs_keep_every_promise():
    counts = Counter()
    for outcome in map(simulate, range(300)):
        assert not outcome.anomalies, "\n".join(
            [outcome.trace, f"Seed {outcome.seed} failed:", *map(str, outcome.anomalies)]
        )
        counts += outcome.counts
    calls = ["abort", "snapshot", "fence", "compact", "erase", "vacuum", "delete_topic", "move"]
    calls += ["upgrade", "close"]
    wanted = [f"fault: {name}" for name in FAULTS] + [f"call: {name}" for name in calls]
    assert [name for name in wanted if counts[name] < 5] == []


@pytest.mark.slow
def test_random_corrections_keep_every_promise_and_meet_their_rivals():
    kinds = ["replace", "retract", "if_unchanged", "revert", "restore", "include"]
    wanted = [f"committed: {kind}" for kind in (*kinds, "a draft after an abort")]
    wanted += ["refused: a committed rival", "refused: a published draft", "retractions delivered"]
    counts = Counter()
    # The test above has every fourth seed's corrections. Any change to the client changes every
    # run, so after the usual seeds this goes on until the rare events have happened too.
    for seed in range(1, 600, 2):
        if seed > 160 and all(counts[name] for name in wanted):
            break
        outcome = simulate(seed, workload="corrections")
        assert not outcome.anomalies, "\n".join([f"Seed {seed}:", *map(str, outcome.anomalies)])
        counts += outcome.counts
    assert [name for name in wanted if not counts[name]] == []


@pytest.mark.slow
def test_random_workers_keep_every_promise_and_take_over_from_each_other():
    events = ["fell silent", "was taken for dead", "ProducerFencedError", "Another worker has"]
    traces = ""
    for seed in range(150):
        if seed >= 20 and all(event in traces for event in events):
            break
        outcome = simulate(seed, workload="workers", trace=True)
        assert not outcome.anomalies, "\n".join([f"Seed {seed}:", *map(str, outcome.anomalies)])
        traces += outcome.trace
    assert [event for event in events if event not in traces] == []


@pytest.mark.slow
def test_random_refreshes_keep_every_promise_though_they_race_and_are_killed():
    events = [
        r"claim topics/\w+/_delta_log/\d+\.json taken",
        "killed victim=sharer",
        r"put topics/\w+/shared/\d",
        r"delete topics/\w+/_delta_log/",
        "> unshare",
    ]
    traces = ""
    for seed in range(150):
        if seed >= 20 and all(re.search(event, traces) for event in events):
            break
        outcome = simulate(seed, workload="sharing", trace=True)
        assert not outcome.anomalies, "\n".join([f"Seed {seed}:", *map(str, outcome.anomalies)])
        traces += outcome.trace
    assert [event for event in events if not re.search(event, traces)] == []


@pytest.mark.slow
def test_random_feeds_keep_every_promise_though_changes_come_late():
    counts = Counter()
    for seed in range(25):
        outcome = simulate(seed, workload="feeds")
        assert not outcome.anomalies, "\n".join([f"Seed {seed}:", *map(str, outcome.anomalies)])
        counts += outcome.counts
    wanted = ["keys with a late change", "call: compact", "fault: crash"]
    assert [name for name in wanted if counts[name] < 5] == []


@pytest.mark.slow
def test_seed_replays_exactly_in_another_process_and_order():
    def digests(seeds, hash_seed):
        return (
            subprocess.check_output(
                [sys.executable, "-c", DIGEST.format(seeds)],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"PYTHONHASHSEED": hash_seed},
                text=True,
            )
            .strip("[]\n")
            .split(", ")
        )

    forwards = digests(range(25), "1")
    assert len(set(forwards)) == 25
    assert digests(range(24, -1, -1), "2") == forwards[::-1]


def test_failure_prints_its_seed_and_a_trace(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["simulation", "--first", "7", "--seeds", "20"])
    with next(each for each in MUTANTS if each.rule == "each append has the next number").applied():
        assert main()
    printed = capsys.readouterr().out
    assert "lost write" in printed
    assert re.search(r"(?m)^ +[\d.]+ \S+ +> \w+", printed), "The trace shows no call."
    assert "Replay it with: python -m tests.simulation --first " in printed
