"""Runs a notebook as `jupyter execute` does, and gives back what it showed."""

import json
import subprocess
from typing import NamedTuple


class Shown(NamedTuple):
    text: str
    pictures: int


def execute(python, notebook, output, environment):
    """Run every cell in that interpreter, which fails the test if one raises."""
    start = "from nbclient.cli import main; main()"
    command = [python, "-c", start, "--startup_timeout=240", f"--output={output}", notebook]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-6000:]
    cells = json.loads(output.read_text())["cells"]
    outputs = [each for cell in cells for each in cell.get("outputs", ())]
    shown = [each.get("data") or {"text/plain": each["text"]} for each in outputs]
    text = "\n".join("".join(each["text/plain"]) for each in shown)
    return Shown(" ".join(text.split()), sum("image/png" in each for each in shown))
