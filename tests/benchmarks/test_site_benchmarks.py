"""The scripts in benchmarks/sites run at a tiny size. No timing is judged."""

import os
import shutil
import subprocess

import pytest

from tests.benchmarks.test_benchmarks import in_own_process, mnist, run  # noqa: F401

pytestmark = pytest.mark.long


def test_sites_give_the_flat_model_for_one_devices_traffic(run, mnist):  # noqa: F811
    lines = run(f"sites.uplink {mnist} --rounds 2 --mbits 1000").splitlines()
    flat, two, one = (line.replace(",", "").split("|")[4:7] for line in lines[1:4])
    model_kb = float(lines[4].split()[-2])
    assert float(two[2]) < 1e-4 and float(flat[1].split()[0]) > 2 * model_kb
    for traffic in (*two[:2], *one[:2]):
        assert model_kb / 4 < float(traffic.split()[0]) < model_kb


def test_each_update_counts_once_through_an_outage_and_kills(tmp_path, mnist):  # noqa: F811
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and ip")
    if subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs network namespaces")
    line = f"sites.outage {mnist} --rounds 12 --offline-rounds 2"
    assert "Each counted once: True" in in_own_process(line, tmp_path)
