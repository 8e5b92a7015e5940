import shutil

import pytest

from tests.damage.sample import write_sample


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The sample store's folder, which no test changes."""
    folder = tmp_path_factory.mktemp("sample")
    write_sample(folder)
    return folder


@pytest.fixture
def folder(sample, tmp_path):
    """A copy of it."""
    return shutil.copytree(sample, tmp_path / "copy")
