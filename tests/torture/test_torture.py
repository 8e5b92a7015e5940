"""Short runs of the command behind `make torture`."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.released import is_in_history
from tests.support.tools import ROOT

# With this, an abort writes the marker of a commit.
BROKEN = """
import sys
from tests.torture.__main__ import main
from txstore.client.coordinator import Coordinator
from txstore.protocol.producers import Marker

Coordinator._marker = lambda self, row: Marker(self.writer(row), row.stamp_micros or row.at_micros)
sys.exit(main())
"""
NEEDS_RELEASE = pytest.mark.skipif(not is_in_history(), reason="needs the released commit")


def run(folder, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments, "--seed=1"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(folder)},
        capture_output=True,
        text=True,
        check=False,
    )
    counts = {name: int(n) for name, n in re.findall(r"(?m)^  (\S.*?) +(\d+)$", result.stdout)}
    return result.returncode, counts, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "minutes", "kills", "has_release"),
    [
        ("local", 0.15, 20, False),
        pytest.param("local", 0.2, 20, True, marks=NEEDS_RELEASE),
        pytest.param("minio", 0.3, 12, False, marks=pytest.mark.minio),
    ],
)
def test_promises_hold_while_processes_are_killed_and_paused(
    tmp_path, backend, minutes, kills, has_release
):
    options = [f"--backend={backend}", f"--minutes={minutes}", f"--kills={kills}"]
    options += ["--released"] if has_release else []
    status, counts, output = run(tmp_path, "-m", "tests.torture", *options)

    assert status == 0, output
    assert (counts["kills"], counts["stops"], counts["anomalies"]) == (kills, kills // 2, 0)
    assert all(counts[name] > 0 for name in ("kills inside a call", "commits", "aborts", "reads"))
    assert counts["upgrades"] == 1
    assert (counts["storage faults"] > 0) == (backend == "minio")
    if has_release:
        assert 0 < counts["kills of released processes"] < kills, output
        assert counts["released commits before the upgrade"] > 0, output
        assert counts["released commits after the upgrade"] > 0, output
        # Today's txstore would be refused neither by the store nor by a log.
        refusals = counts["released calls with UnsupportedFormatError"]
        assert 0 < counts["of those, openings of the store"] < refusals, output


@pytest.mark.slow
def test_a_run_fails_if_aborted_records_can_be_read(tmp_path):
    status, counts, output = run(
        tmp_path, "-c", BROKEN, "--backend=local", "--minutes=0.08", "--kills=0"
    )

    assert status == 1, output
    assert counts["anomalies"] > 0
    assert "\naborted read: " in output
