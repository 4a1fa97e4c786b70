"""The service's storm under secure aggregation, with real masks and key holders' ledgers.

A set that changed after it was frozen would be refused, and its acknowledged updates lost.
"""

import tempfile
from functools import partial
from pathlib import Path

from emberfl_agent.key_holder.ledger import Ledger
from emberfl_aggregator.service.refusals import NotFoundError
from emberfl_aggregator.service.rounds import unmasking
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy.upload import Trained, mask
from emberfl_shared.wire.masking import Answer
from tests.proof.service_storm import ServiceStorm
from tests.proof.storm_device import STEPS, StormDevice, call_of, persist, sha256_hex
from tests.support.masked import layout_of, secret_of
from tests.support.masked_fleet import CAPABLE, SECURE


class MaskingDevice(StormDevice):
    capabilities = CAPABLE

    def _packed(self, assignment, tensors, base, result):
        if not assignment.terms:
            return super()._packed(assignment, tensors, base, result)
        update = Trained(layout_of(base), base, tensors) if tensors else None
        chunks, public = mask(assignment, secret_of(self.name), result, update)
        return b"".join(chunks), public

    def _score(self, assignment, entry, result):
        content, public = self._packed(assignment, {}, {}, result)
        public = public.model_copy(update={"sha256": sha256_hex(content)})
        yield from persist(partial(self._hand_in, entry, content, public))


class KeyHolder(StormDevice):
    tasks = ()

    def __init__(self, storm, name, folder):
        super().__init__(storm, name)
        self._ledger = Ledger(folder / name)
        self.holder_key = self._ledger.create()

    def go_on(self, reply):
        if reply is not None and self.storm.happens("key holders cut in mid-answer", 0.3):
            self.cut(self.storm.tick + self.storm.random.choice([1, 8]), wipe=False)
        elif self.script:
            super().go_on(reply)

    def obey(self, orders):
        assert orders.assignment is None, "a key holder is asked to train"
        if orders.sets and not self.script:
            self.script = self._answer_all(orders.sets)
            self.go_on(None)

    def _answer_all(self, sets):
        for name in sets:
            try:
                yield from persist(partial(self._answer, name))
            except NotFoundError:
                continue

    def _answer(self, name):
        frozen = yield call_of(unmasking.read_set, self.name, name)
        content = b"".join(self._ledger.answer(frozen))
        if not frozen.parts_held:
            part = content[::-1] if self.storm.happens("damaged parts", 0.1) else content
            yield call_of(unmasking.accept_part, self.name, name, 0, part)
        answer = Answer(sha256=sha256_hex(content))
        yield call_of(unmasking.accept_answer, self.name, name, answer)


class MaskedStorm(ServiceStorm):
    device_type, rounding = MaskingDevice, 2e-3

    def run(self):
        with tempfile.TemporaryDirectory() as folder:
            names = ("h0", "h1")[: self.random.randint(1, 2)]
            self.devices += [KeyHolder(self, name, Path(folder)) for name in names]
            self.mislabelled = None
            return super().run()

    def _job(self, name, seed):
        draw = self.random
        policy = draw.choice([{}, {}, {"reproducible": True}, {"over_select": 1}, {"close_at": 3}])
        return JobSpec(
            name=name,
            task="task",
            rounds=draw.randint(2, 4),
            devices_per_round=draw.randint(3, len(self.trainers)),
            steps=STEPS,
            checkpoint=4,
            deadline=draw.choice([24, 40, 80, "auto"]),
            seed=seed,
            keep_models=2,
            **policy | SECURE,
        )
