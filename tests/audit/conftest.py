import pytest

import txstore
from tests.audit.scene import contents, stage


@pytest.fixture(scope="session")
def _staged_url(tmp_path_factory):
    return stage(txstore.Store(tmp_path_factory.mktemp("audit") / "store", create=True)).url


@pytest.fixture
def staged(_staged_url):
    """The store of `scene.stage`, read-only. Any reader that may write would abort "late"."""
    before = contents(_staged_url)
    yield txstore.Store(_staged_url, read_only=True)
    assert contents(_staged_url) == before
