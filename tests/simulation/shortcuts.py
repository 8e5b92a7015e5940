"""Spares most runs the cost of encoding the logs' own Parquet files, which is half of their time.

The same objects are put, got and deleted, but each holds only its name, and the table waits here.
Data files are always real, and always fetched, but a run may check and parse each only once.
"""

import sys
from contextlib import nullcontext
from functools import cache

from txstore.storage import parquet
from txstore.storage.files import datafiles, staging


def skip_log_parquet(world):
    tables, decode_really = {}, parquet.decode_parquet

    def encode(table, name, *_, **__):
        key = f"{name} {len(tables)}".encode()
        tables[key] = table
        return key

    def decode(data, *arguments, **options):
        return tables[data] if data in tables else decode_really(data, *arguments, **options)

    for module in _modules_using("encode_parquet", len(sys.modules)):
        world.tune(module, encode_parquet=encode)
    for module in _modules_using("decode_parquet", len(sys.modules)):
        world.tune(module, decode_parquet=decode)


@cache
def _modules_using(function, _module_count):
    """Return the modules that have imported a function. Each import makes them be sought again."""
    return [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("txstore.") and module not in (parquet, staging)
        if function in vars(module)
    ]


def open_data_files_once(world):
    opened, open_really = {}, parquet.parquet_reader

    def open_(source, name, where):
        key = (where, source.size())
        if key not in opened:
            opened[key] = world.enter_context(open_really(source, name, where))
        return nullcontext(opened[key])

    world.tune(datafiles, parquet_reader=open_)
