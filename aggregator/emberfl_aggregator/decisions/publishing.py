"""Which published code a device is to try, and when a job takes it up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from emberfl_shared.wire.publications import rank

# A device's verdict is one of these, or else the kind of error that its trial ended in.
FITS, DIFFERS = "fits", "differs"
Verdicts = Mapping[str, Mapping[str, str]]  # by version, and then by `JobCode.key`


@dataclass(frozen=True)
class JobCode:
    """What publishing needs to know of a job."""

    name: str = ""
    version: str | None = None
    layout_sha256: str | None = None
    names_version: bool = False

    @property
    def key(self) -> str:
        """A trial before the job had a model says nothing of whether the tensors fit."""
        return f"{self.name}@{(self.layout_sha256 or '')[:16]}"

    def may_adopt(self, version: str) -> bool:
        is_newer = rank(version) > rank(self.version)
        return is_newer and self.layout_sha256 is not None and not self.names_version


def next_trial(
    published: Sequence[str],
    held: str | None,
    jobs: Sequence[JobCode],
    stand_in: JobCode,
    verdicts: Verdicts,
) -> tuple[str, JobCode] | None:
    """A version, and the job to try it with. `stand_in` gives the settings if no job is on.

    A device never goes back, so it first takes the versions that jobs still run.
    """
    newer = sorted((v for v in published if rank(v) > rank(held)), key=rank)
    in_use = {job.version for job in jobs}
    wanted = [v for v in newer[:-1] if v in in_use] + newer[-1:]
    trials = [(version, job) for version in wanted for job in jobs or [stand_in]]
    if held and held in published:
        trials += [(held, job) for job in jobs if job.may_adopt(held)]
    return next(((v, job) for v, job in trials if job.key not in verdicts.get(v, {})), None)


def obstacle(job: JobCode, version: str, verdicts: Sequence[str | None], needed: int) -> str | None:
    """Why a job cannot adopt a version. Each device that has it and can work gives one verdict.

    One whose owner copied the files gives none, and counts once another has shown that they fit.
    """
    if job.names_version:
        return f"its task_version holds it to version {job.version}"
    if DIFFERS in verdicts and FITS not in verdicts:
        return f"version {version} has other tensors than its model; submit a new job for that"
    ready = verdicts.count(FITS) + verdicts.count(None) if FITS in verdicts else 0
    if ready < needed:
        return (
            f"it waits for {needed} of its devices to be online with version {version}; now {ready}"
        )
    return None


def is_stuck(quorum: int, hopeful: int, failing: int, usable: int) -> bool:
    """Whether the job's present code keeps a round from its quorum. Mere slowness does not."""
    return hopeful < quorum and (failing > 0 or usable < quorum)
