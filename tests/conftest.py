import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.fleet import Fleet

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("EMBERFL_TEST_DATA")
    if not folder:
        pytest.skip("set EMBERFL_TEST_DATA to a folder of public data sets")
    return Path(folder)


@pytest.fixture
def fleet(tmp_path):
    with Fleet(tmp_path) as running:
        yield running
