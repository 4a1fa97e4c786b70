"""Reports on the device's data. No model exists yet."""

from emberfl_agent.trainer import describing
from emberfl_agent.trainer.attempt import Attempt
from emberfl_agent.trainer.loading import context_of, load_task, make_task
from emberfl_agent.trainer.seeding import seed_everything, seed_for_data
from emberfl_shared.wire.protocol import Result


def run(attempt: Attempt) -> Result:
    work, recipe = attempt.work, attempt.recipe
    attempt.require_data_folder()
    seed_everything(recipe.seed, "task")
    context = context_of(attempt.assignment, work.device)
    task = make_task(load_task(work.source.task), recipe, context=context)
    seed_for_data(recipe.seed, work.device)
    tick = attempt.control.raise_if_stopped
    return Result(report=describing.report_of(task, work.source.data, work.min_samples, tick))
