from contextlib import closing

import pytest

from tests.support.served import Served


@pytest.fixture
def served(tmp_path):
    with closing(Served(tmp_path)) as running:
        yield running
