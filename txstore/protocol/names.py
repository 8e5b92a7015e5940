"""Which names are allowed, and how they become keys that stay inside the store."""

import hashlib
import re
from collections.abc import Mapping

from txstore.errors import InvalidStateError

MAX_TOPIC_CHARACTERS = 249
MAX_TEXT_CHARACTERS = 1024
MAX_TAGS = 64

_TOPIC = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_PLAIN = re.compile(r"[a-z0-9]([a-z0-9._-]{0,98}[a-z0-9])?")
_FILE = re.compile(r"\.?(\d{16})-")


def check_text(kind: str, text: object, *, may_be_empty: bool = False) -> str:
    """Return a user's text if it is short enough and can be stored."""
    if not isinstance(text, str) or not (text or may_be_empty):
        raise InvalidStateError(f"A {kind} must be a non-empty string, not {text!r:.80}.")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InvalidStateError(
            f"The {kind} {text[:40]!r}… has {len(text)} characters; "
            f"the limit is {MAX_TEXT_CHARACTERS}."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidStateError(f"The {kind} {text!r} is not valid Unicode.") from error
    return text


def check_name(kind: str, name: object) -> str:
    """Return an id or a group's name if it is allowed."""
    text = check_text(kind, name)
    if text.startswith("_"):
        raise InvalidStateError(f"The {kind} {text!r} begins with '_', which is reserved.")
    return text


def check_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Return a copy of a transaction's tags if they are all text, and few enough."""
    if not isinstance(tags, Mapping):
        raise InvalidStateError(f"tags is {tags!r:.80}. Give a dict of strings.")
    if len(tags) > MAX_TAGS:
        raise InvalidStateError(f"A transaction has {len(tags)} tags; the limit is {MAX_TAGS}.")
    return {
        check_text("tag name", name): check_text("tag value", value, may_be_empty=True)
        for name, value in tags.items()
    }


def topic_folder(name: str) -> str:
    """Return a topic's folder. Names that differ only in case meet there, so one is refused."""
    check_name("topic name", name)
    if len(name) > MAX_TOPIC_CHARACTERS or not _TOPIC.fullmatch(name):
        raise InvalidStateError(
            f"The topic name {name[:80]!r} is not allowed. Use up to {MAX_TOPIC_CHARACTERS} ASCII "
            "letters, digits, '.', '_' and '-', beginning with a letter or digit."
        )
    return f"topics/{name.lower()}"


def segment(name: str) -> str:
    """Turn any name into one path segment that is safe on every file system and in a URL."""
    if _PLAIN.fullmatch(name):
        return name
    # No plain name holds '~', so a digest never collides with one.
    hint = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40]
    return f"{hint or 'x'}~{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def file_name(begun_micros: int, token: str) -> str:
    """Name a Parquet file so that vacuum can tell its age without trusting the store's clock."""
    return f"{begun_micros:016d}-{token}.parquet"


def begun_micros(name: str) -> int | None:
    """Return when a file was begun, or None if txstore did not name it."""
    match = _FILE.match(name)
    return int(match[1]) if match else None


def is_older(name: str, horizon_micros: int) -> bool:
    """Whether a file was begun before a horizon, so that vacuum may have deleted it."""
    begun = begun_micros(name)
    return begun is not None and begun < horizon_micros
