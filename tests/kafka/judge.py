"""Runs one script on both sides in lockstep, and stops at the first difference."""

import time
from collections import Counter

from tests.kafka.sides import ISOLATIONS

MARKER_SECONDS = 20


class DisagreementError(AssertionError):
    """txstore and Kafka answered differently."""


def compare(steps, ours, kafka, marker_seconds=MARKER_SECONDS):
    """Return counts of what was compared, or raise with the steps that led to a difference."""
    seen, trace, failed = Counter(), [], set()

    def agree(what, here, there):
        if here != there:
            lines = [*trace, f"{what} differ.", f"txstore: {here}", f"Kafka:   {there}"]
            raise DisagreementError("\n".join(lines))
        return here

    for step in steps:
        trace.append(str(step))
        if step.action == "read":
            for level in ISOLATIONS:
                records = agree(f"The {level} records", ours.records(level), kafka.records(level))
                seen[f"{level} records"] += sum(map(len, records.values()))
            if not step.offsets_pending:
                offsets = agree("The group's offsets", ours.offsets(), kafka.offsets())
                seen["group offsets"] += sum(offset is not None for offset in offsets.values())
            continue
        here, there = ours.do(step), kafka.do(step)
        if step.action == "abort" and step.producer in failed and (here, there) == ("ok", "fenced"):
            # The one deliberate difference that scripts meet. txstore has aborted a transaction
            # by the time it reports the fence, and repeating an abort is harmless.
            outcome = "repeated after a fence"
        else:
            outcome = agree("The outcomes", here, there)
        if outcome == "fenced" and step.action in ("flush", "offsets"):
            failed.add(step.producer)
        seen[f"{step.action} {outcome}"] += 1
        trace[-1] += f" -> {outcome}"
        bounds = ours.bounds()
        agree("The last stable and end offsets", bounds, marked(kafka, bounds, marker_seconds))
        seen["partitions held back"] += sum(stable < end for stable, end in bounds.values())
    return seen


def marked(kafka, expected, seconds=MARKER_SECONDS):
    """Return Kafka's bounds once they are as expected, or as they are when the time is up.

    Kafka answers a commit before it writes the markers. One that it writes and txstore does not
    is still seen, at a later step: scripts end with new producers, which wait for every marker.
    """
    deadline = time.monotonic() + seconds
    while (bounds := kafka.bounds()) != expected and time.monotonic() < deadline:
        time.sleep(0.01)
    return bounds
