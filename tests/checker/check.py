"""Judges a history against the promises. It never looks at the store itself.

    promise    anomalies
    atomic     torn transaction, skipped input, gap
    durable    lost write, corrupt store
    isolated   aborted read, dirty read, garbage read
    once       duplicate, contradiction, aborted read
    ordered    inconsistent offsets, reordered, inconsistent commit order
    fenced     zombie, duplicate
    live       stuck client, unexpected error
    snapshot   torn transaction, stale read, future read, unrepeatable read

Clean-up that goes wrong shows as a lost write, a resurrection or an erased read.
"""

from tests.checker.cleanup import Cleanup
from tests.checker.facts import Facts
from tests.checker.health import check_health
from tests.checker.reads import check_reads
from tests.checker.writes import check_writes


def check(events):
    """Return the anomalies in a history. An empty list means that it kept every promise."""
    facts = Facts(events)
    cleanup = Cleanup(facts)
    check_writes(facts, cleanup)
    check_reads(facts, cleanup)
    check_health(facts, cleanup)
    return facts.anomalies
