"""Pictures of a store. Each returns a matplotlib figure, which a notebook shows."""

import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from txstore.audit import files as files_of
from txstore.audit import lag as lag_of
from txstore.audit.holds import status
from txstore.audit.layout import SMALL_FILE_BYTES, ranges
from txstore.errors import InvalidStateError
from txstore.store import Store

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ROWS = 40

# Okabe and Ito's colours, which the colour-blind can tell apart.
_BLUE, _SKY, _RED, _AMBER, _PINK = "#0072B2", "#8FCBEE", "#D55E00", "#F0B429", "#CC79A7"
_GREY, _INK = "#C8CDD2", "#1B1F24"
_RANGES = {
    "committed": _BLUE,
    "merged": "#5B93B8",
    "plain": _SKY,
    "aborted": _RED,
    "open": _AMBER,
    "expired": _GREY,
}
_MARKERS = {"commit marker": ("o", _BLUE), "abort marker": ("X", _RED)}
_OUTCOMES = {
    "committed": _BLUE,
    "aborted": _RED,
    "timed out": _INK,
    "fenced": _PINK,
    "repeat": _GREY,
    "open": _AMBER,
}


def log(store: Store, topic: str, *, last: int = 2000) -> "Figure":
    """Draw the `last` offsets of each partition: ranges, markers and the last stable offset."""
    table = ranges(store, topic).to_pylist()
    holders = {
        row["partition"]: row
        for row in status(store).to_pylist()
        if row["first_offset"] is not None
        and (row["topic"].lower(), row["first_offset"])
        == (topic.lower(), row["last_stable_offset"])
    }
    by_partition: dict[int, list[dict[str, Any]]] = {}
    for row in table:
        by_partition.setdefault(row["partition"], []).append(row)
    shown = sorted(sorted(by_partition, key=lambda at: at not in holders)[:MOST_ROWS])
    ends = {index: max(row["end"] for row in by_partition[index]) for index in shown}
    labels = [f"partition {index}" for index in shown]
    axes = _axes(f"The log of {topic}", labels, len(by_partition), "offset", row_inches=0.72)
    for at, index in enumerate(shown):
        rows = [row for row in by_partition[index] if row["end"] > ends[index] - last]
        for kind, colour in _RANGES.items():
            spans = [
                (row["start"], row["end"] - row["start"]) for row in rows if row["kind"] == kind
            ]
            if spans:
                axes.broken_barh(spans, (at - 0.2, 0.4), color=colour, linewidth=0, label=kind)
        for kind, (shape, colour) in _MARKERS.items():
            if offsets := [row["start"] + 0.5 for row in rows if row["kind"] == kind]:
                axes.plot(offsets, [at] * len(offsets), shape, color=colour, ms=5, label=kind)
        stable = min(
            (row["start"] for row in by_partition[index] if row["kind"] == "open"),
            default=ends[index],
        )
        axes.vlines(stable, at - 0.44, at + 0.3, color=_INK, lw=2, label="last stable offset")
        holder = holders.get(index)
        _note(axes, f"held by {_label(holder['transactional_id'])}" if holder else "", stable, at)
    if shown:
        left, right = max(0, min(ends.values()) - last), max(ends.values())
        axes.set_xlim(left, right + 0.02 * (right - left))
    return _finished(axes)


def lag(store: Store) -> "Figure":
    """Draw each consumer group's lag by topic, and the offsets that it may not read yet."""
    totals: dict[str, list[int]] = {}
    for row in lag_of(store).to_pylist():
        if row["lag"] is not None:
            held = totals.setdefault(f"{row['consumer_group']} on {row['topic']}", [0, 0])
            held[0] += row["lag"]
            held[1] += row["end_offset"] - row["last_stable_offset"]
    parts = {"records ready to be read": _BLUE, "offsets past the last stable one": _AMBER}
    return _stacked("Lag of consumer groups", totals, parts, "records or offsets")


def files(store: Store) -> "Figure":
    """Draw how many of each topic's files are small, which `compact` would merge."""
    totals: dict[str, list[int]] = {}
    for row in files_of(store).to_pylist():
        held = totals.setdefault(row["topic"], [0, 0])
        held[0] += row["small_files"]
        held[1] += row["files"] - row["small_files"]
    parts = {f"under {SMALL_FILE_BYTES // 2**20} MiB": _AMBER, "larger": _BLUE}
    return _stacked("Live files", totals, parts, "files")


def outcomes(producers: pa.Table) -> "Figure":
    """Draw the outcomes in a table from `journal.by_producer`."""
    totals = {
        row["transactional_id"]: [row[name.replace(" ", "_")] for name in _OUTCOMES]
        for row in producers.to_pylist()
    }
    return _stacked("Outcomes by producer", totals, _OUTCOMES, "transactions")


def durations(transactions: pa.Table) -> "Figure":
    """Draw how long each in a table from `journal.transactions` took to be decided."""
    rows = [row for row in transactions.to_pylist() if row["seconds"] is not None]
    ids = sorted({row["transactional_id"] for row in rows})
    places = {id_: at for at, id_ in enumerate(ids[:MOST_ROWS])}
    axes = _axes("Time from first append to decision", list(places), len(ids), "milliseconds")
    for outcome, colour in _OUTCOMES.items():
        own = [at for at in rows if at["outcome"] == outcome and at["transactional_id"] in places]
        if own:
            # Clocks may disagree, and a logarithmic scale has no place for a negative time.
            times = [max(row["seconds"] * 1000, 0.1) for row in own]
            heights = [places[row["transactional_id"]] for row in own]
            axes.plot(
                times, heights, "o", color=colour, ms=8, mec="white", alpha=0.85, label=outcome
            )
    if rows:
        axes.set_xscale("log")
        times = [max(row["seconds"] * 1000, 0.1) for row in rows]
        axes.set_xlim(min(times) / 2, max(times) * 5)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.xaxis.set_minor_formatter("")
    return _finished(axes)


def _stacked(
    title: str, totals: Mapping[str, Sequence[int]], parts: Mapping[str, str], unit: str
) -> "Figure":
    names = sorted(totals, key=lambda name: (-sum(totals[name]), name))[:MOST_ROWS]
    axes = _axes(title, names, len(totals), unit)
    lefts, widest = [0] * len(names), max((sum(totals[name]) for name in names), default=0)
    for at, (part, colour) in enumerate(parts.items()):
        counts = [totals[name][at] for name in names]
        if any(counts):
            bars = axes.barh(range(len(names)), counts, 0.6, lefts, color=colour, label=part)
            texts = [f"{count:,}" if count > widest / 25 else "" for count in counts]
            ink = _INK if colour in (_AMBER, _GREY, _PINK) else "white"
            axes.bar_label(bars, texts, label_type="center", color=ink)
            lefts = [left + count for left, count in zip(lefts, counts, strict=True)]
    axes.set_xlim(0, 1.03 * widest or 1)
    return _finished(axes)


def _axes(
    title: str, labels: Sequence[str], total: int, unit: str, row_inches: float = 0.42
) -> "Axes":
    figure = _figure_class()((10, 1.35 + row_inches * max(len(labels), 1)), layout="constrained")
    axes = figure.add_subplot()
    cut = f" ({len(labels)} of {total})" if total > len(labels) else ""
    axes.set_title(title + cut, loc="left", fontweight="bold", parse_math=False)
    axes.set_yticks(range(len(labels)), [_label(each) for each in labels], parse_math=False)
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.6)
    axes.set_xlabel(unit)
    axes.locator_params("x", integer=True)
    axes.tick_params("y", length=0)
    axes.grid(axis="x", color="#E8EAED")
    axes.set_axisbelow(True)
    for side in ("top", "right", "left"):
        axes.spines[side].set_visible(False)
    if not labels:
        axes.set_xticks([])
        axes.text(0.5, 0.5, "nothing to show", ha="center", transform=axes.transAxes)
    return axes


def _note(axes: "Axes", text: str, offset: int, row: int) -> None:
    place = (offset, row - 0.24)
    axes.annotate(text, place, (4, 0), textcoords="offset points", size=9, parse_math=False)


def _label(text: str) -> str:
    shown = "".join(each if each.isprintable() else "?" for each in text)
    return shown if len(shown) <= 40 else f"{shown[:39]}…"


def _finished(axes: "Axes") -> "Figure":
    figure = axes.get_figure(root=True)
    if figure is None:
        raise RuntimeError("The axes are in no figure.")
    handles, labels = axes.get_legend_handles_labels()
    if named := dict(zip(labels, handles, strict=True)):
        figure.legend(
            named.values(),
            named,
            loc="outside lower center",
            ncols=len(named),
            frameon=False,
            fontsize=9,
            columnspacing=1.4,
            handlelength=1.3,
        )
    return figure


@cache
def _figure_class() -> "type[Figure]":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InvalidStateError(
            'Plots need matplotlib. Install txstore with its "notebooks" extra.'
        ) from error

    class Picture(Figure):
        """Shows itself in a notebook, with no need of pyplot and its global state."""

        def _repr_png_(self) -> bytes:
            self.savefig(image := io.BytesIO(), format="png")
            return image.getvalue()

    return Picture
