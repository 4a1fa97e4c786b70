import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from emberfl_agent.tasks import files
from tests.support.fleet import Fleet
from tests.support.servers import shared_urls

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A shell's background job ignores Ctrl-C, which the processes that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["EMBERFL_AGENT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def caplog(caplog):
    """A process names each skipped file once, and other tests' files have the same names."""
    files._named.clear()
    return caplog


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


@pytest.fixture
def shared_stores():
    if "EMBERFL_TEST_POSTGRES" not in os.environ:
        pytest.skip("needs PostgreSQL and S3: run under `python -m tests.support.servers`")
    return shared_urls()


def pytest_collection_modifyitems(items):
    """Those that may take longest go first, so that no core is idle at the end."""
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


def pytest_collection_finish():
    """Each full collection would walk through all that torch and the others have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("local_stores") and os.getenv("EMBERFL_TEST_STORES") == "shared":
        pytest.skip("it is about SQLite or the folder store")
