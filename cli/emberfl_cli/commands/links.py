"""`emberfl links`."""

import click

from emberfl_cli.commands.common import connect
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console
from emberfl_cli.render.links import listing
from emberfl_shared.system.commands import json_option


@click.command()
@json_option
def links(as_json: bool) -> None:
    """List the upstream, sites, peers and helpers, and when each was last reached."""
    found = connect().links()
    if as_json:
        return print_json(found)
    if not found:
        return console.say("This aggregator has no upstream, site, peer or helper.")
    return console.show(listing(found))
