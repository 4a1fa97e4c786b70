"""A key holder and a masking trainer are cut at every sync of their files."""

import os
import shutil
import subprocess
import sys

import pytest

from emberfl_agent.key_holder.ledger import Ledger
from emberfl_agent.storage.spool import Spool
from emberfl_agent.trainer_messages import Finished
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.masking import Holder, RefusedSetError, Terms
from emberfl_shared.wire.protocol import Result
from tests.proof.disk import Recorder
from tests.support import masked
from tests.support.masked_trainers import Trainers
from tests.support.trainer import child, result_of

pytestmark = pytest.mark.slow

EVERY_FATE = ("nothing", "names", "everything")
HOLDER = """
import sys
from pathlib import Path
from emberfl_agent.key_holder.ledger import Ledger
from emberfl_shared.system.durable import sha256_of
from emberfl_shared.wire.masking import FrozenSet

ledger = Ledger(Path(sys.argv[1]))
print(ledger.create(), flush=True)
for line in sys.stdin:
    print(sha256_of(ledger.answer(FrozenSet.model_validate_json(line))), flush=True)
"""


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    """It makes its key and answers two sets. Each promise is what it had told by then."""
    with Recorder(tmp_path_factory.mktemp("holder") / "disk") as recorder:
        command = [sys.executable, "-c", HOLDER, recorder.folder / "home/key-holder.sqlite"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | recorder.environment, **pipes) as process:
            recorder.promise(key := process.stdout.readline().strip())
            terms = Terms(holders=[Holder(name="holder", key=key)], least=3, most=4)
            for devices in ("abcd", "efgh"):
                uploads = [masked.upload_of(name, terms, Result(samples=9)) for name in devices]
                sets = masked.frozen_set(terms, uploads), masked.frozen_set(terms, uploads[1:])
                print(sets[0].model_dump_json(), file=process.stdin, flush=True)
                recorder.promise((*sets, process.stdout.readline().strip()))
        # One more sync, so that there is a cut after the last promise.
        subprocess.run(command, env=os.environ | recorder.environment, input=b"", check=True)
    return recorder


def keeps_its_word(cut, folder):
    ledger = Ledger(cut.restore(folder) / "home/key-holder.sqlite")
    key = ledger.create()
    assert cut.promises[:1] in ([], [key]), "it lost a key that devices may have pinned"
    for answered, overlapping, sha256 in cut.promises[1:]:
        with pytest.raises(RefusedSetError, match="already unmasked"):
            ledger.answer(overlapping)
        assert sha256_of(ledger.answer(answered)) == sha256
    shutil.rmtree(folder)


@pytest.mark.parametrize("fate", EVERY_FATE)
def test_a_key_holder_keeps_its_key_and_its_ledger_through_any_cut(holder, tmp_path, fate):
    cuts = list(holder.cuts(fate))
    assert len(cuts) > 6 and len(cuts[-1].promises) == 3
    for cut in cuts:
        print(cut.title)
        keeps_its_word(cut, tmp_path / "disk")


def test_it_would_answer_an_overlapping_set_without_its_last_sync(holder, tmp_path):
    last = holder.syncs()[-2:]  # of the commit, and of the start that came after
    *_, cut = holder.cuts("nothing", removed=lambda sync: any(sync is each for each in last))
    with pytest.raises(pytest.fail.Exception, match="DID NOT RAISE"):
        keeps_its_word(cut, tmp_path / "disk")


def test_a_device_sends_the_same_bytes_and_seeds_after_any_cut(tmp_path, monkeypatch):
    ledger = masked.new_ledger(tmp_path / "holder")
    with Recorder(tmp_path / "disk") as recorder:
        trainers = Trainers(tmp_path, "Awkward", steps=4, reproducible=False)
        terms = masked.terms_for([ledger], trainers.job.layout)
        spool = trainers.job.spool.path
        shutil.copytree(spool / "models", recorder.folder / "models")
        work, *others = (trainers.work(n, terms, interval=2, evaluation_samples=40) for n in "abc")
        with monkeypatch.context() as patch:
            for variable, value in recorder.environment.items():
                patch.setenv(variable, value)
            with child(work.model_copy(update={"spool": recorder.folder})) as trainer:
                first = trainer.until(Finished).result
    rest = [trainers.upload(other) for other in others]
    cuts, answers = [cut for fate in EVERY_FATE for cut in recorder.cuts(fate)], set()
    assert len(cuts) > 12
    for number, cut in enumerate(cuts):
        restored = Spool(cut.restore(tmp_path / f"cut-{number}"))
        shutil.copytree(spool / "models", restored.path / "models", dirs_exist_ok=True)
        restored.drop_unfinished()
        folder = restored.work("a-1")
        result = folder.result() or result_of(work.model_copy(update={"spool": restored.path}))
        assert result.sha256 == first.sha256, cut.title
        member = rest[0].member.model_copy(
            update={"device": "a", "assignment": "a-1", "envelope": result.envelope}
        )
        upload = masked.Upload(member, folder.update_path(result.sha256).read_bytes())
        model = masked.totals_of(terms, [upload, *rest], [ledger]).model(
            trainers.job.layout, trainers.job.base
        )
        answers.add(b"".join(tensor.tobytes() for tensor in model.values()))
    assert len(answers) == 1
