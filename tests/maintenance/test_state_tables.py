import deltalake
import pyarrow as pa
import pytest

import txstore
from tests.maintenance.rig import HOUR, SCHEMA, before, commit, vacuum_now


def steps(table):
    return sorted(
        zip(table["transactional_id"].to_pylist(), table["step"].to_pylist(), strict=True)
    )


def read_by_deltalake(store):
    table = deltalake.DeltaTable(f"{store.url}/transactions/default")
    return pa.table(deltalake.QueryBuilder().register("t", table).execute("select * from t"))


def test_every_row_stays_in_order_and_deltalake_reads_it(store):
    store.create_topic("events", SCHEMA)
    for _ in range(3):
        with store.producer("a") as a, store.producer("b") as b:
            for key in range(3):
                commit(a, key)
                with b.transaction(tags={"n": str(key)}) as txn:
                    txn.write("events", [{"key": key}])
        history = store.history()
        assert steps(read_by_deltalake(store)) == steps(history)

        row = store.compact().to_pylist()[-1]
        assert steps(read_by_deltalake(store)) == steps(history)
        vacuum_now(store)

        assert (row["name"], row["files_after"], row["records_after"]) == (
            "default",
            1,
            len(history),
        )
        assert txstore.Store(store.url).history() == history
        assert steps(read_by_deltalake(store)) == steps(history)
    assert store.verify() == []


def test_deltalake_gets_past_a_hint_that_a_slow_vacuum_put_back(store, tmp_path):
    hint = tmp_path / "store/transactions/default/_delta_log/_last_checkpoint"
    store.producer("a").close()
    vacuum_now(store)
    stale = hint.read_bytes()
    store.producer("b").close()
    vacuum_now(store)

    hint.write_bytes(stale)

    assert steps(read_by_deltalake(store)) == [("a", 0), ("b", 0)]


@pytest.mark.parametrize("rival", ["compact", "vacuum"])
def test_a_join_that_is_overtaken_loses_no_row(world, rival):
    store, slow = world.store, world.open()
    for name in "abc":
        store.producer(name).close()
    history = store.history()
    overtake = store.compact if rival == "compact" else lambda: vacuum_now(store)

    with before(slow, overtake, "put_if_absent"):
        assert slow.compact()["steps_skipped"].to_pylist() == [1]

    assert world.open().history() == history
    assert store.verify() == []


def test_joined_files_stay_for_the_grace_period(world):
    for name in "abc":
        world.store.producer(name).close()
    world.wait(5 * HOUR)
    world.store.compact()

    assert world.store.vacuum(HOUR)["data_files"].to_pylist() == [0]
    world.wait(2 * HOUR)
    assert world.store.vacuum(HOUR)["data_files"].to_pylist() == [3]
