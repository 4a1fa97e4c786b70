"""Real trainers of several devices, which do masked work in this process."""

from emberfl_shared.wire.masking import Member
from emberfl_shared.wire.privacy import NO_PRIVACY
from tests.support import masked
from tests.support.samples import write_samples
from tests.support.trainer import TASKS, Job, result_of


class Trainers:
    """Of one reproducible job. Each device has samples of its own, and another number of them."""

    def __init__(self, folder, task="Tiny", **recipe):
        self.folder = folder
        privacy = masked.RECIPE.privacy
        data = self._data("a")
        self.job = Job(folder / "spool", f"{TASKS}:{task}", data, privacy=privacy, **recipe)

    def work(self, device, terms, name=None, **changes):
        work = self.job.work(name or f"{device}-1", device=device, terms=terms, **changes)
        source = work.source.model_copy(update={"data": self._data(device)})
        secret = masked.secret_of(device).hex()
        return work.model_copy(update={"source": source, "sealing_secret": secret})

    def upload(self, work, result=None):
        result, name = result or result_of(work), work.assignment.id
        member = Member(device=work.device, assignment=name, envelope=result.envelope)
        return masked.Upload(member, b"".join(self.job.update(name, result)))

    def in_the_clear(self, device, **changes):
        """The result and the tensors of the same work without masks."""
        plain = self.job.recipe.model_copy(update={"privacy": NO_PRIVACY})
        result = result_of(self.work(device, None, f"{device}-plain", recipe=plain, **changes))
        return result, self.job.trained(f"{device}-plain", result)

    def _data(self, device):
        folder = self.folder / f"data-{device}"
        if not folder.exists():
            write_samples(folder, 20 + 7 * (ord(device[0]) % 5), seed=device)
        return folder
