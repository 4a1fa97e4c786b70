"""Joins a weak device to its helper, as their owners would."""

import os
import sys
from pathlib import Path
from subprocess import STDOUT, check_output

from tests.support.warm import WarmAgent, run_agent

FRONTED = f"{Path(__file__).with_name('fronted.py')}:Fronted"


def say(agent, *arguments):
    """The words that `emberfl-agent` prints."""
    arguments = (*arguments, "--home", str(agent.home))
    if isinstance(agent, WarmAgent):
        done = run_agent(*arguments)
        assert done.returncode == 0, done.stdout
        return done.stdout.split()
    command = [sys.executable, "-m", "emberfl_agent", *arguments]
    return check_output(
        command, env=os.environ | agent.environment, stderr=STDOUT, text=True
    ).split()


def pair(weak, helper, *options):
    key = say(weak, "keys", "show")[1]
    say(weak, *say(helper, "helper", "admit", key, weak.name, *options)[-4:])
