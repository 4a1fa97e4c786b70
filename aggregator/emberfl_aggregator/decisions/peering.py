"""How a job's round takes in the models of other aggregators.

A peer's model from the round before would hold a job back, and leave it leaning to its own data.
So a round first averages its own devices and offers that model. Then it mixes with its peers'
models of the same round, and offers the result, several times over: each pass carries what was
learned one link further. The last round makes more passes, so that all end on nearly one model.
"""

import json

from pydantic import BaseModel, Field

from emberfl_shared.job_spec import JobSpec
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.peers import Offer, Terms

PASSES, LAST_PASSES = 2, 6
KEPT_MODELS = PASSES + 1  # so a peer that was given up on can still make a whole round
PATIENCE_SECONDS = 30.0  # for a peer that is out of reach, lacks the job, or has no device at work


class Peer(BaseModel):
    """What a job knows of one."""

    offer: Offer | None = None
    fault: str | None = None  # in its job, or in its latest model
    given_up: bool = False  # It is not waited for until it offers something new.
    model: str | None = None  # that is arriving, or has arrived
    parts: int = 0  # of it so far
    arrived: bool = False
    busy_at: float = 0  # when it was last known to be at work, or sending
    spent: str | None = None  # the model of its that was last counted, or refused
    damaged: str | None = None  # the last that came with another hash
    counted_in: int | None = None  # the latest round


class Peering(BaseModel):
    """Rounds are numbered within the run, as jobs that repeat may have missed different runs."""

    run: int = 0  # the job's rounds before it
    round: int = 0  # the latest that has been offered
    samples: int = 0
    typical_norm: float | None = None  # of its own devices' changes
    models: list[str] = Field(default_factory=list)  # its own devices', then one for each pass
    passes: int = 0
    since: float = 0
    peers: dict[str, Peer] = Field(default_factory=dict)

    @property
    def is_mixing(self) -> bool:
        return 0 < len(self.models) <= self.passes

    @property
    def place(self) -> tuple[int, int]:
        """The round and pass that come next."""
        return (self.round, len(self.models) - 1) if self.is_mixing else (self.round + 1, 0)


def why_alone(spec: JobSpec, *, from_upstream: bool) -> str | None:
    if from_upstream:
        return "a job from upstream takes no peers, as their work would count there as this site's"
    if spec.reproducible:
        return "a reproducible job takes no peers, as its model would depend on timing"
    if spec.averaging != "mean":
        return f'averaging = "{spec.averaging}" takes no peers, as their models would get past it'
    return None


def terms_of(
    spec: JobSpec, version: str | None, layout: str, frozen: str | None, statistics: object
) -> Terms:
    shared = {
        "task": spec.task,
        "task_version": version,
        "the model's layout": layout,
        "frozen tensors": frozen,
        # Networks that began apart have no useful mean.
        "seed": spec.seed,
        "initial_weights": spec.initial_weights,
        "reinitialize": sorted(spec.reinitialize),
        # These say what the model's inputs and classes mean.
        "[params]": spec.params,
        "pooled statistics": statistics,
        # Or else a job would state a protection that a part of its model never had.
        "[privacy]": spec.privacy.model_dump(),
    }
    return {key: sha256_of([json.dumps(it, sort_keys=True).encode()]) for key, it in shared.items()}


def mismatch(own: Terms, offer: Offer) -> str | None:
    if offer.alone:
        return "its job is reproducible, has a robust average, or comes from upstream"
    keys = [key for key in own if offer.terms and own[key] != offer.terms.get(key)]
    advice = "; put the same figures under [params] in both" * ("pooled statistics" in keys)
    return f"the two jobs differ in {', '.join(keys)}{advice}" if keys else None


def wanted(state: Peering, peer: Peer) -> str | None:
    """Its model for the next pass. Out of step that is its latest, which counts once."""
    (number, step), offer = state.place, peer.offer
    if not (offer and offer.models) or (offer.round < number and peer.spent in offer.models):
        return None
    in_step = offer.round == number and step < len(offer.models) <= step + KEPT_MODELS
    model = offer.models[step if in_step else -1]
    return None if model == peer.damaged or (model == peer.spent and not in_step) else model


def has_come(state: Peering, peer: Peer) -> bool:
    return peer.arrived and peer.model == wanted(state, peer)


def is_due(state: Peering, peer: Peer) -> bool:
    """Whether the next pass still lacks something of its."""
    offer = peer.offer
    if offer is None or (wanted(state, peer) and not has_come(state, peer)):
        return True
    return offer.trains and (offer.round, len(offer.models) - 1) < state.place


def is_awaited(spec: JobSpec, state: Peering, peer: Peer, deadline: float, now: float) -> bool:
    """All the passes of a round share one wait, of at most its deadline.

    An automatic deadline knows nothing of a peer's devices or link, so it counts as unmeasured.
    """
    is_hoped_for = now < max(state.since, peer.busy_at) + PATIENCE_SECONDS
    is_in_time = abs(now - state.since) < max(deadline, spec.deadline_seconds)
    return is_hoped_for and is_in_time and not peer.given_up


def why_missed(peer: Peer, now: float) -> str:
    if peer.offer is None:
        return "it is out of reach, or shares no running job of that name"
    if now < peer.busy_at + PATIENCE_SECONDS:
        return "its model was not here by the deadline, which may be too short for it"
    return "it is out of reach, or has no device at work"


def share(spec: JobSpec, state: Peering, offer: Offer, updates: int) -> float:
    """Beside the round's own model, which has 1. No claim makes it more than that."""
    fair = offer.samples / state.samples if spec.weighting == "samples" else 1 / max(updates, 1)
    return min(fair, 1) * min(offer.round / state.round, 1)
