import pytest

from tests.upgrade.programs import RELEASE, TODAY
from tests.upgrade.versions import RELEASE_COMMIT, ROOT, Version, export


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    export(RELEASE_COMMIT, folder)
    return Version(RELEASE, folder)


@pytest.fixture
def today():
    return Version(TODAY, ROOT)
