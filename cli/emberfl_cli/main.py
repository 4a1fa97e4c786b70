"""The `emberfl` command."""

import click

from emberfl_shared.system.commands import SETTINGS, LazyCommand, Program

COMMANDS = (
    ("backup", "backup:backup", "Copy the fleet's whole state into a new folder."),
    ("completion", "completion:completion", "Print a shell's script for tab completion."),
    ("dashboard", "dashboard:dashboard", "Print a link that logs a browser in to the dashboard."),
    ("data", "data:data", "Show what the fleet's data holds, pooled."),
    ("demo", "demo:demo", "Train on real local processes through emulated power cuts."),
    ("device", "device:device", "Show or steer one device."),
    ("evaluate", "evaluate:evaluate", "Score a model on the fleet, without training."),
    ("events", "events:events", "Show what has happened, oldest first."),
    ("fleet", "fleet:fleet", "List the devices."),
    ("job", "job:job", "Submit, follow and steer training jobs."),
    ("links", "links:links", "List the upstream, sites, peers and helpers."),
    ("model", "model:model", "Show or steer the models that devices hold."),
    ("plan", "plan:plan", "Work out how often a device should checkpoint."),
    ("restore", "backup:restore", "Fill empty stores from a backup."),
    ("round", "round:round_", "Show or steer one round."),
    ("serve", "serve:serve", "Run the aggregator."),
    ("simulate", "simulate:simulate", "Play a job on a virtual fleet."),
    ("split", "split:split", "Deal a data set out to a folder for each device."),
    ("task", "task:task", "Send signed task code to the devices that trust its key."),
    ("tensorboard", "tensorboard:tensorboard", "Write jobs' histories for TensorBoard."),
    ("token", "token:token", "Make and withdraw tokens, for devices and for people."),
    ("verify", "backup:verify", "Check the database and its blobs."),
)


@click.group(
    cls=Program,
    context_settings=SETTINGS,
    commands=[
        LazyCommand(name, f"emberfl_cli.commands.{target}", summary, extra="cli")
        for name, target, summary in COMMANDS
    ],
)
@click.version_option(package_name="emberfl")
def main() -> None:
    """Federated learning for devices that lose power.

    New here? Run `emberfl demo`. Commands find their aggregator through the operator.json that
    EMBERFL_PROFILE names, or in the default state folder.
    """
