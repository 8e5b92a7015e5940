"""What a history establishes: each transaction's outcome, and where each record lies."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.checker.history import Operation, operations

COMMITTED, ABORTED, UNKNOWN = "committed", "aborted", "unknown"


class Anomaly(NamedTuple):
    name: str
    detail: str

    def __str__(self):
        return f"{self.name}: {self.detail}"


@dataclass(eq=False, slots=True)
class Transaction:
    """A transaction, a plain producer's flush, or a consumer's commit outside a transaction."""

    name: str
    begin: Operation
    start: Operation | None
    """The start of its producer, if that has an id."""
    records: list = field(default_factory=list)
    inputs: list = field(default_factory=list)
    outcome: str = ABORTED
    """One whose commit was never asked for can only abort."""
    is_repeat: bool = False
    asked: float = math.inf
    """When its commit was first asked for."""
    known: float = math.inf
    """When any client first learnt that it had committed."""
    acknowledged: float = math.inf
    stamp: int | None = None
    spans: list = field(default_factory=list)

    @property
    def id(self):
        return self.start and self.start.args["id"]

    @property
    def group(self):
        return self.start and self.start.result["group"]


@dataclass(eq=False, slots=True)
class Record:
    id: str | None
    """None for a tombstone."""
    topic: str
    key: str
    transaction: Transaction
    turn: tuple
    """When it was staged, and its place in that call."""
    is_refused: bool
    value: int | None = None
    """What it has in its topic's `sequence_by` column."""
    place: tuple | None = None
    """The topic's life, the partition and the offset, once a read has shown them."""
    stamp: int | None = None
    stable: float = math.inf
    """When a read first showed it below the last stable offset."""

    def __str__(self):
        where = f" at {self.place[1]}@{self.place[2]}" if self.place else ""
        return f'{self.id} of topic "{self.topic}"{where}'


class Facts:
    def __init__(self, events):
        self.anomalies = []
        self.operations = operations(events)
        self._by_kind = defaultdict(list)
        for op in self.operations:
            self._by_kind[op.f].append(op)
        self.released = {op.process for op in self.all("open") if op.args["released"]}
        """The processes that ran the released txstore."""
        self.transactions, self.records = {}, {}
        self.by_key = defaultdict(list)
        self.partitions = defaultdict(dict)
        """By topic life and partition, then by offset: a record's key and id."""
        self._learn_writes()
        self._learn_outcomes()
        for op in (*self.done("read"), *self.done("poll")):
            self._learn_rows(op)
        for op in self.done("offset"):
            if op.result is not None:
                self._seen_committed(self.transactions[op.result], op, "the offset")
        for op in self.done("journal"):
            self._learn_journal(op)

    def report(self, name, detail):
        self.anomalies.append(Anomaly(name, detail))

    def all(self, f):
        return self._by_kind[f]

    def done(self, f):
        return [op for op in self._by_kind[f] if op.is_ok]

    def _learn_writes(self):
        starts = {op.args["producer"]: op for op in self.done("start")}
        for op in self.all("begin"):
            name = op.args["transaction"]
            self.transactions[name] = Transaction(name, op, starts.get(op.args["producer"]))
        for op in self.all("stage"):
            owner, topic = self.transactions[op.args["transaction"]], op.args["topic"]
            for at, (key, id_) in enumerate(op.args["records"]):
                record = Record(id_, topic, key, owner, (op.start, at), not op.is_ok)
                record.value = op.args["values"][at] if op.args.get("values") else None
                if id_ is not None:
                    self.records[id_] = record
                if op.is_ok:
                    owner.records.append(record)
                    self.by_key[topic, key].append(record)
        for op in self.done("move"):
            source = (op.args["group"], "outside", op.args["start"])
            self.transactions[op.args["transaction"]].inputs.append(source)
        for op in self.done("poll"):
            if owner := self.transactions.get(op.args["transaction"]):
                life = op.result["life"]
                owner.inputs += [(op.args["group"], life, *row[:2]) for row in op.result["rows"]]

    def _learn_outcomes(self):
        told = defaultdict(set)
        for op in self.all("commit"):
            each = self.transactions[op.args["transaction"]]
            each.asked = min(each.asked, op.start)
            receipt = op.result or {}
            if op.is_ok and not receipt.get("repeat"):
                each.known = each.acknowledged = min(each.known, op.end)
                each.stamp, each.spans = receipt.get("stamp"), receipt.get("spans", [])
                told[each].add(COMMITTED)
            elif op.is_ok:
                each.is_repeat = True
                told[each].add(ABORTED)
            else:
                # A plain producer keeps its records after a storage failure, to be flushed again.
                may_yet = op.error == "StorageError" and each.start is None
                # The release may meet a log that is closed to it after its commit is decided.
                unsure = (None, "CommitUnknownError", "UnsupportedFormatError")
                is_open = may_yet or op.error in unsure
                told[each].add(UNKNOWN if is_open else ABORTED)
        for op in self.done("abort"):
            told[self.transactions[op.args["transaction"]]].add(ABORTED)
        for each, answers in told.items():
            each.outcome = next(one for one in (COMMITTED, ABORTED, UNKNOWN) if one in answers)
            if {COMMITTED, ABORTED} <= answers:
                self.report("contradiction", f"{each.name} was said to have committed and aborted")

    def _learn_rows(self, op):
        life, isolation = op.result["life"], op.args.get("isolation")
        is_stable = isolation == "read_committed" or op.args.get("order") == "offset"
        places = set()
        for partition, offset, key, id_, stamp in op.result["rows"]:
            place = (life, partition, offset)
            if place in places:
                self.report("duplicate", f"{op} shows {partition}@{offset} twice")
            places.add(place)
            held = self.partitions[life, partition].setdefault(offset, (key, id_))
            if held != (key, id_):
                detail = f"{op} shows {id_} at {partition}@{offset}, where {held[1]} was seen"
                self.report("inconsistent offsets", detail)
            if id_ is None:
                continue
            record = self.records.get(id_)
            if not record or (record.topic, record.key) != (op.args["topic"], key):
                self.report("garbage read", f"{op} shows {id_}, which nobody wrote so")
                continue
            if record.place not in (None, place):
                self.report("duplicate", f"{op} shows {record} again at {partition}@{offset}")
            record.place = record.place or place
            if record.is_refused:
                self.report("aborted read", f"{op} shows {record}, whose write was refused")
            if isolation != "read_uncommitted" or record.transaction.start is None:
                self._seen_committed(record.transaction, op, record)
                record.stable = min(record.stable, op.end) if is_stable else record.stable
                if stamp is not None:
                    record.stamp = stamp
                    self._seen_stamp(record.transaction, op, stamp)

    def _learn_journal(self, op):
        listed = set()
        for _, _, state, name, stamp in op.result:
            if state == "PrepareCommit" and name in self.transactions:
                listed.add(name)
                self._seen_committed(self.transactions[name], op, "the commit")
                self._seen_stamp(self.transactions[name], op, stamp)
        for each in self.transactions.values():
            if each.start is None or each.name in listed:
                continue
            has_content = each.records or each.inputs or each.begin.args.get("once")
            if each.known < op.start and has_content:
                self.report("lost write", f"{op} lacks the commit of {each.name}")
            elif each.outcome == UNKNOWN and op.args["final"]:
                each.outcome = ABORTED

    def _seen_committed(self, transaction, op, what):
        if transaction.outcome == ABORTED:
            self.report("aborted read", f"{op} shows {what} of {transaction.name}, which aborted")
        elif op.end < transaction.asked:
            self.report("dirty read", f"{op} shows {what} before its commit was asked for")
        else:
            transaction.outcome, transaction.known = COMMITTED, min(transaction.known, op.end)

    def _seen_stamp(self, transaction, op, stamp):
        if transaction.stamp not in (None, stamp):
            detail = f"{op} has {transaction.name} committed at {stamp}, not {transaction.stamp}"
            self.report("inconsistent commit order", detail)
        transaction.stamp = stamp
