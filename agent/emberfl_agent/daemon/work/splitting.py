"""Split training in the daemon: which runner an assignment gets, and when parcels are freed."""

import shutil
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.job_states import JobStates
from emberfl_agent.daemon.work.assignment_runner import AssignmentRunner
from emberfl_agent.daemon.work.split_runners import HandingRunner, HelpingRunner
from emberfl_shared.wire.protocol import Assignment, Orders
from emberfl_shared.wire.split import SplitRoles, Unsplit

HELPED = ".helped"  # among the job states; no job has such a name


class Splitting:
    def __init__(self, device: DaemonContext) -> None:
        self._device, self._states = device, device.job_states.folder_of(HELPED)
        self._unsplit: Unsplit | None = None
        self._states_of = cache(
            lambda name: JobStates(self._states / name, device.link, device.spool.path, name)
        )

    @property
    def roles(self) -> SplitRoles | None:
        helper, helps = self._device.settings.helper, list(self._device.settings.helps)
        if not (helper or helps):
            return None
        return SplitRoles(
            helper=helper.name if helper else None, helps=helps, unsplit=self._unsplit
        )

    def runner_for(
        self, assignment: Assignment, orders: Orders, known: AssignmentRunner | None
    ) -> AssignmentRunner:
        device, handover = self._device, assignment.handover
        if known and known.assignment.handover == handover:  # Or it has been away and come back.
            return known
        if handover and handover.device != device.name:
            return HelpingRunner(device, assignment, handover, self._states_of(handover.device))
        if device.settings.helper and assignment.kind in ("train", "evaluate"):
            if device.name in orders.splits:
                return HandingRunner(device, assignment, device.settings.helper, self._note)
            self._note("old_aggregator")
        return AssignmentRunner(device, assignment)

    def tidy(self, orders: Orders) -> None:
        """Only safe while no trainer is at work."""
        device = self._device
        agreed = {*device.settings.helps, *[device.name] * bool(device.settings.helper)}
        kept = {name: jobs for name, jobs in orders.splits.items() if name in agreed}
        _keep_only(device.spool.path / "parcels", kept)
        _keep_only(self._states, kept)

    def _note(self, unsplit: Unsplit | None) -> None:
        self._unsplit = unsplit


def _keep_only(folder: Path, jobs: Mapping[str, Collection[str]]) -> None:
    for path in list(folder.glob("*/*")):
        if path.name not in jobs.get(path.parent.name, ()):
            shutil.rmtree(path, ignore_errors=True)
