"""The dashboard and the command show and steer named models alike."""

import pytest

from emberfl_cli.exits import Exit
from tests.aggregator.test_gate import GATED, work
from tests.aggregator.test_named_models import history, join, train
from tests.dashboard.test_privacy_shown import shown  # noqa: F401
from tests.support.scripted import PLAIN
from tests.support.visitor import Visitor


@pytest.mark.slow
def test_versions_verdicts_and_trouble_are_shown_and_steered(served, shown):  # noqa: F811
    operator = Visitor(served.http.app).log_in()
    devices = join(served, "a", "b")
    served.emberfl("device", "label", "a", "<i>ring</i>")
    train(served, "earlier", 5)
    served.emberfl("job", "promote", "earlier", "--as", "pumps")
    served.start(**GATED, **PLAIN)
    for _ in range(2):
        work(served, devices, 6)
    shown("round 1 was shipped: accuracy 0.6 beats", "400 samples of 2 devices", "as pumps")
    served.emberfl("job", "update", "job", "--rounds", 2)
    for _ in range(2):
        work(served, devices, -2, quality=lambda value: value / 20)
    fallen = "accuracy has fallen from 0.6 to 0.3"
    shown("round 2 was rejected: accuracy 0.2 does not beat the promoted model's 0.3", fallen)
    for text in (operator.read("models").text, served.emberfl("model", "list").stdout):
        assert fallen in " ".join(text.split())

    operator.steer("jobs/job/promote", round=2, name="pumps", first="<i>ring</i>")
    page = operator.read("models/pumps")
    for text in (page.text, served.emberfl("model", "show", "pumps").stdout):
        print(text)
        wanted = ("was rejected", "was shipped", "1 of earlier", "operator", "<i>ring</i>", fallen)
        assert [words for words in wanted if words not in " ".join(text.split())] == []
    assert "i" not in [tag for tag, _ in page.elements]
    assert served.json("model", "release", "pumps")["current"]["version"] == 4
    operator.steer("models/pumps/rollback")
    assert history(served)[1] == ("job", "current")
    assert "none" in served.emberfl("model", "withdraw", "pumps").stdout
    assert "No version is promoted" in operator.read("models/pumps").text
    assert "pumps" in served.emberfl("model", "show", "pump", status=Exit.NOT_FOUND).stderr
