"""A site's record of a job from above, and the rounds that it runs for it.

Local rounds have numbers of their own, with no gaps. Each assignment from above begins a series of
them. What the series has learned and no update has taken up is carried into the next.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from emberfl_aggregator.decisions.merging import robust
from emberfl_aggregator.decisions.merging.summary import change
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.tensors import Tensors, is_float
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.layout import Layout
from emberfl_shared.wire.protocol import Assignment
from emberfl_shared.wire.sites import Briefing

UPLINK = "(uplink)"  # The name under which it is woken, which no device can have.
DEADLINE_SHARE = 0.75  # of a fixed deadline above; the rest is for the uplink
# The upstream sees to these, among its own devices.
_NOT_FOR_SITES = (
    *("every", "target", "promote", "keep_models", "compression", "final_evaluation"),
    *("quorum", "close_at", "over_select", "selection", "replacement"),
    *("server_optimizer", "server_learning_rate", "server_momentum"),
)


class SentUpdate(Message):
    """It is on record before it leaves, and an assignment never gets a second one."""

    assignment: str
    local_round: int  # whose model it is
    model: str | None  # that model, until the next series begins
    remainder: str | None = None  # a model blob of what compression left out
    acknowledged: bool = False
    refused: bool = False


class Mirror(Message):
    """A job's `upstream`."""

    submitted_at: float  # above
    work: Assignment  # the latest, without its statistics
    round: int  # that of the work, as its briefing gave it
    first: int  # the local round that began its series
    state: str = "running"  # above
    carried: int = 0  # local rounds of earlier series that this one's first model holds
    sent: list[SentUpdate] = Field(default_factory=list)  # that the upstream may yet go back to
    builds_on: str | None = None  # the assignment of the latest of them in `work.model`

    def sent_for(self, assignment: str | None) -> SentUpdate | None:
        return next((sent for sent in self.sent if sent.assignment == assignment), None)

    def local_round_of(self, update: AcceptedUpdate | None) -> int | None:
        sent = self.sent_for(update.assignment) if update else None
        return sent.local_round if sent else None

    def with_sent(self, update: SentUpdate) -> "Mirror":
        others = [sent for sent in self.sent if sent.assignment != update.assignment]
        return self.model_copy(update={"sent": [*others, update]})

    def models(self) -> set[str]:
        """The blobs that it needs."""
        own = (blob for sent in self.sent for blob in (sent.model, sent.remainder))
        return set(filter(None, (self.work.model, *own)))


def of(upstream: dict[str, Any] | None) -> Mirror | None:
    return Mirror.model_validate(upstream) if upstream else None


class Carry(NamedTuple):
    """Work that no update has taken up."""

    since: str  # the model from which it went on
    rounds: int  # local ones
    overlap: float = 0  # the share of the upstream's progress since then that was made alongside
    share: float = 1  # that the update which made `since` had in its round above


def local_spec(above: JobSpec, devices: int, *, most_are_online: bool) -> JobSpec:
    """Every device has a seat, and updates cross the local network whole.

    A quorum keeps a few devices from running through the job alone. While most of the whole
    fleet is there, that cannot happen, and a site's last device must not be shut out.
    """
    settings = above.model_dump() | _defaults(*_NOT_FOR_SITES) | {"devices_per_round": "100%"}
    # An outage must not change a reproducible model, spend a budget early, or feed an optimizer
    # many rounds as one.
    if above.reproducible or above.privacy.epsilon or above.server_optimizer != "none":
        settings["offline_rounds"] = 0
    if above.deadline != "auto":
        settings["deadline"] = max(above.deadline * DEADLINE_SHARE / above.local_rounds, 1)
    spec = validate(JobSpec, settings)
    if not _can_average(spec, devices):
        settings |= _defaults("trim", "bad_devices")
        spec = validate(JobSpec, settings | {"averaging": "median"})
    needs_more = spec.reproducible or spec.least_updates > 1
    is_one_enough = (most_are_online or spec.privacy.epsilon) and not needs_more
    return spec.model_copy(update={"quorum": 1}) if is_one_enough else spec


def _defaults(*keys: str) -> dict[str, Any]:
    """A key that is left out would be refused if the task has a parameter of that name."""
    return {key: JobSpec.model_fields[key].get_default(call_default_factory=True) for key in keys}


def _can_average(spec: JobSpec, devices: int) -> bool:
    with suppress(EmberError):  # A plugin may be installed above only.
        robust.rule_named(spec.averaging)
        return not spec.fault_with_cohort(max(devices, 1))
    return False


def rounds_allowed(spec: JobSpec, *, cut_off: bool) -> int:
    """In one series."""
    return spec.local_rounds * (1 + spec.offline_rounds * cut_off)


def as_seen_by_devices(work: Assignment, local_rounds: int, place: int) -> dict[str, Any]:
    """The fields that a device's draws, schedule and budget go by, at that place in a series.

    With one local round they are those of a job without sites.
    """
    seen = {
        "round": work.round if work.round < 1 else (work.round - 1) * local_rounds + place + 1,
        "rounds": work.rounds and work.rounds * local_rounds,
        "rounds_before": work.rounds_before * local_rounds,
        "turns": work.turns and work.turns * local_rounds,
        "run_began_at": work.run_began_at,
        # A quarantined site is asked to score as in a training round, with a check of its labels.
        "evaluation_samples": work.evaluation_samples,
        "label_check_samples": work.label_check_samples,
    }
    return {key: value for key, value in seen.items() if value is not None}


def goes_back(mirror: Mirror, briefing: Briefing) -> bool:
    """Whether the upstream has undone the model that the last series began from."""
    return briefing.undone_before > mirror.round or briefing.round < mirror.round


def carry(spec: JobSpec, mirror: Mirror, latest: int, briefing: Briefing) -> Carry | None:
    """What the series that ended with the local round `latest` leaves over for the next."""
    last, sent = mirror.work, mirror.sent_for(mirror.work.id)
    if last.kind != "train" or spec.reproducible or goes_back(mirror, briefing):
        return None
    accepted = briefing.updates.start.accepted
    # A site that is back from a backup has forgotten an update, which took this work up.
    is_behind = accepted and accepted.assignment != mirror.builds_on
    if (sent and sent.refused) or (is_behind and not mirror.local_round_of(accepted)):
        return None
    # An acknowledgement may have been lost. And one that came may be all that is left to go by, as
    # the upstream forgets the updates of a site that has been revoked.
    is_in_model = sent and mirror.local_round_of(accepted) == sent.local_round
    later = briefing.round - mirror.round
    if sent and (is_in_model or (sent.acknowledged and later > 0)):
        since, rounds, missed = sent.model, latest - sent.local_round, later - 1
        share = briefing.share
    else:
        since, missed, share = last.model, later, 1
        rounds = mirror.carried + latest - mirror.first + 1
    if rounds <= 0 or since is None:
        return None
    if missed <= 0 or spec.server_optimizer != "none":  # An optimizer would amplify a step back.
        return Carry(since, rounds) if missed <= spec.most_staleness else None
    # The others' part of the round that counted its update is progress too, but was not alongside.
    return Carry(
        since, rounds, min(rounds / spec.local_rounds, missed) / (missed + 1 - share), share
    )


def caught_up(
    layout: Layout, base: Tensors, since: Tensors, own: Tensors, theirs: Tensors, carry: Carry
) -> Tensors:
    """The site's own model, with the progress that the upstream did not make alongside it.

    Sites that train side by side are averaged, not added. Adding both would overshoot. The
    update from `base` to `since` is in both models, and must keep just the share that it had.
    """
    model = dict(own)
    for name, tensor in own.items():
        if is_float(tensor) and layout[name].traits.trained:
            gained = (1 - carry.overlap) * change(theirs[name], since[name], np.float64)
            gained -= (
                carry.overlap * (1 - carry.share) * change(since[name], base[name], np.float64)
            )
            model[name] = np.asarray(tensor.astype(np.float64) + gained).astype(tensor.dtype)
    return model
