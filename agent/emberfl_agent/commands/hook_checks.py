"""What `check-task` says of the hooks that a task need not have."""

from collections.abc import Iterator

from emberfl_agent.commands.findings import Finding, failure, listed
from emberfl_agent.commands.trial_run import TrialRun, TrialRunError
from emberfl_agent.trainer_messages import Inspected, Observed

_ARGUMENTS = {
    "describe_data": "self, dataset",
    "sample_weights": "self, dataset",
    "train_step": "self, model, batch, optimizer",
}


def misdeclared(task: Inspected) -> Iterator[Finding]:
    for hook in (hook for hook, is_called in task.hooks.items() if not is_called):
        detail = f"the agent never calls this {hook}(), which takes other arguments than the hook"
        remedy = f"If it is meant as the hook, make it {hook}({_ARGUMENTS[hook]})."
        yield Finding(hook, "warning", detail, remedy)


async def describe(trial: TrialRun, task: Inspected) -> list[Finding]:
    if not (task.hooks.get("describe_data") or trial.job.statistics):
        return []
    try:
        statistics = await trial.describe()
    except TrialRunError as error:
        return [failure("describe_data", error.kind, error.detail)]
    detail = f"statistics of {listed(list(statistics))}" if statistics else "it describes nothing"
    return [Finding("describe_data", "ok" if statistics else "warning", detail)]


def fixed_inputs(last: Observed) -> Iterator[Finding]:
    if last.unfixed:
        remedy = "Set fixed_inputs = False, or take out the augmentation."
        yield Finding("fixed_inputs", "failed", f"they are not fixed: {last.unfixed}", remedy)
    elif last.front:
        detail = f"the frozen front's outputs are cached, from {last.front[0]} to {last.front[-1]}"
        yield Finding("fixed_inputs", "ok", detail)


async def in_training(trial: TrialRun, task: Inspected) -> list[Finding]:
    """After the runs, in which a fault of any of these would have shown."""
    findings = []
    if used := [hook for hook in ("sample_weights", "train_step") if task.hooks.get(hook)]:
        findings.append(Finding("hooks", "ok", f"the steps ran with {listed(used)}"))
    if trial.local_names:
        detail = f"these stay on the device: {listed(trial.local_names)}"
        findings.append(Finding("local_tensors", "ok", detail))
    if "task.context" in task.needs:
        findings.append(await _in_the_last_round(trial))
    return findings


async def _in_the_last_round(trial: TrialRun) -> Finding:
    where = f"in round {trial.job.rounds} of {trial.job.rounds}, under another device's name"
    try:
        await trial.train_last_round()
    except TrialRunError as error:
        if error.kind != "model_mismatch":
            return failure("context", error.kind, f"{where}: {error.detail}")
        remedy = "Let model() depend on neither self.context.round nor self.context.device."
        return Finding("context", "failed", f"{where}: {error.detail}", remedy, error.kind)
    return Finding("context", "ok", f"it also trains {where}")
