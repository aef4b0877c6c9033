import pytest

from tests.host.fake_host import FakeHost
from tests.web.helpers import Site


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
