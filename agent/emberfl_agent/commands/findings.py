"""What `doctor` and `check-task` report, and what to do about each kind of error."""

import json
import sys
from dataclasses import dataclass
from typing import Literal, NoReturn

import click

from emberfl_shared.text import printable
from emberfl_shared.wire.troubles import ErrorKind

Status = Literal["ok", "skipped", "warning", "failed"]
NAMES_SHOWN = 8
_COLOURS = {"ok": "green", "skipped": None, "warning": "yellow", "failed": "red"}

_REMEDIES: dict[ErrorKind, str] = {
    "bad_data": "Repair or remove what is named, and let the agent's user read the data folder.",
    "crashed": "Native code died. Reinstall torch and the task's packages; check the power supply.",
    "disk_full": "Free some space. This check writes to TMPDIR, and the agent to its spool.",
    "diverged": "Lower learning_rate, and look for NaN or unscaled values in the data.",
    "gpu_unusable": (
        "Install the torch built for this GPU (on a Jetson, NVIDIA's for its JetPack) and put the "
        'agent\'s user in the video group, or set accelerator = "cpu" in settings.toml.'
    ),
    "illegal_instruction": (
        "This torch, or a package that the task imports, was built for a newer processor. "
        "Install another build: on a Raspberry Pi 4, `sudo deploy/install --torch torch==2.9.1`, "
        "or that version with pip if you did not use the installer."
    ),
    "missing_data": "Mount the folder, or name another: `emberfl-agent task add TASK --data DIR`.",
    "missing_package": (
        "Install the missing package into the agent's Python environment; for a built-in task, "
        "`sudo deploy/install --extras audio,images`."
    ),
    "no_samples": "Put samples in the data folder, laid out as the task expects.",
    "nondeterministic": 'Leave `reproducible` out of the job, or set accelerator = "auto".',
    "out_of_memory": "Lower batch_size, freeze more of the model, or stop other programs.",
}


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None
    error: ErrorKind | None = None


def failure(check: str, error: ErrorKind, detail: str) -> Finding:
    remedy = _REMEDIES.get(error, "Correct the task or its [params], as the message says.")
    return Finding(check, "failed", detail.strip(), remedy, error)


def listed(names: list[str]) -> str:
    more = len(names) - NAMES_SHOWN
    return ", ".join(names[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def conclude(findings: list[Finding], *, as_json: bool, **figures: object) -> NoReturn:
    ok = all(finding.status != "failed" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": ok, "findings": [*map(vars, findings)], **figures}, indent=2))
    sys.exit(0 if ok else 1)


def show(finding: Finding, *, err: bool) -> None:
    lines = [f"{finding.check}: {finding.detail}", *filter(None, [finding.remedy])]
    text = printable("\n-> ".join(lines)).replace("\n", "\n" + " " * 9)
    click.echo(click.style(f"{finding.status:9}", fg=_COLOURS[finding.status]) + text, err=err)
