"""Text as typed values. Spark's own casts round, cut off and guess, so each is guarded."""

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from txstore.errors import SchemaError
from txstore.records.names import Names, path_of, refusal
from txstore.spark.failures import TaskError
from txstore.spark.ingest.sources import Source, Spelling

WHOLE = r"\A[+-]?\d+\z"
NUMBER = r"\A[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,4})?\z"
NOT_FINITE = r"\A(?i)(nan|[+-]?inf(inity)?)\z"
_DATE = r"\d{4}-\d\d-\d\d"
_TIME = rf"{_DATE}[T ]\d\d:\d\d(:\d\d(\.\d{{1,6}}0{{0,3}})?)?"
_ZONE = r" ?(Z|UTC|[+-]\d\d(:?\d\d)?)"
_NUMBER_ADVICE = "Fix it, or give --null or --decimal-comma."
_ADVICE = {
    "boolean": "Write true or false, or give --null.",
    "date": "Write it like 2024-01-31, or give --date-format or --null.",
    "timestamp": "Write it with its zone, like 2024-01-31T10:00:00Z, or give --null.",
    "timestamp_ntz": "Write it with no zone, like 2024-01-31T10:00:00, or give --null.",
}


def converted(
    value: Column, given: T.DataType, wanted: T.DataType, path: str, source: Source
) -> Column:
    """Return text, or a structure of it, in another type. A value that does not fit fails."""

    def child(inner: Column, had: T.DataType, kind: T.DataType, name: str) -> Column:
        return converted(inner, had, kind, path_of(path, name), source)

    match given, wanted:
        case T.StringType(), T.StringType():
            return value
        case T.StringType(), T.BinaryType():
            raise refusal(path, "is binary, which text cannot hold. Load it from Parquet.")
        case T.StringType(), _:
            return _from_text(value, wanted, path, source)
        case T.ArrayType(elementType=had), T.ArrayType(elementType=kind):
            return F.transform(value, lambda item: child(item, had, kind, "item"))
        case T.MapType(valueType=had), T.MapType(keyType=key_kind, valueType=kind):
            values = F.transform_values(value, lambda _, item: child(item, had, kind, "value"))
            return F.transform_keys(
                values, lambda key, _: child(key, T.StringType(), key_kind, "key")
            )
        case T.StructType() as held, T.StructType() as struct:
            positions = Names(struct.names, path).positions(held.names)
            fields = [
                child(value[held[at].name], held[at].dataType, struct[name].dataType, name).alias(
                    name
                )
                if (at := positions.get(name)) is not None
                else F.lit(None).cast(struct[name].dataType).alias(name)
                for name in struct.names
            ]
            return F.when(value.isNotNull(), F.struct(*fields))
    raise refusal(path, f"is {wanted.simpleString()}, but the file has {given.typeName()}s there.")


def parsed(text: Column, kind: T.DataType, spelling: Spelling) -> Column:
    """Return the value that some trimmed text spells exactly, or else null."""
    match kind:
        case T.BooleanType():
            return F.when(F.lower(text).isin("true", "false"), F.lower(text) == "true")
        case T.DateType() if spelling.date_format:
            return F.try_to_date(text, spelling.date_format)
        case T.DateType():
            return F.when(text.rlike(rf"\A{_DATE}\z"), text.try_cast(kind))
        case T.TimestampNTZType():
            return F.when(text.rlike(rf"\A({_TIME}|{_DATE})\z"), text.try_cast(kind))
        case T.TimestampType():
            # Spark takes a zone only after seconds.
            full = F.regexp_replace(text, r"\A(.{13}:\d\d)(?!:)", "$1:00")
            return F.when(text.rlike(rf"\A{_TIME}{_ZONE}\z"), full.try_cast(kind))
        case T.FloatType() | T.DoubleType():
            return _float(with_point(text, spelling), kind)
        case T.DecimalType():
            number = with_point(text, spelling)
            return F.when(_has_at_most(number, kind.scale), number.try_cast(kind))
        case T.IntegralType():
            number = with_point(text, spelling)
            whole = number.try_cast("decimal(38,0)").try_cast(kind)
            return F.when(text.rlike(WHOLE), text.try_cast(kind)).when(
                _has_at_most(number, 0), whole
            )
    return F.lit(None).cast(kind)


def with_point(text: Column, spelling: Spelling) -> Column:
    """Return a number with a decimal point. A thousands mark then makes it no number."""
    return F.translate(text, ",.", ".,") if spelling.decimal_comma else text


def places(number: Column) -> Column:
    """Return how many decimal places it takes to write a number without an exponent."""
    exponent = F.regexp_extract(number, "[eE](.*)", 1).try_cast("int")
    return F.length(F.regexp_extract(number, r"\.(\d*[1-9])", 1)) - F.coalesce(exponent, F.lit(0))


def _from_text(value: Column, kind: T.DataType, path: str, source: Source) -> Column:
    text = F.trim(value)
    advice = _ADVICE.get(kind.typeName(), _NUMBER_ADVICE)
    if not isinstance(kind, T.AtomicType):
        advice = "Load it from JSON that has that structure, or from Parquet."
    message = F.concat(
        F.lit(f'{source.url}: column "{path}" is {kind.simpleString()}, which cannot hold "'),
        F.substring(value, 1, 80),
        F.lit(f'". {advice}'),
    )
    report = F.to_json(F.array(F.lit(SchemaError.__name__), message))
    failure = F.raise_error(F.concat(F.lit(f"{TaskError.__name__}: "), report)).cast(kind)
    return F.when(text != "", F.coalesce(parsed(text, kind, source.spelling), failure))


def _has_at_most(number: Column, scale: int) -> Column:
    return number.rlike(NUMBER) & (places(number) <= scale)


def _float(number: Column, kind: T.DataType) -> Column:
    value = number.try_cast(kind)
    is_finite = F.abs(value) < float("inf")
    is_lost = (value == 0) & number.rlike(r"\A[^eE]*[1-9]")
    # A fraction is expected to be rounded. A whole number, such as an id, is not.
    limit = 2**24 if isinstance(kind, T.FloatType) else 2**53
    is_exact = ~number.rlike(WHOLE) | (F.abs(number.try_cast("decimal(38,0)")) <= limit)
    return F.when(number.rlike(NUMBER) & is_finite & ~is_lost & is_exact, value).when(
        number.rlike(NOT_FINITE), value
    )
