"""A planned read as a pyarrow dataset, for engines that push columns and filters down.

Arrow scans Parquet files and knows nothing of transactions, so it is given a file system in which
every file holds only visible records. A data file that is visible as a whole is served as it is.
Any other is filtered when it is opened, so a query that prunes it pays nothing for it.
"""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import NoReturn

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from msgspec.structs import replace
from pyarrow import fs

from txstore.client.reading import Read, check_replaced
from txstore.errors import InvalidStateError
from txstore.protocol.planner import FileScan
from txstore.protocol.topic import DataFile
from txstore.storage.datafiles import FileMissingError, data_key, open_checked

_Opener = Callable[[], pa.NativeFile]


def dataset_of(read: Read) -> ds.Dataset:
    """Return a dataset of a read's records. No data file is opened until it is queried."""
    schema, openers = read.query.schema, dict[str, _Opener]()
    guarantees = []
    for scans in _units(read):
        first = scans[0]
        part = read._replace(plan=replace(read.plan, scans=scans))
        opener = _open_as_stored if _is_as_stored(read, first) else _open_filtered
        openers[data_key(read.plan.settings, first.file)] = partial(opener, part)
        guarantees.append(_guarantee(first.file, schema) if len(scans) == 1 else ds.scalar(True))
    return ds.FileSystemDataset.from_paths(
        list(openers),
        schema=schema,
        format=ds.ParquetFileFormat(page_checksum_verification=True),
        filesystem=fs.PyFileSystem(_Files(openers)),
        partitions=guarantees,
    )


def _units(read: Read) -> Iterator[tuple[FileScan, ...]]:
    """Yield the groups of files that can be read without the others."""
    if not read.query.latest:
        yield from ((scan,) for scan in read.plan.scans)
    elif read.plan.settings.is_compacted:
        for _, scans in groupby(read.plan.scans, key=lambda scan: scan.file.partition):
            yield tuple(scans)
    elif read.plan.scans:
        yield read.plan.scans


def _is_as_stored(read: Read, scan: FileScan) -> bool:
    query = read.query
    is_plain = not (query.filter or query.latest or any(at.startswith("_") for at in query.columns))
    return is_plain and scan.is_whole and not scan.file.tombstones


def _open_as_stored(read: Read) -> pa.NativeFile:
    settings = read.plan.settings
    try:
        return open_checked(read.client.site, settings, read.plan.scans[0].file)
    except FileMissingError as error:
        check_replaced(read.client.logs.topic(settings.name), error)
        raise


def _open_filtered(read: Read) -> pa.NativeFile:
    # Arrow may keep a file's footer between queries. The same records always give the same bytes.
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, read.query.schema, write_statistics=False) as writer:
        for table in read.tables():
            writer.write_table(table)
    return pa.BufferReader(sink.getvalue())


def _guarantee(file: DataFile, schema: pa.Schema) -> ds.Expression:
    """Return what the manifest knows of a file, by which Arrow skips it without a request."""
    facts = [ds.scalar(True)]
    if "_partition" in schema.names:
        facts.append(ds.field("_partition") == pa.scalar(file.partition, pa.int32()))
    for field in schema:
        bounds = file.statistics.get(field.name)
        # Arrow takes a bound to mean that there is no null, and orders NaN unlike txstore.
        if bounds is None or bounds.nulls or not _is_bounded(field.type):
            continue
        for compare, bound in ((operator.ge, bounds.low), (operator.le, bounds.high)):
            if bound is not None:
                facts.append(compare(ds.field(field.name), pa.scalar(bound, field.type)))
    return reduce(operator.and_, facts)


def _is_bounded(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_temporal(kind))


class _Files(fs.FileSystemHandler):  # type: ignore[misc]
    """Opens the files of one read, and does nothing else."""

    def __init__(self, openers: Mapping[str, _Opener]) -> None:
        self._openers = openers

    def __reduce__(self) -> NoReturn:
        raise InvalidStateError(
            "A dataset cannot be sent to another process. Send snapshot.token, and make it there."
        )

    def get_type_name(self) -> str:
        return "txstore"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: Sequence[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(path, fs.FileType.File) for path in paths]

    def open_input_file(self, path: str) -> pa.NativeFile:
        return self._openers[path]()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidStateError("A snapshot's dataset can only be scanned.")

    open_input_stream = open_input_file
    get_file_info_selector = open_output_stream = open_append_stream = _refuse
    create_dir = move = copy_file = delete_file = _refuse
    delete_dir = delete_dir_contents = delete_root_dir_contents = _refuse
