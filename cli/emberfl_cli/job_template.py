"""The job.toml that `emberfl job init` writes. Its defaults are read from `JobSpec`."""

import tomli_w

from emberfl_shared.job_spec import JobSpec

SET = {
    "name": "what commands call this job",
    "task": "one that devices offer",
    "rounds": "",
    "devices_per_round": 'or a share of the fleet, such as "60%"',
    "steps": "each device's work in a round",
    "batch_size": "",
    "learning_rate": "",
    "deadline": 'of a round; or a length such as "10m"',
}
SUGGESTED = {
    "checkpoint": 'or "paper", "never" or a number of steps',
    "compression": 'or "int8", for slow links',
    "target": 'labels that a device must have, such as ["site=north"]',
    "keep_models": "how many rounds stay for export and rollback",
    "seed": "",
    "reproducible": "true waits for every device, and gives the same model each time",
}
COMMENT_COLUMN = 28


def job_toml(spec: JobSpec) -> str:
    def line(key: str, comment: str, prefix: str = "") -> str:
        setting = prefix + tomli_w.dumps({key: getattr(spec, key)}).strip()
        return f"{setting:<{COMMENT_COLUMN}} # {comment}" if comment else setting

    lines = [
        "# Start it with `emberfl job submit`. docs/jobs.md has every key.",
        *(line(key, comment) for key, comment in SET.items()),
        "",
        *(line(key, comment, "# ") for key, comment in SUGGESTED.items()),
        "",
        "# What stands below this heading goes to the task.",
        "[params]",
    ]
    return "\n".join(lines) + "\n"
