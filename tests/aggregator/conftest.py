import pytest

from tests.support.scripted import Scripted


@pytest.fixture
def server(tmp_path):
    scripted = Scripted(tmp_path / "state")
    yield scripted
    scripted.aggregator.database.close()
