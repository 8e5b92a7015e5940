"""Corrected: each read shows the table that whole transactions make, and nothing erased."""

import math
from collections import Counter, defaultdict

from tests.checker.corrections.model import ANY, Name, shows
from tests.checker.facts import COMMITTED


def check_tables(model):
    committed = [one for one in model.facts.transactions.values() if one.start and one.stamp]
    for view in model.views.values():
        _check_cut(model, view, committed)
    for op in model.facts.done("table"):
        kind = _KeyedRead if op.args["topic"] in model.cleanup.compacted else _Read
        for anomaly in kind(model, op).anomalies():
            model.report(*anomaly)
    for op in (*model.facts.done("table"), *model.facts.done("follow")):
        _check_erased(model, op)


def _check_cut(model, view, committed):
    if like := model.views.get(view.args["like"]):
        if any(shows(view, one) != shows(like, one) for one in committed):
            model.report("unrepeatable read", f"{view} differs from {like}, whose token it has")
        return
    as_of = math.inf if view.args["as_of"] is None else view.args["as_of"]
    for one in committed:
        if shows(view, one):
            if one.asked > view.end or one.stamp > as_of:
                model.report("future read", f"{view} shows {one.name}, which committed later")
        elif one.known < view.start and one.stamp <= as_of:
            model.report("stale read", f"{view} lacks {one.name}, which had committed")


def _check_erased(model, op):
    began = model.views.get(op.args.get("view"), op).start
    for row in op.result["rows"]:
        for erase in model.cleanup.erasures.get((op.args["topic"], row[2]), ()):
            if erase.settled < began and model.first_known[row[3]] < erase.start:
                model.report("erased read", f"{op} shows {row[3]} after {erase}")


class _Read:
    def __init__(self, model, op):
        self._model, self._op, self._topic = model, op, op.args["topic"]
        self._view = model.views.get(op.args["view"])
        self._records, self._starts = model.records[self._topic], dict(op.args["starts"])
        self._drafted = [
            (draft, change)
            for draft in dict.fromkeys(self._view.args["drafts"] if self._view else ())
            for change in model.changes_of(draft)
            if change.topic == self._topic
        ]
        # A read of the changes is judged as the table that they add up to.
        rows = op.result["rows"]
        withdrawn = {(row[0], row[5]) for row in rows}
        self._rows = [row for row in rows if row[5] is None and tuple(row[:2]) not in withdrawn]
        self._first = {row[0]: row[1] for row in reversed(rows)}

    def anomalies(self):
        op, model = self._op, self._model
        for id_, count in Counter(row[3] for row in self._rows).items():
            if count > 1 and self._topic not in model.cleanup.compacted:
                yield "duplicate", f"{op} shows {id_} {count} times"
        for row in op.result["rows"]:
            if row[5] is not None and not (self._drafted or model.target_of(op, row)):
                yield "garbage read", f"{op} shows a retraction of {row[3]} that nobody committed"
        if self._view:
            yield from self._against(self._in_view)
        else:
            yield from min((list(self._against(cut)) for cut in self._possible_cuts()), key=len)

    def _in_view(self, transaction):
        """Return whether the snapshot shows a transaction, or None if it may or may not."""
        if transaction.start:
            return shows(self._view, transaction)
        if transaction.asked > self._op.end:
            return False
        return (transaction.known < self._view.start and self._view.args["as_of"] is None) or None

    def _possible_cuts(self):
        """A read outside a snapshot shows a topic's corrections up to any that was under way."""
        op, model = self._op, self._model
        corrections = {one for one, change in model.changes[self._topic] if change.scope}
        if model.cleanup.deletions[self._topic]:
            corrections = set()
        owed = max((one.stamp for one in corrections if one.known < op.start), default=0)
        stamps = {one.stamp for one in corrections if one.asked < op.end and one.stamp}
        is_table = op.args["mode"] != "deliver"

        def cut(last, transaction):
            if transaction in corrections:
                return (transaction.stamp or math.inf) <= last
            if transaction.asked > op.end:
                return False
            # An open transaction may hold back a read of the changes, and a table read until the
            # topic's first correction.
            is_free = bool(last and is_table) or op.args["final"]
            return (transaction.known < op.start and is_free) or None

        for last in {owed, *(stamp for stamp in stamps if stamp > owed)}:
            yield lambda transaction, last=last: cut(last, transaction)

    def _against(self, is_shown):
        op, model = self._op, self._model
        added = {Name(id_, draft) for draft, change in self._drafted for id_ in change.added}
        removed = {name for _, change in self._drafted for name in change.removed}
        names = {model.name_of(row) for row in self._rows}
        for name in names - added:
            if (record := self._records.get(name)) is None:
                yield self._unknown(name)
            elif is_shown(record.transaction) is False:
                yield "future read", f"{op} shows {name}, which it should not yet"
            elif name in removed:
                yield "false review", f"{op} shows {name}, which its drafts retract"
            elif record.retractor and is_shown(record.retractor):
                yield "retracted read", f"{op} shows {name}, retracted by {record.retractor.name}"
        for name in added - names:
            if self._is_wanted(model.staged[name.id][0]) and not self._starts:
                yield "false review", f"{op} lacks {name}"
        for name, record in self._records.items():
            is_retracted = record.retractor and is_shown(record.retractor) is not False
            if is_retracted or name in removed:
                if record.retractor and is_shown(record.retractor) and self._hides(record):
                    yield "untold", f"{op} passes the retraction of {name}, and does not say so"
            elif name not in names and is_shown(record.transaction) and self._is_owed(record):
                yield (
                    "torn correction" if record.change.scope else "lost write",
                    f"{op} lacks {name}",
                )

    def _unknown(self, name):
        is_staged = name.id in self._model.staged
        kind = "aborted read" if is_staged else "garbage read"
        return kind, f"{self._op} shows {name}, which nobody committed so"

    def _is_wanted(self, key):
        return not self._op.args["keys"] or key in self._op.args["keys"]

    def _is_owed(self, record):
        model, op, place = self._model, self._op, record.place
        if self._starts and (place is None or place[2] < self._starts.get(place[1], 0)):
            return False
        # Retention takes only from the front.
        is_at_front = place is None or place[2] < self._first.get(place[1], math.inf)
        return self._is_wanted(record.key) and not (
            model.may_be_erased(record.name.id, op.end)
            or model.may_be_deleted(record, op.result["life"])
            or (is_at_front and model.may_expire(self._topic, op.end))
        )

    def _hides(self, record):
        """Whether the read is of a range that has this record's retraction, but not the record."""
        op, place = self._op, record.place
        return (
            op.args["mode"] is None
            and record.retraction is not None
            and place[0] == op.result["life"]
            and place[2] < self._starts.get(place[1], 0) <= record.retraction
            and not self._model.may_be_erased(record.name.id, op.end)
        )


class _KeyedRead(_Read):
    """A read of each key's last record in a compacted topic."""

    def _against(self, is_shown):
        op, model = self._op, self._model
        writes = defaultdict(list)
        for transaction, change in reversed(model.changes[self._topic]):
            if (shown := is_shown(transaction)) is not False:
                for key in change.values:
                    writes[key].append((transaction, change, shown))
        drafted = {k: new for _, change in self._drafted for k, (new, _) in change.values.items()}
        found = {row[2]: model.name_of(row) for row in self._rows}
        for key in filter(self._is_wanted, found | writes | drafted):
            name = found.get(key)
            if key in drafted:
                if drafted[key] != (name and name.id):
                    yield "false review", f"{op} has {name} for key {key}, not {drafted[key]}"
            elif not self._may_be_last(key, name, writes[key]):
                yield "torn correction", f"{op} has {name} as the last record of key {key}"

    def _may_be_last(self, key, name, writes):
        cleanup, owed = self._model.cleanup, [write[:2] for write in writes if write[2]]
        may_be_gone = cleanup.deletions[self._topic] or cleanup.erasures.get((self._topic, key))
        if name is None and (may_be_gone or not owed):
            return True
        return any(
            change.values[key][0] in (ANY, name and name.id)
            and (name is None or name.writer == transaction.name)
            and not any(_follows(*later, transaction) for later in owed)
            for transaction, change, _ in writes
        )


def _follows(transaction, change, earlier):
    """Whether one write of a key is sure to have a higher offset than another."""
    if transaction is earlier or transaction.outcome != COMMITTED:
        return False
    if change.view and earlier.start and shows(change.view, earlier):
        return True
    return earlier.known < change.op.start
