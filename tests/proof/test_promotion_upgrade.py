"""A promotion of release 0.1.0 becomes a named model, and that release's agent follows the name."""

import pytest

from tests.proof.test_upgrade import ORDINARY, OldFleet
from tests.support.fleet import wait_for

pytestmark = [pytest.mark.long, pytest.mark.local_stores]


def test_a_stored_promotion_is_the_version_that_one_goes_back_to(tmp_path):
    with OldFleet(tmp_path) as fleet:
        path = fleet.join("old").home / "models" / "job.safetensors"
        job = ORDINARY | {"name": "job", "rounds": 1, "devices_per_round": 1}
        fleet.call("POST", "/jobs", job | {"final_evaluation": False})
        wait_for(lambda: fleet.call("GET", "/jobs/job").json()["state"] == "finished")
        fleet.call("POST", "/jobs/job/promote")
        wait_for(path.exists)
        first = path.read_bytes()

        fleet.upgrade_aggregator()
        wait_for(lambda: fleet.call("GET", "/models/job").json()["current"]["held_count"])
        fleet.call("POST", "/jobs/job/promote?round=0")
        wait_for(lambda: path.read_bytes() != first)
        assert path.read_bytes() == fleet.call("GET", "/jobs/job/model?round=0").content
        fleet.call("POST", "/models/job/rollback")
        wait_for(lambda: path.read_bytes() == first)
        fleet.call("POST", "/jobs/job/promote?as=pumps")
        wait_for(path.with_stem("pumps").exists)
