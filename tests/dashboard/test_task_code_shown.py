import pytest

from tests.aggregator.test_publications import fleet, publish, take
from tests.support.scripted import ok


@pytest.mark.slow
def test_the_page_says_who_has_a_version_and_who_refused_it(server, operator):
    assert "Nothing is published" in operator.read("tasks").text
    a, b, _ = fleet(server)
    server.start(rounds=2)
    ok(publish(server, "2"))
    take(a)
    take(b, error="missing_package")
    text = operator.read("tasks").text
    for part in ("task, version 2", "1 of 3 have it", "is not installed", "waits for 2 of its"):
        assert part in text
