"""A masked round in one process: real devices' halves and key holders, and no network."""

import hashlib
from typing import NamedTuple

from emberfl_agent.key_holder.ledger import Ledger
from emberfl_shared.privacy.grid import grid_for
from emberfl_shared.privacy.masked_sum import MaskedSum
from emberfl_shared.privacy.upload import mask
from emberfl_shared.wire.layout import TensorSpec
from emberfl_shared.wire.masking import FrozenSet, Holder, Member, Terms
from emberfl_shared.wire.privacy import Privacy
from emberfl_shared.wire.protocol import Assignment, Plan, Recipe

RECIPE = Recipe(
    task="tiny",
    params={},
    seed=0,
    steps=1,
    batch_size=1,
    learning_rate=0.1,
    compression="lossless",
    privacy=Privacy(secure_aggregation=True),
)


class Upload(NamedTuple):
    member: Member
    content: bytes


def secret_of(device):
    return hashlib.sha256(device.encode()).digest()


def layout_of(tensors):
    """Names that begin with `buffer` are buffers."""
    roles = {name: "buffer" if name.startswith("buffer") else "parameter" for name in tensors}
    return {
        name: TensorSpec(dtype=tensor.dtype.name, shape=tensor.shape, role=roles[name])
        for name, tensor in tensors.items()
    }


def new_ledger(path):
    ledger = Ledger(path)
    ledger.create()
    return ledger


def terms_for(ledgers, layout=None, *, least=3, most=4, ranges=None, **others):
    holders = [Holder(name=f"h{n}", key=ledger.public_key) for n, ledger in enumerate(ledgers)]
    grid = grid_for(layout or {}, most, ranges)
    return Terms(holders=holders, least=least, most=most, grid=grid, **others)


def assignment_for(device, terms, **changes):
    fields = {"id": f"{device}-1", "kind": "train", "job": "job", "round": 1, "attempt": 1}
    fields |= {"recipe": RECIPE, "plan": Plan(interval=None, reason=""), "seconds_left": 1}
    return Assignment(**fields | {"model": "0" * 64, "terms": terms} | changes)


def upload_of(device, terms, result, update=None, **changes):
    assignment = assignment_for(device, terms, **changes)
    chunks, public = mask(assignment, secret_of(device), result, update)
    member = Member(device=device, assignment=assignment.id, envelope=public.envelope)
    return Upload(member, b"".join(chunks))


def frozen_set(terms, uploads):
    return FrozenSet(job="job", round=1, terms=terms, members=[u.member for u in uploads])


def totals_of(terms, uploads, ledgers, admitted=None):
    frozen = frozen_set(terms, uploads)
    total = MaskedSum(frozen)
    for upload in uploads:
        total.add(upload.member, [upload.content])
    for ledger in ledgers:
        total.subtract(ledger.answer(frozen, admitted))
    return total.totals()
