"""An aggregator that is after one device's update, against real trainers and key holders.

Each attack is refused. Where the refusal rests on an owner's setting, the same attack is also shown
to succeed without it.
"""

import numpy as np
import pytest

from emberfl_agent.owner_demands import Demands, refusal
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy import envelopes
from emberfl_shared.privacy.upload import Trained
from emberfl_shared.wire.masking import FrozenSet, RefusedSetError, Terms
from emberfl_shared.wire.privacy import NO_PRIVACY, Privacy
from emberfl_shared.wire.protocol import Result
from tests.support import masked
from tests.support.masked_trainers import Trainers
from tests.support.trainer import run

DEVICES = "abcd"
VICTIM = "a"


class DeviceRefusedError(Exception):
    pass


class Cheat:
    """It chooses every assignment and every set. It has no key but those that it makes."""

    def __init__(self, folder):
        self.trainers = Trainers(folder, steps=2)
        self.job = self.trainers.job
        self.holder = masked.new_ledger(folder / "holder")
        self.own_holder = masked.new_ledger(folder / "own")
        self.terms = masked.terms_for([self.holder], self.job.layout)
        # What the owners have set.
        self.demands = Demands(key_holders=[self.holder.public_key], least_count=3)
        self.admitted = {envelopes.device_key(masked.secret_of(name)) for name in DEVICES}

    def ask(self, device, terms=None, **changes):
        work = self.trainers.work(device, terms or self.terms, **changes)
        if refused := refusal(self.demands, True, work.assignment):
            raise DeviceRefusedError(refused.kind)
        return self.trainers.upload(work)

    def invent(self, name, terms=None):
        """A device of its own, which adds nothing."""
        terms, base = terms or self.terms, self.job.base
        work = self.job.work(f"{name}-1", terms=terms).assignment.model_dump(exclude={"terms"})
        update = Trained(self.job.layout, base, base)
        return masked.upload_of(name, terms, Result(samples=1), update, **work)

    def unmask(self, uploads, terms=None, holder=None):
        holders = [holder or self.holder]
        admitted = None if holder else self.admitted
        return masked.totals_of(terms or self.terms, uploads, holders, admitted)

    def refusal_of(self, uploads, terms=None):
        with pytest.raises(RefusedSetError) as refused:
            self.unmask(uploads, terms)
        return refused.value.refusal, refused.value.devices

    def has_found_the_victims_update(self, totals):
        model, own = (
            totals.model(self.job.layout, self.job.base),
            self.trainers.in_the_clear(VICTIM),
        )
        changes = [
            np.concatenate([(tensors[n] - self.job.base[n]).ravel() for n in model])
            for tensors in (model, own[1])
        ]
        return np.corrcoef(changes)[0, 1] > 0.999


@pytest.fixture
def cheat(tmp_path):
    return Cheat(tmp_path)


def test_an_honest_set_is_answered_and_always_alike(cheat):
    uploads = [cheat.ask(name) for name in "abc"]
    assert not cheat.has_found_the_victims_update(cheat.unmask(uploads))
    sets = [masked.frozen_set(cheat.terms, order) for order in (uploads, uploads[::-1])]
    assert len({b"".join(cheat.holder.answer(frozen)) for frozen in sets}) == 1


def test_overlapping_sets(cheat):
    a, b, c, d = map(cheat.ask, DEVICES)
    cheat.unmask([b, c, d])
    assert cheat.refusal_of([a, b, c, d]) == ("spent", ["b", "c", "d"])
    # A refusal spends nothing.
    others = [cheat.ask(device, name=f"{device}-2") for device in "bc"]
    assert cheat.unmask([a, *others]).trained == ["a", "b", "c"]


def test_a_restored_backup_that_has_the_same_assignments_done_again(cheat):
    cheat.unmask([cheat.ask(name) for name in "bcd"])
    again = [cheat.ask(name) for name in DEVICES]  # sealed anew, with the same seeds
    assert cheat.refusal_of(again) == ("spent", ["b", "c", "d"])
    assert cheat.unmask(again[1:]).trained == ["b", "c", "d"]


def test_a_spent_upload_under_another_name(cheat):
    a, *others = map(cheat.ask, DEVICES)
    cheat.unmask(others)
    renamed = [u._replace(member=u.member.model_copy(update={"assignment": "new"})) for u in others]
    assert cheat.refusal_of([a, *renamed]) == ("bad_seal", ["b", "c", "d"])


def test_too_few_devices(cheat):
    a, b = cheat.ask("a"), cheat.ask("b")
    assert cheat.refusal_of([a, b]) == ("too_few", [])
    assert cheat.refusal_of([a, a, a]) == ("repeated_device", ["a"])
    lowered = cheat.terms.model_copy(update={"least": 1})
    assert cheat.refusal_of([a], lowered) == ("bad_seal", ["a"])


def test_a_lower_least_count(cheat):
    lowered = cheat.terms.model_copy(update={"least": 2})
    recipe = cheat.job.recipe.model_copy(
        update={"privacy": Privacy(secure_aggregation=True, least_count=2)}
    )
    with pytest.raises(DeviceRefusedError, match="demands_least_count"):
        cheat.ask(VICTIM, lowered, recipe=recipe)


@pytest.mark.parametrize("least", [None, 1])
def test_even_a_device_without_pins_holds_the_round_to_the_jobs_word(cheat, least):
    terms = least and cheat.terms.model_copy(update={"least": least})
    assert run(cheat.trainers.work(VICTIM, terms))[-1].error == "demands_masks"
    assert not list(cheat.job.spool.work("a-1").path.glob("*"))


@pytest.mark.parametrize("kind", ["train", "evaluate", "describe"])
def test_work_without_masks(cheat, kind):
    plain = cheat.job.recipe.model_copy(update={"privacy": NO_PRIVACY})
    assignment = cheat.job.work("a-1", kind=kind, recipe=plain).assignment
    assert refusal(cheat.demands, True, assignment).kind == "demands_masks"


def test_more_devices_than_the_grid_has_room_for(cheat):
    terms = cheat.terms.model_copy(update={"most": 3})
    assert cheat.refusal_of([cheat.ask(name, terms) for name in DEVICES], terms) == ("too_many", [])


def test_invented_devices(cheat):
    uploads = [cheat.ask(VICTIM), cheat.invent("x"), cheat.invent("y")]
    assert cheat.refusal_of(uploads) == ("not_admitted", ["x", "y"])
    cheat.admitted = None
    assert cheat.has_found_the_victims_update(cheat.unmask(uploads))


def test_invented_devices_beside_real_ones_that_only_score(cheat):
    terms = cheat.terms.model_copy(update={"most": 5})
    uploads = [cheat.ask(VICTIM, terms), cheat.invent("x", terms), cheat.invent("y", terms)]
    uploads += [cheat.ask(name, terms, kind="evaluate") for name in "bc"]
    assert cheat.refusal_of(uploads, terms) == ("not_admitted", ["x", "y"])


def test_only_one_device_is_asked_to_train(cheat):
    uploads = [cheat.ask(VICTIM), *(cheat.ask(name, kind="evaluate") for name in "bc")]
    answer = cheat.holder.answer(masked.frozen_set(cheat.terms, uploads), cheat.admitted)
    assert len(b"".join(answer)) == 8  # the number of devices
    assert cheat.unmask(uploads).model(cheat.job.layout, cheat.job.base) is None


def test_a_seal_that_an_invented_device_signs_as_its_own(cheat):
    victim, forged = cheat.ask(VICTIM).member.envelope, cheat.invent("x")
    own, cheat.admitted = forged.member.envelope, None
    context = envelopes.signed_context(envelopes.terms_digest(cheat.terms), "x-1", own)
    statement = envelopes.digest_of("statement", context.hex(), victim.seals)
    signature = envelopes.signing_key(masked.secret_of("x")).sign(statement).hex()
    stolen = own.model_copy(update={"seals": victim.seals, "signature": signature})
    assert envelopes.signed_context(envelopes.terms_digest(cheat.terms), "x-1", stolen)
    forged = forged._replace(member=forged.member.model_copy(update={"envelope": stolen}))
    assert cheat.refusal_of([forged, cheat.invent("y"), cheat.invent("z")]) == ("bad_seal", ["x"])


def test_a_swapped_key(cheat):
    swapped = masked.terms_for([cheat.own_holder], cheat.job.layout)
    with pytest.raises(DeviceRefusedError, match="demands_key_holders"):
        cheat.ask(VICTIM, swapped)
    cheat.demands = Demands(secure_aggregation=True)
    uploads = [cheat.ask(VICTIM, swapped), cheat.invent("x", swapped), cheat.invent("y", swapped)]
    assert cheat.has_found_the_victims_update(cheat.unmask(uploads, swapped, cheat.own_holder))


def test_a_holder_of_its_own_beside_the_pinned_one_learns_only_its_own_mask(cheat):
    both = masked.terms_for([cheat.own_holder, cheat.holder], cheat.job.layout)
    uploads = [cheat.ask(VICTIM, both), cheat.invent("x", both), cheat.invent("y", both)]
    assert cheat.refusal_of(uploads, both) == ("not_admitted", ["x", "y"])
    with pytest.raises(BadBlobError, match="do not unmask"):
        cheat.unmask(uploads, both, cheat.own_holder)


def test_the_pinned_key_twice(cheat):
    with pytest.raises(ValueError, match="the same key"):
        Terms(holders=cheat.terms.holders * 2, least=3, most=4)


def test_another_model_for_one_device(cheat):
    dead = cheat.job.store({name: np.zeros_like(t) for name, t in cheat.job.base.items()})
    others = [cheat.ask(name, model=dead) for name in "bc"]
    victim = cheat.ask(VICTIM)
    assert cheat.refusal_of([victim, *others]) == ("mixed_work", ["a"])
    envelope = victim.member.envelope.model_copy(update={"work": others[0].member.envelope.work})
    relabelled = victim._replace(member=victim.member.model_copy(update={"envelope": envelope}))
    assert cheat.refusal_of([relabelled, *others]) == ("bad_seal", ["a"])


@pytest.mark.parametrize("what", ["learning_rate", "round", "grid"])
def test_other_settings_for_one_device(cheat, what):
    changes = {
        "learning_rate": {"recipe": cheat.job.recipe.model_copy(update={"learning_rate": 1e-12})},
        "round": {"round": 1000},
        "grid": {"terms": cheat.terms.model_copy(update={"grid": [(32, 1e9)] * 4})},
    }
    others = [cheat.ask(name, **changes[what]) for name in "bc"]
    assert cheat.refusal_of([cheat.ask(VICTIM), *others]) == ("mixed_work", ["a"])


def test_a_holder_that_has_lost_its_ledger_has_lost_its_key(cheat, tmp_path):
    uploads = list(map(cheat.ask, DEVICES))
    cheat.unmask(uploads[1:])
    (tmp_path / "holder").unlink()
    assert cheat.refusal_of(uploads) == ("other_key", [])
    assert cheat.holder.create() not in cheat.demands.key_holders
    assert cheat.refusal_of(uploads) == ("other_key", [])


def test_an_empty_set(cheat):
    with pytest.raises(RefusedSetError, match="fewer devices"):
        cheat.holder.answer(FrozenSet(job="job", round=1, terms=cheat.terms, members=[]))
