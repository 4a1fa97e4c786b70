"""The dashboard and the command say the same of what protects a job."""

import pytest

from emberfl_agent.daemon.capabilities import CAN
from emberfl_shared.wire.capabilities import EXTRA_DP, LASTING_STORAGE, Capabilities
from tests.support.masked_fleet import SECURE, join_holder, join_masking
from tests.support.scripted import ok, weights
from tests.support.visitor import Visitor

pytestmark = pytest.mark.slow


@pytest.fixture
def shown(served):
    """The words that the job's page and `job show` must both have."""
    operator = Visitor(served.http.app).log_in()

    def check(*present, absent=()):
        for text in (operator.read("jobs/job").text, served.emberfl("job", "show", "job").stdout):
            text = " ".join(text.lower().split())
            assert [words for words in present if words not in text] == []
            assert [words for words in absent if words in text] == []

    return check


def test_a_key_holder_is_named_and_awaited(served, shown):
    devices, holder = join_masking(served, "a", "b", "c"), join_holder(served, "vault")
    served.start(rounds=2, **SECURE)
    for n, device in enumerate(devices):
        scored = {"samples": 10, "metrics": {"accuracy": (0.125, 0.25, 0.75)[n]}}
        ok(device.send(1.0, loss=(1.125, 2.25, 5.625)[n], evaluation=scored))
    served.settle()
    assert served.job()["status"] == "running"
    served.wait(100, alive=devices)
    job = served.json("job", "show", "job")
    assert job["status"] == "stalled" and "vault is offline" in job["reason"]
    assert job["privacy"]["awaited_key_holders"] == job["privacy"]["key_holders"] == ["vault"]
    assert job["privacy"]["secure_aggregation"] and job["privacy"]["epsilon_spent"] is None
    shown("secure aggregation", "at least 3 devices", "await", "the guard, quarantine")

    holder.answer()
    served.settle()
    job = served.job()
    assert job["status"] == "running" and job["privacy"]["awaited_key_holders"] == []
    assert job["evaluation"]["metrics"]["accuracy"] == pytest.approx(0.375)
    assert not job["evaluation"]["devices"] and not job["evaluation"]["worst"]
    shown("30 samples of 3 devices", absent=("await", "worst", "12.5%", "0.125", "5.625", "3 more"))

    assert served.fleet()["vault"]["key_holder"] == holder.key
    assert "key-holder" in served.emberfl("fleet").stdout
    found = Visitor(served.http.app).log_in().read("fleet?search=key-holder")
    assert found.values("id", "tr") == ["device-vault"] and "Key holder" in found.text


def test_the_budget_spent_is_the_largest_and_refusals_have_their_reason(served, shown):
    *willing, strict = served.join("a", "b", "strict")
    for device in served.devices:
        device.capabilities = Capabilities(version="0.3.0", can=[*CAN, EXTRA_DP, LASTING_STORAGE])
        device.check_in()
    served.start(rounds=1, quorum=2, final_evaluation=True, privacy={"epsilon": 3})
    ok(strict.put(strict.assignment(), "failure", error="demands_masks"))
    shown("differential privacy", "epsilon 0 of 3", "refused by", "demands secure_aggregation")
    for device, spent in zip(willing, (2.75, 1.5), strict=True):
        ok(device.deliver(weights(1), spent={"epsilon": spent}))
    served.wait(120, alive=willing)
    assert 'job_epsilon_spent{name="job"} 2.75' in served.call("GET", "/metrics").text
    for device in willing:
        scored = {"samples": 1000, "metrics": {"accuracy": 0.9}}
        ok(device.put(device.assignment(), "result", evaluation=scored, spent={"epsilon": 2.875}))
    served.wait(120, alive=willing)
    privacy = served.json("job", "show", "job")["privacy"]
    assert (privacy["epsilon_spent"], privacy["delta"]) == (2.875, 1e-5)
    assert privacy["secure_aggregation"] is False and 0 < privacy["accuracy_noise"] < 0.02
    shown("epsilon 2.88 of 3", "refused by", "standard deviation", absent=("the guard", "worst"))


def test_a_plain_job_claims_nothing(served, shown):
    served.join("a")
    served.start()
    assert served.job()["privacy"] is None
    shown(absent=("protected", "epsilon", "refused"))
