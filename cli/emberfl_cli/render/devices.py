"""The fleet, and one device."""

from collections.abc import Iterable, Mapping, Sequence

from emberfl_cli.render import words
from emberfl_cli.render.console import Tinted
from emberfl_cli.render.tables import Cell, facts, section, table
from emberfl_shared.display.task_names import versioned
from emberfl_shared.durations import spoken
from emberfl_shared.views import AssignmentView, DeviceDetail, DeviceState, DeviceView

HEADINGS = (
    "NAME",
    "STATE",
    "BATTERY",
    "LINK",
    "FAULTS",
    "JOB",
    "INTERVAL",
    "MISS",
    "MODELS",
    "TASKS",
    "ON",
    "AGENT",
    "WHY",
)
SHOWN_ASSIGNMENTS = 10


def listing(devices: Iterable[DeviceView]) -> list[str]:
    return table(HEADINGS, map(_row, devices))


def tally(states: Mapping[DeviceState, int], in_trouble: int) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in sorted(states.items()))
    trouble = f"; {in_trouble:,} in trouble" if in_trouble else ""
    return f"{words.counted(sum(states.values()), 'device')}: {counts or 'none yet'}{trouble}"


def detail(device: DeviceDetail) -> list[str]:
    supply = {True: "on mains", False: "on battery", None: None}[device.on_mains]
    power = (_battery(device), supply, None if device.celsius is None else f"{device.celsius} C")
    interval = f"every {words.counted(device.interval, 'step')}" if device.interval else "never"
    miss, cuts = device.miss_probability, words.counted(device.power_cuts, "power cut")
    lines = facts(
        [
            ("Name", device.name),
            ("State", _state(device)),
            ("Trouble", _trouble(device)),
            ("Paused", None if device.trouble else device.pause_reason),
            ("Last seen", words.local_time(device.last_seen)),
            ("Agent", device.version and f"emberfl {device.version}"),
            ("Tasks", ", ".join(_tasks(device))),
            ("Key holder", device.key_holder and f"with the key {device.key_holder}"),
            ("Trains on", device.trains_on),
            ("Labels", ", ".join(device.labels)),
            ("Power", ", ".join(filter(None, power))),
            ("Link", _link(device)),
            ("Faults", f"{device.faults:,} ({cuts})" if device.faults else "none"),
            ("Job", device.job if device.step is None else f"{device.job}, at step {device.step}"),
            ("Checkpoints", device.interval_reason and f"{interval}: {device.interval_reason}"),
            ("Miss chance", None if miss is None else f"{miss:.0%}"),
            ("Models", _models(device)),
        ]
    )
    if device.jobs:
        shares = (
            (s.job, str(s.asked), str(s.counted), words.state(s.standing), s.doubt)
            for s in device.jobs
        )
        lines += section(table(("JOB", "ASKED", "COUNTED", "STANDING", "DOUBT"), shares))
    if device.history:
        headings = ("JOB", "ROUND", "STATE", "TIME", "STEP", "FAULTS", "RESCUED", "NOTE")
        lines += section(table(headings, map(_work_row, device.history[:SHOWN_ASSIGNMENTS])))
    return lines


def _row(device: DeviceView) -> Sequence[Cell]:
    return (
        device.name,
        _state(device),
        _battery(device),
        _link(device),
        str(device.faults),
        device.job,
        None if device.job is None else str(device.interval or "never"),
        None if device.miss_probability is None else f"{device.miss_probability:.0%}",
        _models(device),
        ",".join(_tasks(device) + ["(key-holder)"] * bool(device.key_holder)),
        device.processor,
        device.version,
        _trouble(device) or device.pause_reason or (device.job and device.interval_reason),
    )


def _work_row(work: AssignmentView) -> Sequence[Cell]:
    return (
        work.job,
        str(work.round),
        words.state(work.outcome),
        spoken(work.seconds),
        *map(str, (work.step, work.cuts + work.crashes, work.rescued_steps)),
        work.problem or work.note,
    )


def _state(device: DeviceView) -> Tinted:
    if device.state != "revoked" and device.quarantined:
        return words.state("quarantined")
    return words.state("drained" if device.drained and device.state == "idle" else device.state)


def _trouble(device: DeviceView) -> Tinted | None:
    return Tinted(device.trouble, "red" if device.error else "yellow") if device.trouble else None


def _tasks(device: DeviceView) -> list[str]:
    return [versioned(task, device.task_codes.get(task)) for task in device.tasks]


def _battery(device: DeviceView) -> str | None:
    return None if device.battery_percent is None else f"{device.battery_percent:.0f}%"


def _link(device: DeviceView) -> str | None:
    return f"{words.size(device.bandwidth)}/s" if device.bandwidth else None


def _models(device: DeviceView) -> str:
    """`digits@3>5` holds round 3 of that job, and is to get round 5."""
    return " ".join(
        f"{job}@{device.models.get(job, 'none')}"
        + (f">{device.models_awaited[job]}" if job in device.models_awaited else "")
        for job in sorted(device.models | device.models_awaited)
    )
