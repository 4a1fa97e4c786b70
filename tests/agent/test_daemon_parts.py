import subprocess
import sys

import pytest

from emberfl_agent.daemon.fault_counts import Faults


def test_the_boot_tells_a_power_cut_from_a_crash(tmp_path):
    def counts(faults):
        return faults.counters().power_cuts, faults.counters().crashes

    path = tmp_path / "faults.json"
    with Faults(path, "first boot").working():
        unclean = path.read_bytes()
    assert counts(Faults(path, "second boot")) == (0, 0)
    for boot, expected in (("first boot", (0, 1)), ("second boot", (1, 0))):
        path.write_bytes(unclean)
        assert counts(Faults(path, boot)) == expected
        assert counts(Faults(path, boot)) == expected
    path.write_bytes(b"\0" * 9)
    assert counts(Faults(path, "third boot")) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("emberfl_agent.main, emberfl_agent.commands.run", {"numpy", "rich", "cryptography"}),
        ("emberfl_aggregator.server.serving", {"torch", "ml_dtypes"}),
    ],
)
def test_long_lived_processes_stay_light(module, unwanted):
    check = f"import sys, {module}; assert not {unwanted!r} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
