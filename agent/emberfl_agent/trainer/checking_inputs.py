"""For `check-task`: are the inputs as fixed as the task says?"""

from typing import Any

from emberfl_agent.trainer import hooks
from emberfl_agent.trainer.fingerprints import digest
from emberfl_agent.trainer.loop import StepLoop
from emberfl_agent.trainer.samples import first_samples
from emberfl_agent.trainer.seeding import draws, seed_everything
from emberfl_agent.trainer.steps import step_for
from emberfl_shared.tensors import Array

TRIES = 8  # An augmentation may leave some batches as they are.


def unfixed(loop: StepLoop) -> str | None:
    """What belies the claim. It takes steps of its own, and then puts the learner back."""
    learner, recipe = loop.learner, loop.recipe
    if not hooks.has_fixed_inputs(learner.task):
        return None

    def read(attempt: int) -> tuple[list[Any], bool]:
        seed_everything("fixed", attempt)
        before = draws()
        return first_samples(loop.batches.dataset, recipe.batch_size), draws() != before

    reads = {(digest(samples), drew) for samples, drew in map(read, range(TRIES))}
    if len(reads) > 1:
        return "the data set gives another sample each time that it is read"
    if reads.pop()[1]:
        return "reading a sample draws random numbers"
    if (cache := learner.front) is None or not cache.names:
        return None
    arrays: dict[str, Array] = {}
    before, inputs = learner.capture(arrays), set()
    step = step_for(learner.task, learner.model, learner.batch_of, recipe, TRIES)
    for attempt in range(TRIES):
        cache.seen = set()
        step.take(read(attempt)[0], attempt + 1)
        inputs.add(frozenset(cache.seen))
        learner.restore(before, arrays)
    if len(inputs) > 1:
        return "collate(), loss(), train_step() or the model changes a sample before the front"
    return None
