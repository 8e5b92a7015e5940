"""A new topic's columns from its first files. A type is for ever, so doubt is an error."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from txstore.records.names import fold_case
from txstore.records.schema import MAX_DECIMAL_DIGITS
from txstore.spark.ingest.frames import Opened
from txstore.spark.ingest.sources import Spelling
from txstore.spark.ingest.text import NOT_FINITE, NUMBER, WHOLE, parsed, places, with_point

_TYPES: dict[str, T.DataType] = {
    "boolean": T.BooleanType(),
    "date": T.DateType(),
    "timestamp_ntz": T.TimestampNTZType(),
    "timestamp": T.TimestampType(),
}
_CODE = r"\A(0\d+|\+\d+)\z"
"""Digits that would lose something as a number: a postcode, a telephone number."""
_NEARLY = "|".join(
    (
        r"\A[-+\u2212(]?\p{Sc}? ?\d+([,.\h\u202f']\d{3})*([.,]\d+)?[-)]? ?[%\p{Sc}]?\z",
        r"\A\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}([T ]\d.*)?\z",
        r"\A(\d{1,2}[ -]\p{L}{3,9}\.?[ -]|\p{L}{3,9}\.? \d{1,2}, )\d{4}( \d.*)?\z",
    )
)
"""Numbers and dates in spellings that can be read in more than one way."""
_DOUBLE_DIGITS = 17


def infer_schema(files: Sequence[Opened], given: Mapping[str, T.DataType]) -> T.StructType:
    """Return the files' columns, with the types `given` by folded name or else those that fit."""
    fields: dict[str, T.StructField] = {}
    for file in files:
        for field in file.schema:
            fields.setdefault(fold_case(field.name), field)
    open_names = [name for name in fields if name not in given]
    found = _survey(files, open_names)
    kinds = {
        name: _choose(files, fields[name].name, found[at]) if found[at] else fields[name].dataType
        for at, name in enumerate(open_names)
    }
    return T.StructType(
        [T.StructField(field.name, {**kinds, **given}[name]) for name, field in fields.items()]
    )


def _survey(files: Sequence[Opened], names: Sequence[str]) -> dict[int, dict[str, Row]]:
    """Count the values of each sort in each flat column of the text files."""
    found: dict[int, dict[str, Row]] = defaultdict(dict)
    cells = [each for at, file in enumerate(files) if (each := _cells(file, at, names)) is not None]
    if not cells:
        return found
    spelling = files[0].source.spelling
    values = reduce(lambda left, right: left.union(right), cells)
    distinct = values.groupBy("column", "text", "is_quoted").agg(
        F.count("*").alias("count"), F.min("file").alias("file")
    )
    number = with_point(F.col("text"), spelling)
    sorts = distinct.groupBy("column", _sort(spelling).alias("sort")).agg(
        F.sum("count").alias("values"),
        F.min(F.struct("file", F.substring("text", 1, 80).alias("text"))).alias("example"),
        F.max(F.length(F.regexp_extract(number, r"\A[+-]?0*(\d*)", 1))).alias("digits"),
        F.max(F.when(number.rlike(NUMBER), places(number))).alias("places"),
    )
    for row in sorts.collect():
        found[row.column][row.sort] = row
    return found


def _cells(file: Opened, number: int, names: Sequence[str]) -> DataFrame | None:
    cells = [
        f"{names.index(name)}, trim(c{at}), "
        f"{file.source.format == 'json' and isinstance(field.dataType, T.StringType)}"
        for at, field in enumerate(file.schema)
        if (name := fold_case(field.name)) in names and isinstance(field.dataType, T.AtomicType)
    ]
    if not cells or file.source.format == "parquet":
        return None
    stack = f"stack({len(cells)}, {', '.join(cells)}) AS (column, text, is_quoted)"
    return file.frame.selectExpr(stack, f"{number} AS file").where("text != ''")


def _sort(spelling: Spelling) -> Column:
    text, number = F.col("text"), with_point(F.col("text"), spelling)
    sort = F.when(F.lit(False), "")
    for name in ("date", "timestamp_ntz", "timestamp"):
        sort = sort.when(parsed(text, _TYPES[name], spelling).isNotNull(), name)
    digits = F.length(F.regexp_replace(number, r"[eE].*|\A[-+.0]+|[.0]+\z|\.", ""))
    is_double = parsed(text, T.DoubleType(), spelling).isNotNull() & (digits <= _DOUBLE_DIGITS)
    is_long = text.rlike(WHOLE) & text.try_cast("long").isNotNull()
    return (
        # JSON says itself what is a string.
        sort.when(F.col("is_quoted"), "text")
        .when(parsed(text, _TYPES["boolean"], spelling).isNotNull(), "boolean")
        .when(text.rlike(_CODE), "code")
        .when(is_long, F.when(is_double, "whole").otherwise("long"))
        .when(number.rlike(NOT_FINITE), "not finite")
        .when(is_double, "double")
        .when(number.rlike(NUMBER) & ~number.rlike("[eE]"), "decimal")
        .when(text.rlike(_NEARLY), "unclear")
        .otherwise("text")
    )


def _choose(files: Sequence[Opened], name: str, sorts: Mapping[str, Row]) -> T.DataType:
    seen = sorts.keys()
    if len(seen) == 1 and (only := next(iter(seen))) in _TYPES:
        return _TYPES[only]
    if seen <= {"whole", "long"}:
        return T.LongType()
    if seen <= {"whole", "double", "not finite"}:
        return T.DoubleType()
    if seen <= {"whole", "long", "double", "decimal"}:
        scale = max(0, *(row.places for row in sorts.values()))
        if scale + max(row.digits for row in sorts.values()) <= MAX_DECIMAL_DIGITS:
            return T.DecimalType(MAX_DECIMAL_DIGITS, scale)
    words = sorts["text"].values if "text" in seen else 0
    is_digits = seen <= {"code", "whole", "long", "decimal"}
    if is_digits or 2 * words > sum(row.values for row in sorts.values()):
        return T.StringType()
    ranked = sorted(
        sorts.values(), key=lambda row: (row.sort not in ("unclear", "text"), row.values)
    )
    odd = ranked[0].example
    beside = f' beside "{ranked[-1].example.text}"' if len(ranked) > 1 else ""
    raise files[odd.file].source.refusal(
        f'column "{name}" has "{odd.text}"{beside}, so its type is unclear. Fix the value, give '
        f"--null, --decimal-comma or --date-format, or keep the text with --type '{name}=string'."
    )
