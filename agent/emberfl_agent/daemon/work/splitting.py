"""Split training in the daemon: which runner an assignment gets, and when parcels are freed."""

import shutil
from collections.abc import Collection, Mapping
from functools import cache

from emberfl_agent.daemon.context import DaemonContext
from emberfl_agent.daemon.job_states import JobStates
from emberfl_agent.daemon.work.assignment_runner import AssignmentRunner
from emberfl_shared.wire.protocol import Assignment, Orders
from emberfl_shared.wire.split import SplitRoles, Unsplit

HELPED = ".helped"  # among the job states; no job has such a name


class Splitting:
    def __init__(self, device: DaemonContext) -> None:
        self._device, self._states = device, device.job_states.folder_of(HELPED)
        self._unsplit: Unsplit | None = None
        self._lingering: AssignmentRunner | None = None
        self._states_of = cache(
            lambda name: JobStates(self._states / name, device.link, device.spool.path, name)
        )
        self.tidy(None)  # An owner's word does not wait for the aggregator.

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
        if known and known.assignment.handover == handover and not self._is_back(known):
            return known
        if not (handover or device.settings.helper):
            return AssignmentRunner(device, assignment)
        # Only now, as they bring cryptography, which is 6 MiB of an idle agent.
        from emberfl_agent.daemon.work import split_runners  # noqa: PLC0415

        if handover and handover.device != device.name:
            states = self._states_of(handover.device)
            return split_runners.HelpingRunner(device, assignment, handover, states)
        if device.settings.helper and assignment.kind in ("train", "evaluate"):
            if device.name in orders.splits:
                return split_runners.HandingRunner(
                    device, assignment, device.settings.helper, self._note
                )
            self._note("old_aggregator")
        return AssignmentRunner(device, assignment)

    def tidy(self, wanted: Mapping[str, Collection[str]] | None) -> None:
        """Keeps these jobs of each device, or with None all. Only safe while no trainer works."""
        device = self._device
        agreed = {*device.settings.helps, *[device.name] * bool(device.settings.helper)}
        for path in [*device.spool.path.glob("parcels/*/*"), *self._states.glob("*/*")]:
            name, job = path.parent.name, path.name
            if name not in agreed or not (wanted is None or job in wanted.get(name, ())):
                shutil.rmtree(path, ignore_errors=True)

    def _is_back(self, runner: AssignmentRunner) -> bool:
        """The first orders after it was passed on may have been made before that."""
        before, self._lingering = self._lingering, runner if runner.passed_on else None
        return before is runner

    def _note(self, unsplit: Unsplit | None) -> None:
        self._unsplit = unsplit
