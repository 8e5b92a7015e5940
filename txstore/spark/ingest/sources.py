"""Which files an argument names, and how they are spelled."""

import codecs
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec

from txstore.errors import InvalidStateError, NotFoundError, SchemaError, StorageError
from txstore.storage.urls import open_backend

FORMATS = {
    ".csv": "csv",
    ".tsv": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
}
_COMPRESSED = (".gz", ".bz2")
_HIDDEN = ("_", ".")


@dataclass(frozen=True)
class Spelling:
    """How the files write their values."""

    format: str | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    nulls: tuple[str, ...] = ()
    trim: bool = False
    decimal_comma: bool = False
    date_format: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InvalidStateError(
                f"{self.separator!r} cannot be the separator. Give one character, or \\t for a tab."
            )
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InvalidStateError(
                f"There is no encoding {self.encoding!r}. Try utf-8, utf-16 or windows-1252."
            ) from None


@dataclass(frozen=True)
class Source:
    """One file."""

    url: str
    spelling: Spelling
    storage_options: Mapping[str, Any] = field(repr=False)

    @property
    def format(self) -> str:
        """Which of Spark's readers takes it."""
        if chosen := self.spelling.format or FORMATS.get(self._suffix):
            return chosen
        raise self.refusal(f"its name ends in none of {', '.join(FORMATS)}. Give --format.")

    @property
    def separator(self) -> str:
        """What stands between the values of a CSV file."""
        return self.spelling.separator or ("\t" if self._suffix == ".tsv" else ",")

    @property
    def encoding(self) -> str:
        """The encoding under a name that Python and Java both know."""
        return codecs.lookup(self.spelling.encoding).name.removesuffix("-sig")

    def open(self) -> IO[str]:
        """Open the file as text, with its line ends as they are and without a byte-order mark."""
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        text: IO[str] = _filesystem(self.url, self.storage_options).open(
            self.url, "rt", compression="infer", encoding=encoding, newline=""
        )
        return text

    def refusal(self, cause: str) -> SchemaError:
        """Return the error for this file, to be raised by the caller."""
        return SchemaError(f"{self.url}: {cause}")

    @property
    def _suffix(self) -> str:
        path = PurePosixPath(self.url)
        return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def find_sources(path: str, spelling: Spelling, options: Mapping[str, Any]) -> list[Source]:
    """Return a file, or the files of a folder by name. No character of the path is a pattern."""
    url = open_backend(path, options).url
    with _reaching(url):
        filesystem = _filesystem(url, options)
        is_folder = filesystem.info(url)["type"] == "directory"
        entries = filesystem.ls(url, detail=True) if is_folder else []
    if not is_folder:
        source = Source(url, spelling, options)
        if PurePosixPath(url).name.startswith(_HIDDEN):
            raise source.refusal('Spark passes over a name that begins with "_" or ".". Rename it.')
        return [source]
    kinds = {entry["name"].rpartition("/")[2]: entry["type"] for entry in entries}
    names = sorted(name for name in kinds if name and not name.startswith(_HIDDEN))
    if inner := [name for name in names if kinds[name] == "directory"]:
        raise InvalidStateError(f"{url} holds the folder {inner[0]}. Name each folder of files.")
    if not names:
        raise NotFoundError(f"{url} holds no files. Check the path.")
    return [Source(f"{url}/{name}", spelling, options) for name in names]


def _filesystem(url: str, options: Mapping[str, Any]) -> Any:
    if url.startswith("s3://"):
        return fsspec.filesystem("s3", **{**options, "use_listings_cache": False})
    return fsspec.filesystem("file")


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFoundError(f"There is no file {url}. Check the path.") from None
    except OSError as error:
        raise StorageError(f"Could not read {url}: {error}.") from error
