"""Time txstore beside its peers. Data goes to the temporary folder, so TMPDIR picks the disk."""

import argparse
import sys
import traceback
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from benchmarks import report, results
from benchmarks.catalog import BENCHMARKS, measure
from benchmarks.harness import Run, fresh_processes


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to try the harness")
    parser.add_argument("--rounds", type=int, help="instead of each benchmark's own number")
    parser.add_argument(
        "--output",
        type=Path,
        default=report.DEFAULT_RESULTS,
        help="the JSON file into which results are merged (default: %(default)s)",
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}: choose from {', '.join(BENCHMARKS)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.output.exists():
        # A file that cannot be merged into should be found out before the work, not after it.
        report.load_or_exit(parser, arguments.output)

    console, failed = Console(), []
    for name in arguments.names or BENCHMARKS:
        console.rule(name)
        try:
            with fresh_processes() as process:
                run = Run(arguments.quick, arguments.rounds)
                result = process.submit(measure, name, run).result()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            results.merge(arguments.output, name, None)
            continue
        results.merge(arguments.output, name, result)
        for row in result.findings.rows:
            console.print(Markdown(report.sentence(row)))
        for figure in result.findings.figures:
            console.print(Markdown(f"{figure.name}: {report.amount(figure)}"), style="dim")
        console.print(f"Took {result.seconds:.0f} s.", style="dim", highlight=False)
    if failed:
        print(f"These failed, and have no result: {', '.join(failed)}.", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
