"""The main job, with default settings, on real agents and uneven public data."""

import csv
import tarfile

import pytest
import tomli

from emberfl_shared.job_spec import JobSpec
from tests.support.fleet import events, run, wait_for
from tests.support.warm import WarmAgent

CLASSES = ["normal", "neptune", "satan", "ipsweep", "portsweep"]
SITES = [f"site-{number}" for number in range(6)]
PACED = """
import time
from emberfl_agent.tasks.table import Table

class Paced(Table):
    def dataset(self, data_dir):
        self.pause = 0.04 if data_dir.parent.name == "site-0" else 0.003
        return super().dataset(data_dir)

    def collate(self, samples):
        time.sleep(self.pause)
        return super().collate(samples)
"""


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([[*(f"c{n}" for n in range(41)), "label"], *rows])


@pytest.mark.long
def test_two_jobs_learn_the_class_that_only_the_slow_site_has_through_kills(fleet, public_data):
    with tarfile.open(public_data / "nsl-kdd" / "nsl_kdd.tar.xz") as archive:
        (member,) = (m for m in archive if m.name.endswith("20Percent.txt"))
        lines = archive.extractfile(member).read().decode().splitlines()
    rows = [row[:42] for row in csv.reader(lines) if row[41] in CLASSES]
    write(fleet.folder / "all.csv", rows)
    params = tomli.loads(run("emberfl", "split", "table", fleet.folder / "all.csv").stdout)[
        "params"
    ]
    (fleet.folder / "paced.py").write_text(PACED)
    for number, name in enumerate(SITES):
        fleet.agents.append(agent := WarmAgent(fleet.folder / name, name))
        own = [row for row in rows[number::6] if not number or row[41] != "neptune"]
        write(agent.home / "data" / "log.csv", own)
        agent.join(fleet.token(), f"{fleet.folder / 'paced.py'}:Paced", agent.home / "data")
        agent.start()

    for name in ("one", "two"):
        fleet.client.submit(JobSpec(name=name, task="table", params=params))
    for agent, job, number in zip(fleet.agents, ("one", "two", "two"), (2, 4, 10), strict=False):
        wait_for(lambda: events(agent, "started", job=job, round=number))  # noqa: B023
        agent.cut()
        agent.start()

    rare = params["classes"].index("neptune")
    for job in map(fleet.finish, ("one", "two")):
        assert [round_.delivered for round_ in job.rounds] == [SITES] * 10
        assert (job.left_out, list(job.evaluation.devices)) == ({}, SITES)
        called = {b: count for a, b, count in job.evaluation.confusion if a == rare}
        recall = called[rare] / sum(called.values())
        print(f"{job.name}: recall {recall:.3f}, {job.evaluation.metrics}, {job.doubts}")
        assert recall > 0.5, "without that site it is 0"
