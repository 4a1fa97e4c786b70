"""Scenarios for the simulator, from keyword arguments."""

from emberfl_simulator.run import time_only
from emberfl_simulator.study import runs_of

# Kim & Lee's model: checkpoints and transfers are free, and a round ends at its deadline.
IDEAL = {"bandwidth": "unlimited", "checkpoint_time": 0, "restart_time": 0, "spool_loss": 0}
PLAIN = {"selection": "random", "replacement": "none", "late_rounds": 0}


def table(job=None, devices=None, **settings):
    devices = {"count": 10, "step_time": 1, **IDEAL, **(devices or {})}
    return {"job": PLAIN | (job or {}), "devices": [devices], **settings}


def simulate(job=None, devices=None, **settings):
    (run,) = runs_of(table(job, devices, **settings))
    return time_only(run.scenario)
