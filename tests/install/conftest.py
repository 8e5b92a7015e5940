import shutil
import sys

import pytest

from tests.install.environment import SHIPPED, call
from tests.support.tools import ROOT


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of what the image is built from, since a build leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="session")
def wheel(source, tmp_path_factory):
    """Built by way of the source distribution, so that is shown to be complete too."""
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl"))
