"""Ties one piece of work to the device's ledger: its secret draws, and its result's charge."""

import hashlib
import hmac
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from emberfl_agent.storage.privacy_ledger import Draw, Entries, LedgerError, PrivacyLedger
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.private import planning
from emberfl_agent.trainer.seeding import recipe_digest
from emberfl_agent.trainer_messages import Work
from emberfl_shared.privacy_budget import Account, Budget, PlannedCharge, added, epsilon_of
from emberfl_shared.wire.privacy import Spent

KEPT_DRAWS = 64  # Work whose draw is forgotten gets a new one, and is charged again.


class NoiseUsedError(Exception):
    """Two results under the same noise would cancel it. The next `Spending` gets new noise."""


class Spending:
    def __init__(self, work: Work) -> None:
        if work.ledger is None:
            raise WorkError("no_ledger", "a power cut would erase this device's privacy ledger")
        assignment = work.assignment
        self._ledger, self._job, self._life = (
            PrivacyLedger(work.ledger),
            assignment.job,
            work.life_budget,
        )
        self._budget = Budget.of(assignment.recipe.privacy)
        self._run_began_at = assignment.run_began_at
        self._secret = bytes.fromhex(work.sealing_secret)
        place = (assignment.id, assignment.kind, self._job, assignment.round)
        given = [*place, assignment.model, assignment.frozen, recipe_digest(assignment.recipe)]
        self._work = hashlib.sha256(json.dumps(given).encode()).hexdigest()

    @classmethod
    def on_training(cls, work: Work, samples: int, *, resuming: bool) -> "Spending":
        assignment = work.assignment
        rounds = assignment.rounds or assignment.round
        turns, rounds_left = assignment.turns or rounds, rounds - assignment.round + 1
        spending = cls(work)
        spending._draw_for(
            samples,
            lambda spent: planning.next_charge(
                spent, assignment.recipe, samples, turns, rounds_left
            ),
            any_count=resuming,  # A checkpoint keeps to the samples that it began with.
        )
        return spending

    @classmethod
    def on_scoring(cls, work: Work, samples: int) -> "Spending":
        spending = cls(work)
        spending._draw_for(
            samples, lambda spent: planning.charge_for_score(spent, spending._budget)
        )
        return spending

    @property
    def key(self) -> bytes:
        """Of the batches and the noise. Even a reproducible job cannot know it."""
        drawn = f"privacy {self.draw.model_dump_json(include={'work', 'serial', 'charge'})}"
        return hmac.digest(self._secret, drawn.encode(), "sha256")

    def release(self, result: Iterable[bytes]) -> Spent:
        """The result may leave the device, or be kept for later rounds, only once this returns."""
        digest = hmac.new(self.key, digestmod="sha256")
        for chunk in result:
            digest.update(chunk)
        released = self.draw.model_copy(update={"released": digest.hexdigest()})
        with self._editing() as entries:
            others = [draw for draw in entries.draws if draw.serial != released.serial]
            if released not in entries.draws:
                unused = self.draw.model_copy(update={"released": None})
                if unused not in entries.draws:
                    self._ledger.save(entries.model_copy(update={"draws": others}))
                    raise NoiseUsedError
                entries = self._with_charge(entries, released.charge)
            # Also if it is there already: a crash may have come before it was synced.
            self._ledger.save(entries.model_copy(update={"draws": [*others, released]}))
        account, delta = self._account(entries), self._budget.delta
        return Spent(
            epsilon=epsilon_of(account.in_all_runs(), delta),
            in_run=account.epsilon(delta) if account.earlier_runs else None,
            exhausted=account.exhausted,
        )

    def _account(self, entries: Entries) -> Account:
        return entries.account(self._job).for_run(self._run_began_at)

    def _draw_for(
        self, samples: int, plan: Callable[[Account], PlannedCharge | None], any_count: bool = False
    ) -> None:
        with self._editing() as entries:
            earlier = next((draw for draw in entries.draws if draw.work == self._work), None)
            if earlier and (any_count or earlier.samples == samples):
                self.draw = earlier
                return
            if (charge := plan(self._account(entries))) is None:
                raise self._spent()
            # Noise that is made for many turns would be wasted on the first few.
            entries = self._within_life(entries, planning.rest_of_plan(charge, self._budget))
            serial = entries.next_serial
            self.draw = Draw(work=self._work, serial=serial, samples=samples, charge=charge)
            draws = [*(draw for draw in entries.draws if draw is not earlier), self.draw]
            changes = {"draws": draws[-KEPT_DRAWS:], "next_serial": serial + 1}
            self._ledger.save(entries.model_copy(update=changes))

    def _with_charge(self, entries: Entries, charge: PlannedCharge) -> Entries:
        """Other work may have been charged since this was planned."""
        account = planning.charged(self._account(entries), charge)
        if not self._budget.covers(account.divergences, account.order or charge.order):
            raise self._spent()
        entries = self._within_life(entries, planning.divergences_of(charge))
        return entries.model_copy(update={"jobs": entries.jobs | {self._job: account}})

    def _within_life(self, entries: Entries, divergences: list[float]) -> Entries:
        if (life := self._life) is None:
            return entries
        total = added([entries.life(), divergences])
        chosen_for, order = entries.life_order or (None, 0)
        if chosen_for != life:
            order = life.best_order(total)
        if not life.covers(total, order):
            raise WorkError(
                "life_budget_spent",
                f"the job would take this device past the epsilon of {life.epsilon:g} that "
                "settings.toml gives it for its whole life",
            )
        return entries.model_copy(update={"life_order": (life, order)})

    def _spent(self) -> WorkError:
        epsilon = self._budget.epsilon
        return WorkError("budget_spent", f"this device has spent the job's epsilon of {epsilon:g}")

    @contextmanager
    def _editing(self) -> Iterator[Entries]:
        try:
            with self._ledger.editing() as entries:
                yield entries
        except LedgerError as error:
            raise WorkError("no_ledger", str(error)) from error
