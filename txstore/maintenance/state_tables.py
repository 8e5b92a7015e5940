"""Upkeep of the Delta state tables, which keeps every row and their order."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from txstore.client.inspection import read_table_file, table_files
from txstore.client.logs import JournalLog
from txstore.maintenance.decisions import commit_swap
from txstore.maintenance.reports import Compacted, OnProgress, Progress
from txstore.protocol import merging, rewrites
from txstore.protocol.journal import FILES, FilesJoined, Journal, TableFile
from txstore.protocol.rewrites import StepRefusedError
from txstore.storage.checkpoints import View
from txstore.storage.delta_checkpoints import write_delta_checkpoint
from txstore.storage.envelope import damaged
from txstore.storage.parquet import encode_parquet
from txstore.storage.rewriting import AHEAD_FILES
from txstore.storage.runtime import parallel
from txstore.storage.site import Site

# A file is joined in memory, by whichever process runs the job.
TARGET_BYTES = 16 * 2**20
TARGET_ROWS = 250_000


def compact_state_table(
    site: Site, log: JournalLog, progress: OnProgress, *, dry_run: bool
) -> Compacted | None:
    """Join a state table's small files, and leave a Delta checkpoint."""
    view, first = _load(log)
    if (table := view.head.table) is None:
        return None
    row, end, files = Compacted("state table", table.group), view.head.rows, first
    row.begin(first)
    replaced: set[str] = set()
    while True:
        tiers = merging.tiers([f for f in files if f.first_row < end], TARGET_BYTES, TARGET_ROWS)
        groups, before = [group for group in tiers if len(group) > 1], len(replaced)
        for done, group in enumerate(groups):
            progress(Progress(log.layout.folder, "merge", done, len(groups)))
            if dry_run or _join(site, log, group):
                replaced.update(file.name for file in group)
            else:
                row.steps_skipped += 1
        if groups:
            progress(Progress(log.layout.folder, "merge", len(groups), len(groups)))
        view, files = _load(log)
        if dry_run or len(replaced) == before:
            break
    if not dry_run:
        write_delta_checkpoint(site, log.layout, view.number, table, files)
        row.end(files)
    row.files_replaced = sum(file.name in replaced for file in first)
    return row


def checkpoint_state_table(site: Site, log: JournalLog) -> int:
    """Write both kinds of checkpoint at one version, and return it for a floor."""
    while True:
        wanted = log.checkpoint_for_floor()
        view, files = _load(log, wanted)
        # Another vacuum may have taken that version's lists, and then the state has moved on.
        if view.number == wanted.number:
            if view.head.table:
                write_delta_checkpoint(site, log.layout, view.number, view.head.table, files)
            return view.number


def read_live_file(site: Site, log: JournalLog, file: TableFile) -> pa.Table | None:
    """Return a file's rows, or None if it has been joined with others and deleted."""
    where = site.locate(f"{log.layout.folder}/{file.name}")
    if (table := read_table_file(site, log, file)) is None:
        if log.read(lambda view: file.name in log.items(view, FILES, file.first_row)):
            raise damaged(where, "it is missing")
    elif table.num_rows != file.rows:
        raise damaged(where, f"it has {table.num_rows} rows, but its commit says {file.rows}")
    return table


def read_live_files(site: Site, log: JournalLog, files: Sequence[TableFile]) -> pa.Table | None:
    """Return the rows of some files, or None if any has been joined with others and deleted."""
    tables, width = [], AHEAD_FILES if site.backend.remote else 1
    for first in range(0, len(files), width):
        reads = [partial(read_live_file, site, log, file) for file in files[first : first + width]]
        tables += parallel(site.runtime, reads)
        if any(table is None for table in tables[first:]):
            return None
    return pa.concat_tables(tables).combine_chunks()


def _load(
    log: JournalLog, view: View[Journal] | None = None
) -> tuple[View[Journal], list[TableFile]]:
    return log.read(lambda held: (held, table_files(log, held)), view)


def _join(site: Site, log: JournalLog, files: Sequence[TableFile]) -> bool:
    if (table := read_live_files(site, log, files)) is None:
        return False
    name = site.new_file_name(log.known().head.horizon_micros)
    data = encode_parquet(table, name, "snappy")
    site.put(f"{log.layout.folder}/{name}", data)
    added = TableFile(name, len(data), files[0].first_row, table.num_rows)

    def decide(view: View[Journal]) -> list[FilesJoined]:
        live = log.items(view, FILES, added.first_row)
        return rewrites.plan_join(view.head, live, files, added, site.runtime.now_micros())

    try:
        commit_swap(log, decide, FILES, lambda head: head.horizon_micros)
    except StepRefusedError:
        return False
    return True
