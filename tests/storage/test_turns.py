"""Turns spare writers on one machine their lost races, and never hold anybody up for long."""

import errno
import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import txstore
from tests.client.helpers import EVENTS, commit, ids
from txstore.storage import turns


def is_free(folder):
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return turns._try_lock(descriptor)
    finally:
        os.close(descriptor)


def test_second_writer_waits_for_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "STALLED_SECONDS", 60)
    monkeypatch.setattr(turns, "LONGEST_WAIT_SECONDS", 60)

    def second():
        with turns.Turns().at(str(tmp_path)):
            return is_free(tmp_path)

    with ThreadPoolExecutor(1) as pool:
        with turns.Turns().at(str(tmp_path)):
            waiting = pool.submit(second)
            with pytest.raises(TimeoutError):
                waiting.result(0.05)
        assert waiting.result() is False
    assert is_free(tmp_path)


def take_turns(store):
    store.create_topic("events", EVENTS)
    with store.producer("a") as first, txstore.Store(store.url).producer("b") as second:
        for number in range(6):
            commit((first, second)[number % 2], number)
    assert ids(store.read_arrow("events")) == list(range(6))


def test_writer_that_is_paused_in_its_turn_holds_nobody_up(store, monkeypatch):
    monkeypatch.setattr(turns, "LONGEST_WAIT_SECONDS", 3600)
    store.producer("paused").close()
    with turns.Turns().at(f"{store.url}/transactions/default/_delta_log"):
        take_turns(store)


def test_file_system_without_locks_still_takes_writes(store, monkeypatch):
    refused = []

    def flock(*_):
        refused.append(True)
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    take_turns(store)
    assert refused
