"""The service's storms on jobs that repeat, with and without masks."""

from emberfl_aggregator.service.actions import Actor
from emberfl_aggregator.service.jobs import job_actions
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.store.tables import JobRow
from tests.proof.masked_storm import MaskedStorm, MaskingDevice
from tests.proof.service_storm import ServiceStorm
from tests.proof.storm_device import StormDevice

RUNS, ROUNDS = 3, 2


class Outliving:
    def _work(self, assignment):
        """The evaluation that ended a run is forgotten when the next run begins."""
        try:
            yield from super()._work(assignment)
        except NotFoundError:
            assert assignment.kind == "evaluate"


class Repeating:
    def _job(self, name, seed):
        every = self.random.choice([10.0, 60.0, "* * * * *"])
        return super()._job(name, seed).model_copy(update={"rounds": ROUNDS, "every": every})

    def _one_tick(self):
        super()._one_tick()
        with self.stores.database.read() as session:
            jobs = [session.get_one(JobRow, name) for name in self.ledgers]
        going = [job for job in jobs if job.state != "cancelled"]
        for job in going:
            assert not job.resting or self.ledgers[job.name].rounds == job.runs_done * ROUNDS
            if job.resting and job.runs_done >= RUNS:
                self._serve(
                    lambda replica, name=job.name: job_actions.cancel(replica, Actor("o"), name)
                )
        if not self.stormy and all(job.resting for job in going):  # The clock may have gone back.
            self.now = max(self.now, min(job.next_run_at for job in going))

    def _audit_job(self, session, job, ledger):
        return super()._audit_job(session, job, ledger).replace("cancelled", "finished")

    def _wind_up(self):
        totals = [self.ledgers[spec.name].rounds for spec in self.specs]
        assert all(total >= RUNS * ROUNDS and not total % ROUNDS for total in totals)
        self.specs = [
            s.model_copy(update={"rounds": n}) for s, n in zip(self.specs, totals, strict=True)
        ]
        super()._wind_up()


class RepeatingStorm(Repeating, ServiceStorm):
    device_type = type("Device", (Outliving, StormDevice), {})


class RepeatingMaskedStorm(Repeating, MaskedStorm):
    device_type = type("Device", (Outliving, MaskingDevice), {})
