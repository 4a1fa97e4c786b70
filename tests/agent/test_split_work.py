"""The trainer's two halves of split training, and the seals between them."""

import gc
import shutil
from unittest.mock import MagicMock

import pytest

from emberfl_agent import parcels
from emberfl_agent.daemon.work.splitting import Splitting
from emberfl_agent.parcels import PACKING_LIST, PackingList
from emberfl_agent.trainer import packing, unpacking
from emberfl_agent.trainer.front.front import Front
from emberfl_agent.trainer_messages import TaskSource
from emberfl_shared.errors import BadBlobError
from emberfl_shared.privacy.envelopes import device_key
from emberfl_shared.wire.split import Handover
from tests.support.helpers import FRONTED
from tests.support.samples import write_samples
from tests.support.trainer import Job, cut_after, result_of, resume, run

SECRET, WEAK = bytes.fromhex("ab" * 32), bytes(32)
KEY = parcels.helper_key(SECRET)
SCORED = {"evaluation_samples": None, "label_check_samples": 30, "rounds": 10}


class Split(Job):
    def __init__(self, folder, task="Fronted"):
        write_samples(folder / "data", 50, seed=0)
        super().__init__(folder / "spool", FRONTED.replace(":Fronted", f":{task}"), folder / "data")
        self.parcels = parcels.folder_for(self.spool.path, "pi", "job")

    def packing(self):
        changes = {"seal_to": KEY, "sealing_secret": WEAK.hex()}
        return self.work("packing", model=None).model_copy(update=changes)

    def pack(self):
        result_of(self.packing())
        return PackingList.model_validate_json((self.parcels / PACKING_LIST).read_bytes())

    def helped(self, name, listed, **assignment):
        handover = Handover(
            device="pi", helper_key=KEY, parcels=listed, min_samples=10, signature="0" * 128
        )
        source = TaskSource(task=self.source.task, data=self.parcels)
        work = self.work(name, handover=handover, **SCORED, **assignment)
        return work.model_copy(update={"source": source})

    def alone(self, name, **assignment):
        work = self.work(name, **SCORED, **assignment)
        return result_of(work.model_copy(update={"front_megabytes": 1}))


def figures(result):
    return result.model_dump(exclude={"step_seconds"})


@pytest.fixture(autouse=True)
def small_parcels(monkeypatch):
    monkeypatch.setattr(packing, "PARCEL_SAMPLES", 32)


@pytest.fixture
def computed(monkeypatch):
    """Grows by one for each sample that passes through the front."""
    rows, output = [], Front.output
    monkeypatch.setattr(Front, "output", lambda self, row: rows.append(1) or output(self, row))
    return rows


@pytest.mark.parametrize("task", ["Fronted", "Weighted"])
def test_the_helper_makes_the_update_and_scores_of_the_device_alone(tmp_path, task):
    job = Split(tmp_path, task)
    trained, scored = job.alone("train"), job.alone("score", kind="evaluate")
    listed = job.pack().parcels
    shutil.rmtree(tmp_path / "data")
    assert trained.evaluation.samples == 40 and trained.label_check
    work = job.helped("helped", listed, interval=5)
    assert figures(cut_after(job, work, 5)) == figures(trained)
    step, resumed = resume(work)
    assert (step, figures(resumed)) == (5, figures(trained))
    assert figures(result_of(job.helped("scoring", listed, kind="evaluate"))) == figures(scored)


def test_a_helper_holds_the_outputs_of_one_attempt_at_a_time(tmp_path, request):
    job = Split(tmp_path)
    listed = job.pack().parcels
    gc.disable()
    request.addfinalizer(gc.enable)
    for name in ("first", "second"):
        result_of(job.helped(name, listed, kind="evaluate"))
    held = [found for found in gc.get_objects() if type(found) is unpacking._Outputs]
    assert len({id(outputs.parcel) for outputs in held}) <= 1


def test_only_new_and_lost_samples_are_packed_again(tmp_path, computed):
    job = Split(tmp_path)
    *first, _ = job.pack().parcels
    computed.clear()
    assert job.pack().parcels[:-1] == first
    to_find_the_front = len(computed)
    next((tmp_path / "data").iterdir()).unlink()
    write_samples(tmp_path / "data", 7, seed=0, start=50)
    *later, _ = job.pack().parcels
    assert len(computed) == 2 * to_find_the_front + 7 and len(set(later) - set(first)) == 1
    (job.parcels / first[0]).write_bytes(b"damaged")
    listed = job.pack().parcels
    assert set(later) - set(listed) == {first[0]}
    assert {path.name[:64] for path in job.parcels.iterdir()} == {*listed, PACKING_LIST}
    assert figures(result_of(job.helped("helped", listed))) == figures(job.alone("alone"))


def test_parcels_of_data_that_trickles_in_stay_few(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "MOST_PARCELS", 8)
    job = Split(tmp_path)
    for number in range(50, 55):
        write_samples(tmp_path / "data", 1, seed=0, start=number)
        assert len(job.pack().parcels) <= 5
    write_samples(tmp_path / "data", 50, seed=0, start=60)
    assert job.pack() == PackingList(unsplit="too_large")
    assert [path.name for path in job.parcels.iterdir()] == [PACKING_LIST]


@pytest.mark.parametrize(
    "task", ["Unfixed", "Scaling", "Reconstructing", "FittedToData", "Collating", "Stepping"]
)
def test_a_task_that_needs_its_inputs_is_not_split(tmp_path, task):
    assert Split(tmp_path, task).pack() == PackingList(unsplit="no_front")


def test_data_that_is_one_file_is_seen_to_change(tmp_path):
    (data := tmp_path / "readings.csv").write_text("1\n")
    before = parcels.digest_of_listing(data, "")
    data.write_text("1\n2\n")
    assert parcels.digest_of_listing(data, "") != before


def test_only_the_helper_opens_a_parcel_and_only_the_one_that_was_signed(tmp_path):
    job = Split(tmp_path)
    listed = job.pack().parcels
    with pytest.raises(BadBlobError, match="another helper"):
        parcels.read(job.parcels / listed[0], WEAK)
    shutil.copy(job.parcels / listed[1], job.parcels / listed[0])
    assert run(job.helped("helped", listed))[-1].error == "damaged_spool"
    assert not (job.parcels / listed[0]).exists()


def test_work_that_was_passed_on_begins_anew_only_if_fresh_orders_have_it(tmp_path):
    work, device = Split(tmp_path).work("work").assignment, MagicMock()
    device.name, device.identity.sealing_secret = "pi", WEAK.hex()
    splitting, orders = Splitting(device), MagicMock(splits={"pi": ["job"]})
    runner = splitting.runner_for(work, orders, None)
    assert all(splitting.runner_for(work, orders, runner) is runner for _ in range(2))
    runner.passed_on = True
    assert splitting.runner_for(work, orders, runner) is runner
    assert splitting.runner_for(work, orders, runner) is not runner


def test_a_signature_covers_the_work_and_the_terms(tmp_path):
    work = Split(tmp_path).helped("helped", ["1" * 64]).assignment
    handover, key = parcels.signed(work.handover, work, WEAK), device_key(WEAK)
    replanned = work.model_copy(update={"seconds_left": 1, "handover": handover})
    assert parcels.is_signed(handover.model_copy(update={"wanted": "1" * 64}), replanned, key)
    assert not parcels.is_signed(handover, work, device_key(SECRET))
    for change in ({"parcels": ["2" * 64]}, {"min_samples": 1}, {"device": "other"}):
        assert not parcels.is_signed(handover.model_copy(update=change), work, key)
    recipe = work.recipe.model_copy(update={"batch_size": 1})
    for change in ({"id": "other"}, {"kind": "evaluate"}, {"model": "2" * 64}, {"recipe": recipe}):
        assert not parcels.is_signed(handover, work.model_copy(update=change), key)
