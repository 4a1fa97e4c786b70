from hypothesis import given
from hypothesis import strategies as st

from emberfl_agent.trainer.samples import Batches
from emberfl_shared.job_spec import JobSpec


class Numbers:
    """Both the task and its data set, which lists files that do not exist."""

    fixed_inputs = False

    def __init__(self, missing):
        self.missing = missing

    def sample_ids(self, _):
        return None

    def __len__(self):
        return 30

    def __getitem__(self, position):
        if position in self.missing:
            raise FileNotFoundError
        return position


@given(st.sets(st.integers(0, 29), max_size=29), st.integers(0, 11))
def test_files_that_are_listed_but_missing_do_not_make_a_resume_differ(missing, cut):
    numbers, recipe = Numbers(missing), JobSpec(name="j", task="t", batch_size=8).recipe()
    unbroken = Batches(numbers, numbers, recipe, ("key",), None)
    batches = [unbroken.at(step) for step in range(12)]
    resumed = Batches(numbers, numbers, recipe, ("key",), unbroken.pins)
    assert [resumed.at(step) for step in range(cut, 12)] == batches[cut:]
    assert all(len(set(batch) - missing) == min(8, 30 - len(missing)) for batch in batches)
