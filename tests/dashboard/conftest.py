import pytest

from tests.aggregator.conftest import server  # noqa: F401
from tests.support.visitor import Visitor


@pytest.fixture
def operator(server):  # noqa: F811
    return Visitor(server.http.app).log_in()
