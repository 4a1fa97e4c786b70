"""Runs and further rounds, with a real aggregator and real agents."""

import json

import pytest
from click.testing import CliRunner

from emberfl_cli.main import main
from emberfl_shared.job_spec import JobChange
from tests.support.fleet import Fleet, wait_for
from tests.system.test_personal_parts import add

pytestmark = pytest.mark.slow
JOB = """
name = "nightly"
task = "personal"
rounds = 2
steps = 10
batch_size = 8
devices_per_round = 2
reproducible = true
every = "0 2 29 2 * Europe/Berlin"
"""


@pytest.mark.long
def test_runs_and_further_rounds_give_the_model_of_one_long_job(tmp_path):
    """With local tensors, which must last through the rests."""
    with Fleet(tmp_path) as fleet:
        a, _, client = add(fleet, "a"), add(fleet, "b"), fleet.client
        (tmp_path / "job.toml").write_text(JOB)
        submitted = CliRunner(env={"EMBERFL_PROFILE": str(fleet.aggregator.state)}).invoke(
            main, ["job", "submit", str(tmp_path / "job.toml"), "--wait", "--json"]
        )
        assert submitted.exit_code == 0, submitted.output
        first = json.loads(submitted.stdout)
        assert (first["status"], first["rounds_done"]) == ("resting", 2)

        a.cut()
        client.update_job("nightly", JobChange(every="1s"))
        wait_for(lambda: client.job_status("nightly").current)
        client.update_job("nightly", JobChange(every="@yearly"))
        a.start()
        wait_for(lambda: client.job_status("nightly").runs_done == 2)

        same = {"task": "personal", "steps": 10, "reproducible": True}
        for name, rounds in (("long", 4), ("short", 2)):
            fleet.submit(name, rounds=rounds, **same)
            fleet.finish(name)
        client.update_job("short", JobChange(rounds=4))
        views = client.job("nightly"), client.job("long"), fleet.finish("short")
        assert len({view.rounds[3].model_sha256 for view in views}) == 1
        assert views[0].evaluation == views[1].evaluation == views[2].evaluation
