"""Random scripts give the same results on a real Kafka broker and on txstore."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kafka.judge import DisagreementError, compare
from tests.kafka.scripts import Step, script
from tests.kafka.sides import KafkaSide, StoreSide
from txstore.protocol.topic import Partition

SCRIPTS = int(os.environ.get("TXSTORE_KAFKA_SCRIPTS", "30"))
AT_ONCE = 12  # Kafka's client spends most of a script waiting on its timers.


@pytest.mark.timeout(300 + 10 * SCRIPTS)
def test_random_scripts_agree(kafka, tmp_path):
    def run(seed):
        with KafkaSide(kafka) as broker:
            try:
                return compare(script(seed), StoreSide(tmp_path / str(seed)), broker)
            except Exception as error:
                error.add_note(f"The script's seed is {seed}.")
                raise

    with ThreadPoolExecutor(AT_ONCE) as pool:
        seen = sum(pool.map(run, range(SCRIPTS)), Counter())

    print(f"{SCRIPTS} scripts agree:", dict(sorted(seen.items())))
    actions = ("flush", "offsets", "commit", "abort")
    assert {f"{action} {outcome}" for action in actions for outcome in ("ok", "fenced")} < set(seen)
    assert seen["read_uncommitted records"] > seen["read_committed records"] > 0
    assert seen["group offsets"] > 0
    assert seen["partitions held back"] > 0


def test_the_comparison_catches_a_store_that_ignores_open_transactions(
    kafka, tmp_path, monkeypatch
):
    monkeypatch.setattr(Partition, "last_stable_offset", property(lambda held: held.end))
    steps = [Step("start", ("a", 0)), Step("flush", ("a", 0), (("debits", 0, 1),))]

    with KafkaSide(kafka) as broker, pytest.raises(DisagreementError, match="last stable"):
        compare(steps, StoreSide(tmp_path), broker, marker_seconds=0)
