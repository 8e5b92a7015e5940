"""Whether every client got an answer that it can act on, and the store came to rest."""

import math

_ANYWHERE = {"StorageError"}
_WRITING = {"ProducerFencedError", "TransactionAbortedError", "CommitUnknownError"}
_EXPECTED = {
    "begin": _WRITING,
    "flush": _WRITING,
    "commit": _WRITING,
    "close": _WRITING,
    "abort": {"ProducerFencedError", "CommitUnknownError"},
    "create_topic": {"InvalidStateError"},
    "alter_topic": {"InvalidStateError", "SchemaError"},
    "fence": {"NotFoundError"},
}
_READING = {"read", "poll", "describe", "drained"}
_AT_REST = {"Empty", "CompleteCommit", "CompleteAbort"}


def check_health(facts, cleanup, is_refusal):
    killed = {op.args["victim"] for op in facts.all("killed")}
    for op in facts.operations:
        if op.end == math.inf and op.process not in killed:
            facts.report("stuck client", f"{op} never ended")
        elif op.error and not (_is_expected(facts, cleanup, op) or is_refusal(op)):
            name = "corrupt store" if op.error == "CorruptStoreError" else "unexpected error"
            facts.report(name, f"{op} raised {op.error}: {op.message}")
    for op in facts.done("verify"):
        for problem in op.result:
            facts.report("corrupt store", f"{op} found: {problem}")
    for op in facts.done("describe"):
        for partition, stable, end in op.result if op.args["final"] else ():
            if stable != end:
                where = f'partition {partition} of topic "{op.args["topic"]}"'
                facts.report("stuck client", f"{where} is stable to {stable}, not to {end}")
    for op in facts.done("journal"):
        _check_journal(facts, op)


def _check_journal(facts, op):
    last = {}
    for id_, step, state, *_ in op.result:
        if step != (due := last[id_][0] + 1 if id_ in last else 0):
            facts.report("corrupt store", f'{op} has step {step} of "{id_}" in place of {due}')
        last[id_] = (step, state)
    for id_, (_, state) in last.items() if op.args["final"] else ():
        if state not in _AT_REST:
            facts.report("stuck client", f'"{id_}" is left in state {state}')


def _is_expected(facts, cleanup, op):
    if op.args.get("final"):
        return False
    if op.error in _ANYWHERE or op.error in _EXPECTED.get(op.f, ()):
        return True
    topics = [op.args["topic"]] if op.args.get("topic") else list(cleanup.deletions)
    was_deleted = any(each.start < op.end for at in topics for each in cleanup.deletions[at][:1])
    match op.error:
        case "UnsupportedFormatError":
            is_upgraded = any(each.start < op.end for each in facts.all("upgrade")[:1])
            return op.process in facts.released and is_upgraded
        case "NotFoundError" | "SchemaError":
            return was_deleted
        case "DataLossError":
            return was_deleted or op.args.get("topic") in cleanup.retained
        case "SnapshotExpiredError":
            ran = (*facts.all("compact")[:1], *facts.all("vacuum")[:1])
            return op.f in _READING and any(each.start < op.end for each in ran)
        case "TransactionAbortedError":
            # Another vacuum's horizon may refuse a slow rewrite.
            return op.f in ("compact", "erase") and bool(facts.all("vacuum"))
        case "InvalidStateError":
            if op.f == "subscribe":
                return op.args["topic"] in cleanup.compacted and op.args["order"] == "commit"
            return op.f == "start" and "belongs to transaction group" in op.message
    return False
