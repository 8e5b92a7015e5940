"""The `txstore` command."""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder

import typer

from txstore.cli import admin, consume, inspect, maintain, produce
from txstore.cli.exits import BROKEN_PIPE, FAILED, USAGE, code_of
from txstore.cli.output import Notices, notice
from txstore.errors import TxStoreError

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


def main() -> None:
    """Run the command line as a process of its own."""
    # Arrow imports pandas wherever it is installed, which takes longer than most commands do.
    sys.meta_path.insert(0, _WithoutPandas())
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
        return _app()(list(arguments) or ["--help"], "txstore", standalone_mode=False) or 0
    except typer.TyperException as error:
        notice(f"{error.format_message()} See --help.")  # type: ignore[attr-defined]
        return USAGE
    except TxStoreError as error:
        notice(f"{type(error).__name__}: {error}")
        return code_of(error)
    except OSError as error:
        notice(str(error))
        return FAILED
    finally:
        logger.removeHandler(handler)


def _app() -> typer.Typer:
    app = typer.Typer(
        help="Kafka's transactions on S3 or a folder. Every command takes the store first.",
        add_completion=False,
        # A traceback's local variables could hold credentials.
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, commands in _COMMANDS.items():
        for command in commands:
            app.command(rich_help_panel=panel)(command)
    return app


class _WithoutPandas(MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("The command does without pandas.", name=name)
