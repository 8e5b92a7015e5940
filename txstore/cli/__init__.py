"""The `txstore` command."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder

import typer

from txstore.cli import admin, consume, inspect, maintain, produce
from txstore.cli.exits import BROKEN_PIPE, USAGE
from txstore.cli.output import Notices, notice
from txstore.errors import TxStoreError
from txstore.spark.jobs import FAILED, exit_code

_COMMANDS = {
    "Set up": (admin.init, admin.create, admin.alter, admin.delete),
    "Records": (produce.produce, consume.consume),
    "Look": (
        inspect.status,
        inspect.topics,
        inspect.describe,
        inspect.groups,
        inspect.lag,
        inspect.transactions,
        inspect.history,
    ),
    "Repair and maintain": (
        maintain.recover,
        maintain.fence,
        maintain.compact,
        maintain.erase,
        maintain.vacuum,
        maintain.verify,
    ),
}
_WORDING = {
    "create one there": "create one with `txstore init`",
    "force=True (--force on a command line)": "--force",
    "exist_ok=True": "--exist-ok",
    "store.transactions()": "`txstore transactions`",
    "store.history()": "`txstore history`",
    "store.recover()": "`txstore recover`",
    "store.topics()": "`txstore topics`",
}


def main() -> None:
    """Run the command line as a process of its own."""
    # Arrow imports pandas wherever it is installed, which takes longer than most commands do.
    sys.meta_path.insert(0, _WithoutPandas())
    # Otherwise each collection, and the exit, would walk all that was imported.
    gc.freeze()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = run(sys.argv[1:])
    if code == BROKEN_PIPE:
        # Python would otherwise complain, as it exits, that it cannot flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code. An error takes one line on standard error."""
    logger, handler = logging.getLogger("txstore"), Notices(logging.WARNING)
    logger.addHandler(handler)
    try:
        words = list(arguments) or ["--help"]
        return _app(words[0])(words, "txstore", standalone_mode=False) or 0
    except typer.TyperException as error:
        notice(f"{error.format_message().removesuffix('.')}. See --help.")
        return USAGE
    except TxStoreError as error:
        notice(f"{type(error).__name__}: {_in_options(str(error))}")
        return exit_code(error)
    except OSError as error:
        notice(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        return FAILED
    finally:
        logger.removeHandler(handler)


def _in_options(message: str) -> str:
    """Word the library's advice for the command line."""
    for python, option in _WORDING.items():
        message = message.replace(python, option)
    return message


def _app(first: str) -> typer.Typer:
    app = typer.Typer(
        help="Kafka's transactions on S3 or a folder. Every command takes the store first.",
        add_completion=False,
        # A traceback's local variables could hold credentials.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Building a command takes milliseconds, so the others are left out once one is named. The
    # callback keeps typer from taking a lone command for the whole program.
    app.callback()(lambda: None)
    every = [(panel, each) for panel, commands in _COMMANDS.items() for each in commands]
    for panel, command in [pair for pair in every if pair[1].__name__ == first] or every:
        app.command(rich_help_panel=panel)(command)
    return app


class _WithoutPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("The command does without pandas.", name=name)
