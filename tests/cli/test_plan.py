import json

import pytest
from click.testing import CliRunner

from emberfl_cli.main import main

TABLE_3 = "plan --steps 50 --step-time 30m --deadline 30h --fault-probability 0.04"


def run(flags):
    return CliRunner().invoke(main, f"{TABLE_3} {flags}".split())


def answer(flags=""):
    result = run(f"{flags} --json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_a_given_interval_has_the_mean_time_of_the_formula():
    given = answer("--interval 5 --checkpoint-time 1m")
    assert (given["interval"], given["expected_checkpoints"]) == (5, 9)
    assert given["expected_seconds"] == pytest.approx(1800 * 10 * (0.96**-5 - 1) / 0.04 + 9 * 60)


def test_the_adaptive_plan_beats_each_fixed_interval_on_misses_or_checkpoints():
    ours = answer()
    assert 90_000 < ours["expected_seconds"] < 108_000
    assert all(
        fixed["miss_probability"] > ours["miss_probability"]
        or fixed["expected_checkpoints"] > ours["expected_checkpoints"]
        for fixed in ours["comparison"]
    )


def test_the_papers_rule_and_its_margin():
    assert answer("--planner paper")["interval"] == 4
    assert answer("--planner paper --margin 0.89")["interval"] == 2


def test_downtime_and_restarts_count():
    assert answer()["miss_probability"] < answer("--downtime 1h")["miss_probability"]
    assert answer("--restart-time 1h") == answer("--downtime 1h")


def test_the_edges():
    safe = answer("--fault-probability 0")
    assert (safe["miss_probability"], safe["expected_seconds"]) == (0, 90_000)
    assert answer("--fault-probability 0.999999999 --steps 1000000")["miss_probability"] == 1
    assert "more than the deadline" in answer("--deadline 1h")["reason"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--fault-probability 1", "fault_probability"),
        ("--fault-probability nan", "fault_probability"),
        ("--step-time 0s", "step_time"),
        ("--deadline soon", "deadline"),
        ("--interval 0", "interval"),
        ("--plot plot.png", "SVG"),
    ],
)
def test_bad_input_is_named(flags, named):
    result = run(flags)
    assert result.exit_code != 0
    assert named in result.stderr


def test_the_table_and_the_plot(tmp_path):
    result = run(f"--plot {tmp_path / 'plan.svg'}")
    assert "every 50" in result.stdout
    assert "fixed intervals" in (tmp_path / "plan.svg").read_text()
