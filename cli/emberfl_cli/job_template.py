"""The job.toml that `emberfl job init` writes. Its defaults are read from `JobSpec`."""

import json
import re
from collections.abc import Sequence
from typing import Any

import tomli_w

from emberfl_cli.render.console import one_line
from emberfl_shared.job_spec import JobSpec

SET = {
    "name": "what commands call this job",
    "task": "one that devices offer",
    "rounds": "",
    "devices_per_round": 'or a share of the fleet, such as "60%"',
    "steps": "each device's work in a round; or write epochs in its place",
    "batch_size": "",
    "learning_rate": "",
    "deadline": 'of a round; or a length such as "10m"',
}
SUGGESTED = {
    "checkpoint": 'or "paper", "never" or a number of steps',
    "target": 'labels that a device must have, such as ["site=north"]',
    "keep_models": "how many rounds stay for export and rollback",
    "accumulate": "batches to each step",
    "statistics": "true begins with pooled statistics, which the task reads",
    "seed": "",
    "reproducible": "true waits for every device, and gives the same model each time",
}
PROPOSED = 'compression = "sparse"'
# What suits each built-in task.
BUILT_IN: dict[str, dict[str, Any]] = {
    "digits": {"learning_rate": 0.2},
    "images": {"learning_rate": 0.03},
    "mnist": {"learning_rate": 0.03},
    "speech": {"learning_rate": 0.2},
    "table": {"batch_size": 32, "learning_rate": 0.1},
}
COMMENT_COLUMN = 28


def job_toml(spec: JobSpec, remarks: Sequence[str] = ()) -> str:
    def line(key: str, comment: str, prefix: str = "") -> str:
        setting = prefix + toml_lines({key: getattr(spec, key)}, "")[0]
        return f"{setting:<{COMMENT_COLUMN}} # {comment}" if comment else setting

    changed = spec.model_dump(exclude_defaults=True)
    proposal = f"# {PROPOSED}"
    lines = [
        "# Start it with `emberfl job submit`. docs/jobs.md has every key.",
        *(line(key, comment) for key, comment in SET.items()),
        "",
        *([] if spec.masked else [f"{proposal:<{COMMENT_COLUMN}} # about a fiftieth of the bytes"]),
        *(line(key, comment, "# " * (key not in changed)) for key, comment in SUGGESTED.items()),
        '# every = "24h"'.ljust(COMMENT_COLUMN)
        + " # or a cron line: train `rounds` more each time",
        "",
        *(toml_lines(changed["privacy"], "privacy") if "privacy" in changed else ()),
        *(f"# {one_line(remark)}" for remark in remarks),
        "# What stands below this heading goes to the task.",
        *toml_lines(spec.params, "params"),
    ]
    return "\n".join(lines)


def toml_lines(table: dict[str, Any], heading: str) -> list[str]:
    """With each list on one line, or a table of 40 columns would take 200."""

    def text(value: object) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return tomli_w.dumps({"x": value}).removeprefix("x = ").rstrip("\n")

    lines = [f"[{heading}]"] if heading else []
    for key, value in table.items():
        if not isinstance(value, dict):
            bare = re.fullmatch(r"[\w-]+", key, re.ASCII)
            lines.append(f"{key if bare else json.dumps(key, ensure_ascii=False)} = {text(value)}")
    lines.append("")
    for key, value in table.items():
        if isinstance(value, dict):
            lines += toml_lines(value, f"{heading}.{key}".lstrip("."))
    return lines
