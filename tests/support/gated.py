"""A task that waits in mid-round until a test lets it go on."""

import os
import time
from pathlib import Path

from tests.support.tasks import Awkward


class Gated(Awkward):
    """While the folder TASK_GATE exists, step 31 takes one of its files, or waits for one."""

    def loss(self, model, batch):
        gate = Path(os.environ["TASK_GATE"])
        while self.batches_seen == 30 and gate.exists():
            if ticket := next(gate.glob("*"), None):
                ticket.unlink()
                break
            time.sleep(0.05)
        return super().loss(model, batch)
