"""The aggregator under load: python -m benchmarks.scale COMMAND. Linux only."""

import asyncio
import functools
import gc
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress

import click
import psutil
import uvloop

from benchmarks.load.models import LARGE, PAPER_CNN, TINY, Blob
from benchmarks.load.rig import MIB, Rig, rig
from benchmarks.load.wire import Wire
from emberfl_shared.client.link import UnreachableError
from tests.support.servers import free_ports, shared_urls

CHECKPOINT_BYTES = 4_000_000  # the paper's CNN, lossless


@click.group()
def main() -> None:
    pass


def command(coroutine):
    @functools.wraps(coroutine)
    def run(**options) -> None:
        uvloop.run(coroutine(**options))
        print(f"load average {os.getloadavg()[0]:.1f}")

    return main.command()(run)


@command
@click.option("--devices", default=10_000)
@click.option("--cohort", default=100, help="Of a job that runs meanwhile, on a tiny model.")
@click.option("--seconds", default=110, help="To watch for.")
@click.option("--outage", default=10, help="Seconds for which the aggregator stays dead.")
async def attached(devices: int, cohort: int, seconds: int, outage: int) -> None:
    """Devices checking in at the default pace, and all returning after a restart."""
    gc.disable()  # The generator's own pauses would count as the aggregator's.
    async with rig(TINY) as made:
        empty, began = made.process.memory_info().rss, time.monotonic()
        for device in await made.join(devices):
            device.step_seconds = 20
        print(f"{devices:,} joined in {time.monotonic() - began:.0f} s")
        (probe,) = await made.join(1, runs=False)
        made.client.steer_device(probe.name, "drain")

        async def watch(title: str) -> None:
            print(title)
            cpu = made.cpu_seconds()
            for kind, times in (await _probe(made, probe, seconds)).items():
                cuts = statistics.quantiles(times, n=100, method="inclusive")
                figures = f"median {cuts[49]:.0f}, p99 {cuts[98]:.0f}, slowest {max(times):.0f} ms"
                print(f"  {kind}: {figures}, of {len(times)}")
            grown = (made.process.memory_info().rss - empty) / devices / 1024
            print(f"  {(made.cpu_seconds() - cpu) / seconds:.0%} of a core")
            print(f"  peak {made.peak_mib():.0f} MiB, {grown:.0f} KiB a device")

        await watch("with no job")
        await made.submit("job", rounds=10**6, devices_per_round=cohort)
        await watch(f"with a job of {cohort} devices a round")
        print(f"  {made.job('job').rounds_done} rounds closed meanwhile")

        made.aggregator.cut()
        await asyncio.sleep(outage)
        began = time.monotonic()
        await asyncio.to_thread(made.aggregator.start)
        await made.until(
            lambda: all(d.answered_at > began for d in made.devices[:devices]), every=1
        )
        print(f"all back {time.monotonic() - began:.0f} s later, peak {made.peak_mib():.0f} MiB")
        listed = await asyncio.to_thread(made.client.devices)
        offline = sum(device.state == "offline" for device in listed if device.name != probe.name)
        print(f"{len(listed) - 1:,} known, {offline} offline")


async def _probe(made: Rig, probe, seconds: float) -> dict[str, list[float]]:
    operator = Wire([made.aggregator.port], made.tls, made.client.profile.token)
    requests = {
        "a check-in that is not held": lambda: probe.check_in(wait=False),
        "an operator's look at a device": lambda: operator.call("GET", "/devices/d00000"),
    }
    waits, until = {kind: [] for kind in requests}, time.monotonic() + seconds
    while time.monotonic() < until:
        for kind, request in requests.items():
            began = time.monotonic()
            await request()
            waits[kind].append(1000 * (time.monotonic() - began))
            await asyncio.sleep(0.05)
    return waits


@command
@click.option("--devices", "sizes", multiple=True, default=(2, 20, 200))
async def memory(sizes: tuple[int, ...]) -> None:
    """Peak memory over three rounds of the paper's CNN, each with a checkpoint and an update."""
    peaks = []
    for size in sizes:
        async with rig(PAPER_CNN) as made:
            for device in await made.join(size):
                device.step_seconds = 0.1
            await made.submit("job", rounds=3)
            seconds = statistics.median(r.seconds for r in (await made.finish("job")).rounds)
            peaks.append(made.peak_mib())
        added = f", {(peaks[-1] - peaks[0]) / (size - sizes[0]):.2f} a device" if peaks[1:] else ""
        print(f"{size} devices: {peaks[-1]:.0f} MiB{added}; {seconds:.1f} s a round")


@command
async def large() -> None:
    """A 500 MB model."""
    async with rig(LARGE) as made:
        await made.join(2)
        await made.submit("job", rounds=2)
        view = await made.finish("job")
        await asyncio.to_thread(made.client.export, "job", made.folder / "model")
        size = (made.folder / "model").stat().st_size
        peak = made.peak_mib()
        seconds = " and ".join(f"{round_.seconds:.0f}" for round_ in view.rounds)
        print(
            f"rounds of {seconds} s; peak {peak:.0f} MiB, {peak * MIB / size:.1f} times the model"
        )


@command
@click.option("--rounds", default=500)
async def long(rounds: int) -> None:
    """Memory, open files and disk over many rounds of 4 devices and a tiny model."""
    async with rig(TINY) as made:
        for device in await made.join(4):
            device.step_seconds = 0.001
        await made.submit("job", rounds=rounds + 10)
        for mark in range(rounds // 5, rounds + 1, rounds // 5):
            await made.until(lambda mark=mark: made.job("job").rounds_done >= mark)
            blobs, database = (_bytes_in(made, pattern) for pattern in ("blobs/**/*", "emberfl.db"))
            print(
                f"round {mark}: {made.process.memory_info().rss / MIB:.0f} MiB, "
                f"{made.process.num_fds()} open files, blobs {blobs / 1e6:.2f} MB, "
                f"database {database / 1e6:.2f} MB"
            )


def _bytes_in(made: Rig, pattern: str) -> int:
    while True:
        with suppress(FileNotFoundError):
            return sum(p.stat().st_size for p in made.aggregator.state.glob(pattern) if p.is_file())


@command
@click.option("--senders", default=8)
@click.option("--seconds", default=10)
async def intake(senders: int, seconds: int) -> None:
    """Checkpoints of 4 MB taken in, beside bare uvicorn."""
    blobs = [Blob.of(os.urandom(CHECKPOINT_BYTES)) for _ in range(2)]

    async def report(title: str, sends: list, process: psutil.Process) -> None:
        began, cpu = time.monotonic(), sum(process.cpu_times()[:2])

        async def keep_sending(send) -> int:
            count = 0
            while time.monotonic() < began + seconds:
                await send(blobs[count % 2], count := count + 1)
            return count

        megabytes = sum(await asyncio.gather(*map(keep_sending, sends))) * CHECKPOINT_BYTES / 1e6
        rate, cpu = megabytes / (time.monotonic() - began), sum(process.cpu_times()[:2]) - cpu
        print(f"{title}: {rate:.0f} MB/s, {megabytes / cpu:.0f} MB a CPU-second")

    async with rig(TINY) as made:
        devices = await made.join(senders)
        for device in devices:
            device.step_seconds = 10**6
        await made.submit("job", steps=10**6)
        await made.until(lambda: all(device.checkpoints for device in devices))
        sends = [functools.partial(d.send_checkpoint, d.assignment) for d in devices]
        await report("emberfl", sends, made.process)

        for title, sync in (("bare uvicorn, with fsync", "sync"), ("bare uvicorn, without", "")):
            (port,) = free_ports(1)
            arguments = [made.folder, made.aggregator.state / "tls/server.pem", str(port), sync]
            with subprocess.Popen(
                [sys.executable, "-m", "benchmarks.load.bare", *arguments]
            ) as bare:
                try:
                    wires = [Wire([port], made.tls, "none") for _ in range(senders)]
                    await _reach(wires[0])
                    sends = [lambda blob, _, w=w: w.call("PUT", "/", blob.content) for w in wires]
                    await report(title, sends, psutil.Process(bare.pid))
                finally:
                    bare.kill()


async def _reach(wire: Wire) -> None:
    while True:
        with suppress(UnreachableError):
            return await wire.call("PUT", "/")
        await asyncio.sleep(0.2)


@command
@click.option("--kills", default=8)
async def failover(kills: int) -> None:
    """Two replicas, killed in turn in mid-round. Run it under `python -m tests.support.servers`."""
    options = [f"--{key}={url}" for key, url in shared_urls().items()]
    async with rig(PAPER_CNN, options, replicas=2) as made:
        for device in await made.join(4):
            device.step_seconds = 1
        await made.submit("job", rounds=10**6)
        await made.until(lambda: made.job("job").rounds_done >= 5)
        usual = statistics.median(round_.seconds for round_ in made.client.job("job").rounds[1:])
        delays = []
        for kill in range(kills):
            # The devices are all at the one that survived the last kill.
            doomed, spared = made.replicas[kill % 2], made.replicas[1 - kill % 2]
            with spared.client() as made.client:
                done = made.job("job").rounds_done
                await made.until(lambda done=done: made.job("job").rounds_done > done, every=0.02)
                await asyncio.sleep(usual * (kill + 0.8) / kills)
                doomed.cut()
                await made.until(lambda done=done: made.job("job").rounds_done > done + 2)
                after = made.client.job("job", after=done + 1).rounds[:2]
            if any(len(round_.delivered) != 4 for round_ in after):
                raise SystemExit("a device lost its round")
            delays.append(sum(round_.seconds - usual for round_ in after))
            await asyncio.to_thread(doomed.start)
        print(f"a round takes {usual:.1f} s; delays: {', '.join(f'{d:.1f}' for d in delays)} s")


if __name__ == "__main__":
    main()
