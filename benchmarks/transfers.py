"""Bytes sent again after the link is cut in the middle of a transfer.

A real agent and aggregator run one-round jobs through a relay on loopback, with a model of 4.8 MB,
the size of the paper's CNN. Such a job uploads the first model and an update, and downloads the
model, which has initial weights so that the seed does not give it.
A figure is what the relay passed in one direction, less what it passed for the same job
undisturbed, so it includes the extra handshakes and check-ins. Bytes that the cut kept from
crossing the link are not counted. A killed agent gets SIGKILL and, as in a power cut, its
connections fall silent. Only the measured direction is throttled.

    python -m benchmarks.transfers
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from tests.support.first_models import one_given_bias
from tests.support.fleet import Fleet, wait_for
from tests.support.proxies import Relay

HIDDEN = 57_000  # 21 float32 weights for each
HEARTBEAT = 1.0


class Bench:
    def __init__(self, fleet: Fleet, relay: Relay) -> None:
        self.fleet, self.relay = fleet, relay
        self.agent = fleet.add("device")
        self.jobs = 0
        self.faults: dict[str, Callable[[], object]] = {
            "closed connection": relay.cut,
            "silent cut": relay.swallow,
            "killed agent": self._kill,
        }

    def run(self, direction: str, fault: str | None = None, at: int = 0) -> int:
        """One job. Returns the bytes that passed in `direction`."""
        shutil.rmtree(self.agent.home / "spool" / "models", ignore_errors=True)
        self.jobs += 1
        name, before = f"job-{self.jobs}", self.relay.passed[direction]
        if fault:
            self.relay.after(at, direction, self.faults[fault])
        settings = {"checkpoint": "never", "final_evaluation": False, "learning_rate": 1e-4}
        settings["initial_weights"] = one_given_bias(self.fleet.folder)
        self.fleet.submit(name, steps=3, params={"hidden": HIDDEN}, **settings)
        if fault:
            wait_for(self.relay.tripped.is_set)
        if not self.agent.running:
            self.agent.start()
        while self.fleet.client.job(name).state == "running":
            time.sleep(0.2)
        self.fleet.finish(name)
        return int(self.relay.passed[direction] - before)

    def _kill(self) -> None:
        self.relay.swallow()
        self.agent.cut()


def measure(bench: Bench, direction: str, megabits: float, cuts: list[float]) -> None:
    bench.relay.rates = {"up": None, "down": None, direction: megabits * 1e6 / 8 or None}
    whole = bench.run(direction)
    link = f"{megabits:g} Mbit/s" if megabits else "unthrottled"
    for fault in bench.faults:
        again = [bench.run(direction, fault, int(whole * cut / 100)) - whole for cut in cuts]
        cells = " | ".join(f"{count / 1e6:.3f}" for count in again)
        print(f"| {link} | {direction} | {whole / 1e6:.1f} | {fault} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mbits", type=float, nargs="+", default=[0, 10], help="0 is unthrottled")
    parser.add_argument("--cuts", type=float, nargs="+", default=[20, 45, 90], help="in per cent")
    parser.add_argument("--directions", nargs="+", choices=["up", "down"], default=["up", "down"])
    options = parser.parse_args()
    points = " | ".join(f"MB again, cut at {cut:g}%" for cut in options.cuts)
    print(f"| Link | Direction | MB undisturbed | Fault | {points} |")
    print("|---" * (4 + len(options.cuts)) + "|")
    with tempfile.TemporaryDirectory() as scratch, Relay() as relay:
        fleet = Fleet(Path(scratch), "--advertise", relay.url, heartbeat=HEARTBEAT, warm=False)
        try:
            relay.target = fleet.aggregator.port
            bench = Bench(fleet, relay)
            for megabits in options.mbits:
                for direction in options.directions:
                    measure(bench, direction, megabits, options.cuts)
        finally:
            with redirect_stdout(StringIO()):  # The fleet prints its logs as it closes.
                fleet.close()


if __name__ == "__main__":
    main()
