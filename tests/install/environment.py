"""New environments with the wheel installed, made with no network.

An environment gets links to just those of this one's packages that the wheel's metadata asks for,
so a dependency that is not declared is missed here as it would be by a user.
"""

import os
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

SHIPPED = ("txstore", "spark_jobs", "conf", "notebooks")


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    return done.stdout


def pip(*arguments):
    # Spark's tests put the repository on the path, where pip would find txstore installed already.
    variables = os.environ | {"PYTHONPATH": ""}
    command = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    return call(*command, *arguments, env=variables)


class Environment:
    def __init__(self, prefix, wheel, extra="", also=()):
        venv.create(prefix, symlinks=True)
        self.prefix, self.python = prefix, prefix / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(prefix)}))
        pip("--python", self.python, "install", "--no-index", "--no-deps", wheel)
        (installed,) = metadata.distributions(name="txstore", path=[str(self.packages)])
        self._linked = set()
        self._link_all([*installed.requires, *also], extra)

    @property
    def variables(self):
        """The variables of a shell in which it is active, with no way back to the repository."""
        own = ("PYTHON", "PYSPARK_", "SPARK_", "TXSTORE_")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        return kept | {"PATH": f"{self.prefix}/bin{os.pathsep}{os.environ['PATH']}"}

    def _link_all(self, requirements, extra):
        for wanted in map(Requirement, requirements or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
                continue
            held = metadata.distribution(wanted.name)
            assert wanted.specifier.contains(held.version, prereleases=True), wanted
            for its_extra in {"", *wanted.extras}:
                if (held.name, its_extra) not in self._linked:
                    self._linked.add((held.name, its_extra))
                    self._link(held)
                    self._link_all(held.requires, its_extra)

    def _link(self, distribution):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (self.packages / name).exists():
                (self.packages / name).symlink_to(distribution.locate_file(name))
