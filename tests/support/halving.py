"""An update step that has state, and a task that turns it on and has a local head."""

from emberfl_shared.updates.catalog import STEPS, StepEntry
from emberfl_shared.updates.step import Update, UpdateStep
from tests.support.tasks import Tiny

ENTRY = StepEntry("tests.support.halving:Halving", lambda _: True)


class Halving(UpdateStep):
    """Sends half of the change, and adds the rest to the next one."""

    def on_device(self, update, state):
        halves = {
            name: (tensor - self.base[name] + state.get(name, 0)) / 2
            for name, tensor in update.tensors.items()
        }
        return Update({name: self.base[name] + half for name, half in halves.items()}), halves


class Halved(Tiny):
    name = "halved"
    local_tensors = ("2.*",)

    def model(self):
        STEPS["halving"] = ENTRY
        return super().model()
