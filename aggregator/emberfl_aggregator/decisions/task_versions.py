"""Which code of a task a job runs, when its devices differ."""

from collections import Counter
from collections.abc import Iterable

from emberfl_shared.wire.protocol import TaskCode


def most_common(codes: Iterable[TaskCode | None]) -> TaskCode | None:
    """Of as many, the higher version. None stands for the devices that have not said."""
    counts = Counter(codes)

    def rank(code: TaskCode | None) -> tuple[int, int, str, str]:
        version, digest = (code.version or "", code.digest or "") if code else ("", "")
        return counts[code], len(version), version, digest

    return max(counts, key=rank, default=None)


def difference(wanted: TaskCode, held: TaskCode) -> str | None:
    """What is not known on either side is no difference."""
    if wanted.mark in held.kept:
        return None
    if wanted.version and held.version and wanted.version != held.version:
        return f"it has version {held.version} of the task, and the job runs {wanted.version}"
    if wanted.digest and held.digest and wanted.digest != held.digest:
        return f"its task's code, {held.digest[:8]}, differs from the job's, {wanted.digest[:8]}"
    return None
