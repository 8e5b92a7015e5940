"""Where txstore departs from Kafka on purpose, with what each of them does."""

import time

import pytest

from tests.kafka.judge import marked
from tests.kafka.scripts import PARTITIONS, Step
from tests.kafka.sides import KafkaSide, StoreSide

A, B = ("a", 0), ("b", 0)
FIRST = PARTITIONS[0]
EMPTY = dict.fromkeys(PARTITIONS, (0, 0))


@pytest.fixture
def ours(tmp_path):
    return StoreSide(tmp_path)


@pytest.fixture
def broker(kafka):
    with KafkaSide(kafka) as side:
        yield side


def outcomes(side, *steps):
    return [side.do(step) for step in steps]


def record(value):
    return ((*FIRST, value),)


def test_records_reach_a_partition_only_when_flushed(ours, broker):
    sent, aborted = EMPTY | {FIRST: (0, 1)}, EMPTY | {FIRST: (2, 2)}
    for side in (ours, broker):
        assert outcomes(side, Step("start", A), Step("send", A, record(1))) == ["ok", "ok"]
    assert (ours.bounds(), marked(broker, sent)) == (EMPTY, sent)

    assert ours.do(Step("abort", A)) == broker.do(Step("abort", A)) == "ok"
    assert (ours.bounds(), marked(broker, aborted)) == (EMPTY, aborted)


def test_only_one_of_two_transactions_may_move_an_input(ours, broker):
    steps = [Step("start", A), Step("start", B)]
    steps += [Step("offsets", who, position=(FIRST, 10)) for who in (A, B)]
    steps += [Step("commit", A), Step("commit", B)]

    assert outcomes(ours, *steps)[2:] == ["ok", "aborted", "ok", "aborted"]
    assert outcomes(broker, *steps)[2:] == ["ok", "ok", "ok", "ok"]


def test_aborting_after_being_told_of_a_fence_is_harmless(ours, broker):
    steps = [Step("start", A), Step("start", ("a", 1)), Step("flush", A, record(1))]
    steps += [Step("abort", A), Step("commit", A)]

    assert outcomes(ours, *steps)[2:] == ["fenced", "ok", "fenced"]
    assert outcomes(broker, *steps)[2:] == ["fenced", "fenced", "fenced"]


def test_a_producer_that_timed_out_may_go_on(kafka, tmp_path):
    ours, aborted = StoreSide(tmp_path, timeout_seconds=2), EMPTY | {FIRST: (2, 2)}
    with KafkaSide(kafka, timeout_seconds=2) as broker:
        for side in (ours, broker):
            assert outcomes(side, Step("start", A), Step("flush", A, record(1))) == ["ok", "ok"]
        time.sleep(2.1)
        assert ours.bounds() == marked(broker, aborted) == aborted

        steps = [Step("commit", A), Step("commit", A, record(2))]
        assert outcomes(ours, *steps) == ["aborted", "ok"]
        assert outcomes(broker, *steps) == ["fenced", "fenced"]
