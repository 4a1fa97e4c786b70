"""Two jobs side by side."""

from tests.dashboard.test_pages import MARKUP, play_round
from tests.support.visitor import Visitor


def run_job(server, device, name, accuracies, **settings):
    server.now += 1
    server.start(name=name, rounds=len(accuracies), guard=False, **settings)
    for number, accuracy in enumerate(accuracies, 1):
        play_round(server, device, number, accuracy=accuracy)


def test_both_jobs_share_each_chart_and_only_differing_settings_are_listed(server, operator):
    assert "No jobs yet" in operator.read("compare").text
    (device,) = server.join("a")
    run_job(server, device, "slow", [0.1, 0.25, 0.5], learning_rate=0.002)
    assert "only one job" in operator.read("compare").text
    run_job(server, device, "fast", [0.1, 0.75], learning_rate=0.5, params={MARKUP: MARKUP})
    for path in ("compare", "compare?job=slow", "compare?job=slow&with=fast"):
        page = operator.read(path)
        text = " ".join(page.text.split())
        assert "slow round: 2 validation accuracy: 0.5" in text
        assert "fast round: 1 validation accuracy: 0.75" in text
        assert "learning_rate" in text and "0.002" in text and "batch_size" not in text
        assert MARKUP in text and not page.values("onerror")
    assert "Their settings are the same" in operator.read("compare?job=slow&with=slow").text
    assert operator.get("compare?job=slow&with=absent").status_code == 404
    assert "compare?job=slow" in " ".join(operator.read("jobs/slow").values("href"))
    assert Visitor(server.http.app).get("compare").is_redirect
