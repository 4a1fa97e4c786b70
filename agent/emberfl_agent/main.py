"""The `emberfl-agent` command."""

import sys

import click

from emberfl_shared.system.commands import SETTINGS, LazyCommand, Program

# httpx would load rich and pygments for a command of its own, which is 4 MiB of an idle agent.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

COMMANDS = (
    ("check-task", "diagnostics:check_task", "Test that a task loses nothing across a kill."),
    ("doctor", "diagnostics:doctor", "Check torch, tasks, data, sensors, clock, disk and link."),
    ("helper", "helper:helper_group", "Train with a helper, or be one, in split training."),
    ("join", "join:join_command", "Enrol this device with a token."),
    ("keys", "keys:keys_group", "Show, pin and admit the keys of secure aggregation."),
    ("run", "run:run", "Check in, train and checkpoint until stopped."),
    ("status", "status:status", "Show what the agent is doing and why."),
    ("task", "task:task_group", "Change the tasks that this device offers."),
    ("trust", "trust:trust_group", "Choose whose signed task code this device runs."),
)


@click.group(
    cls=Program,
    context_settings=SETTINGS,
    commands=[
        LazyCommand(name, f"emberfl_agent.commands.{target}", summary)
        for name, target, summary in COMMANDS
    ],
)
@click.version_option(package_name="emberfl")
def main() -> None:
    """Train on this device for an emberfl aggregator, straight through power cuts."""
