"""`emberfl fleet`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar, get_args

import click

from emberfl_cli.client import EVERY_DEVICE, Client, RefusedError, UnreachableError
from emberfl_cli.commands.common import connect, reporting_outages, stream_option, until_interrupted
from emberfl_cli.json_output import print_json
from emberfl_cli.render import console, devices, links, live
from emberfl_cli.render.tables import section
from emberfl_shared.settings_file import validate
from emberfl_shared.views import DeviceFilter, DeviceOrder, DeviceState, DeviceView

T = TypeVar("T")

WATCH_SECONDS = 1.0


@click.command()
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--trouble", is_flag=True, help="Only the devices that need a look.")
@click.option("--state", type=click.Choice((*get_args(DeviceState), "drained", "quarantined")))
@click.option("--search", default="", help="Words in a name or a label, a task, or a state.")
@click.option("-l", "--label", help="Only those with this label, such as site=north.")
@click.option("--sort", type=click.Choice(get_args(DeviceOrder)), default="name")
@click.option("--descending", is_flag=True)
@stream_option
def fleet(watch: bool, as_json: bool, **choices: object) -> None:
    """List the devices. Each has its state, battery, link, faults and checkpoint interval."""
    wanted, client = validate(DeviceFilter, choices), connect()
    if watch:
        with until_interrupted():
            _watch(client, wanted, as_json)
        return
    if outage := client.fleet().outage:
        console.say(f"Devices are shown as they were last heard, since {outage}.", "red")
    if as_json:
        print_json(client.devices(wanted))
    else:
        _list(client.devices(wanted), wanted)
        with suppress(RefusedError):  # An older aggregator has none.
            if wanted == EVERY_DEVICE and (found := client.links()):
                console.show(section(links.listing(found)))


def _list(found: list[DeviceView], wanted: DeviceFilter) -> None:
    if found:
        console.show(devices.listing(found))
        if console.out.is_terminal:
            states = Counter(device.state for device in found)
            console.say(devices.tally(states, sum(bool(device.trouble) for device in found)), "dim")
    elif wanted.state or wanted.label or wanted.search:
        console.say("No device matches.")
    elif wanted.trouble:
        console.say("No device is in trouble.")
    else:
        console.say("No devices yet. Run `emberfl token create`, then `emberfl-agent join` on one.")


def _watch(client: Client, wanted: DeviceFilter, as_json: bool) -> None:
    """A terminal is redrawn. A pipe gets every device once, and then those that have changed."""
    if console.out.is_terminal and not as_json:
        pages = _polled(lambda: _screen(client, wanted, console.out.height))
        live.screens(p if isinstance(p, list) else [console.paint(str(p), "red")] for p in pages)
    known: dict[str, object] = {}
    for found in reporting_outages(_polled(lambda: client.devices(wanted))):
        latest = {device.name: _stable_fields(device) for device in found}
        changed = [device for device in found if known.get(device.name) != latest[device.name]]
        if as_json:
            for device in changed:
                print_json(device, indent=None)
        elif changed:
            console.show(devices.listing(changed)[1 if known else 0 :])
        known = latest


def _screen(client: Client, wanted: DeviceFilter, height: int) -> list[str]:
    summary, page = client.fleet(), client.first_devices(wanted, max(height - 4, 1))
    more = page.total - len(page.items)
    return [
        devices.tally(summary.states, summary.in_trouble)
        + f"; {summary.outage}" * bool(summary.outage),
        f"The first {len(page.items)} of {page.total:,}; try --trouble or --sort" if more else "",
        *devices.listing(page.items),
    ]


def _stable_fields(device: DeviceView) -> object:
    """Without what changes merely because time passes."""
    return dict(device) | {"last_seen": None, "trouble": bool(device.trouble)}


def _polled(ask: Callable[[], T]) -> Iterator[T | UnreachableError]:
    """The first answer must come. After that the aggregator is waited for."""
    began = time.monotonic()
    yield ask()
    while True:
        # A large fleet is asked for less often, so that watching it never keeps a core busy.
        time.sleep(min(max(WATCH_SECONDS, 4 * (time.monotonic() - began)), 10))
        began = time.monotonic()
        try:
            yield ask()
        except UnreachableError as error:
            yield error
