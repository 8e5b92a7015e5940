"""The pictures draw what the tables say."""

import pyarrow as pa
import pytest

import txstore
from tests.audit.scene import SCHEMA, flushed
from txstore.audit import plots


def drawn(figure):
    """Render a figure as a notebook does, and return its axes."""
    assert figure._repr_png_().startswith(b"\x89PNG")
    return figure.axes[0]


def spans(axes, label):
    paths = (path for at in axes.collections if at.get_label() == label for path in at.get_paths())
    return [(path.vertices[:, 0].min(), path.vertices[:, 0].max()) for path in paths]


def bars(axes):
    return {each.get_label(): [bar.get_width() for bar in each] for each in axes.containers}


def texts(artists):
    return [each.get_text().strip() for each in artists]


def test_a_log_has_its_ranges_markers_and_holder(staged):
    axes = drawn(plots.log(staged, "Orders"))

    assert spans(axes, "committed") == [(0, 2), (12, 13)]
    assert spans(axes, "aborted") == [(3, 4), (5, 6), (7, 8)]
    assert spans(axes, "open") == [(10, 12), (14, 15)]
    assert spans(axes, "last stable offset") == [(10, 10)]
    assert {line.get_label(): list(line.get_xdata()) for line in axes.lines} == {
        "commit marker": [2.5, 13.5],
        "abort marker": [4.5, 6.5, 8.5],
    }
    assert texts(axes.texts)[-1] == "held by slow"


def test_a_long_log_is_cut_but_never_before_its_last_stable_offset(staged):
    axes = drawn(plots.log(staged, "Orders", last=1))

    assert texts(axes.get_yticklabels()) == ["partition 0, to 15"]
    assert spans(axes, "open") == [(-5, -3), (-1, 0)]
    assert spans(axes, "last stable offset") == [(-5, -5)]
    assert spans(axes, "aborted") == []
    with pytest.raises(txstore.InvalidStateError, match="last is 0"):
        plots.log(staged, "Orders", last=0)


def test_among_many_partitions_the_held_one_is_shown(store):
    store.create_topic("wide", SCHEMA, partitions=42)
    with store.producer("shop").transaction() as txn:
        for index in range(42):
            txn.write("wide", [{"id": index}], partition=index)
    flushed(store.producer(r"$\odd$", transaction_timeout=0), "wide", 1, partition=41)

    axes = drawn(plots.log(store, "wide"))

    assert axes.get_title("left") == "The log of wide (40 of 42)"
    assert texts(axes.get_yticklabels())[-2:] == ["partition 38", "partition 41"]
    assert texts(axes.texts)[-1] == r"held by $\odd$, stuck"


def test_bars_have_the_tables_totals(staged):
    assert bars(drawn(plots.files(staged))) == {"under 8 MiB": [8, 1]}
    assert bars(drawn(plots.lag(staged))) == {
        "records ready to be read": [2],
        "offsets past the last stable one": [5],
    }


def test_a_duration_from_a_skewed_clock_is_still_drawn():
    table = pa.table(
        {
            "transactional_id": ["a", "a", "b"],
            "outcome": ["committed", "committed", "open"],
            "seconds": [-1.0, 2.0, None],
        }
    )
    axes = drawn(plots.durations(table))

    assert list(axes.lines[0].get_xdata()) == [0.1, 2000]
    assert axes.get_xlim() == (0.01, 10_000)


def test_an_empty_store_says_that_there_is_nothing_to_show(store):
    store.create_topic("empty")
    nothing = pa.table({})
    figures = [plots.log(store, "empty"), plots.lag(store)]
    figures += [plots.outcomes(nothing), plots.durations(nothing)]

    assert [texts(drawn(figure).texts) for figure in figures] == [["nothing to show"]] * 4
    assert bars(drawn(plots.files(store))) == {}
