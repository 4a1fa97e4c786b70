"""`emberfl-agent check-task`: does a task give the same update when its trainer is killed?

There are three runs, each in a new process: one straight through, one that is killed, and one that
resumes it. The first two show whether the task repeats at all, the last two what a cut loses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import click
import numpy as np
from humanize import naturalsize

from emberfl_agent.commands import hook_checks
from emberfl_agent.commands.findings import Finding, failure, listed
from emberfl_agent.commands.resource_checks import (
    FreeMemory,
    judge_concerns,
    judge_memory,
    judge_processor,
)
from emberfl_agent.commands.trial_run import TrialRun, TrialRunError, result_of, trial_run
from emberfl_agent.trainer_messages import (
    GENERATOR_MARK,
    Accelerator,
    Inspected,
    Observed,
    Placed,
    Report,
    Saved,
    TaskSource,
    Watch,
)
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.tensors import Tensors, raw_bytes
from emberfl_shared.wire.conditions import AS_EXPECTED
from emberfl_shared.wire.evaluation import REASONS, Evaluation

Run = dict[int, Observed]  # by step
USE_GLOBAL_GENERATORS = (
    "Draw from the global generators of torch, random or numpy.random, which are seeded each step."
)


@dataclass(frozen=True)
class Cost:
    step_seconds: float | None = None
    checkpoint_bytes: int | None = None
    memory_bytes: int | None = None


async def check_task(
    source: TaskSource, job: JobSpec, threads: int | None, on: Accelerator, *, guessed: bool = False
) -> tuple[list[Finding], Cost]:
    """A job that is `guessed` has statistics if the task describes its data."""
    async with trial_run(source, job, threads, on) as trial:
        try:
            task = await trial.inspect()
        except TrialRunError as error:
            return [failure("training", error.kind, error.detail)], Cost()
        if guessed and task.hooks.get("describe_data"):
            trial.job = job.model_copy(update={"statistics": True})
        before = [*hook_checks.misdeclared(task), *await hook_checks.describe(trial, task)]
        if any(finding.status == "failed" for finding in before):
            return before, Cost()
        findings, cost = await _check(trial, task)
        return [*before, *findings], cost


async def _check(trial: TrialRun, task: Inspected) -> tuple[list[Finding], Cost]:
    steps = trial.job.steps
    watch, memory, gpu = Watch(cut_step=steps // 2), FreeMemory.now(), trial.supervisor.gpu
    try:
        await trial.initialize()
        click.echo(f"Training {steps} steps straight through.", err=True)
        straight = await trial.train("straight", watch)
        first = result_of(straight)
        if first.concerns.inexact or gpu.processor != "gpu":  # Runs compare only if they repeat.
            trial.accelerator = "cpu"
            if any(isinstance(r, Placed) and r.processor == "gpu" for r in straight):
                click.echo("Again on the CPU.", err=True)
                straight = await trial.train("on-cpu", watch)
        unbroken = trial.tensors(result_of(straight))
        await trial.supervisor.close()
        click.echo(f"Again, with a SIGKILL after saving step {watch.cut_step}.", err=True)
        killed = await trial.train("cut", watch.model_copy(update={"await_kill": True}))
        resumed = await trial.train("cut", watch)
    except TrialRunError as error:
        return [failure("training", error.kind, error.detail)], Cost()
    update = compare_updates(unbroken, trial.tensors(result_of(resumed)))
    runs = _observed(straight), _observed(killed), _observed(resumed)
    findings = [update, *diagnose(*runs, watch.cut_step, exact=update.status == "ok")]
    findings += hook_checks.fixed_inputs(runs[0][max(runs[0])])
    findings += await hook_checks.in_training(trial, task)
    findings += [*judge_concerns(first.concerns), *judge_scores(first.evaluation)]
    if gpu.processor and gpu.processor not in AS_EXPECTED:
        findings.append(judge_processor("gpu", gpu.processor, gpu.detail))
    findings.append(judge_memory("memory", trial.peak_memory, memory))
    size = next(r.upload_bytes for r in reversed(killed) if isinstance(r, Saved))
    seconds = first.step_seconds
    cost = f"a step takes {seconds:.3g} s, and a checkpoint {naturalsize(size)}"
    return [*findings, Finding("cost", "ok", cost)], Cost(seconds, size, trial.peak_memory or None)


def compare_updates(straight: Tensors, resumed: Tensors) -> Finding:
    gaps = {
        name: np.abs(array.astype(complex) - resumed[name].astype(complex)).max()
        for name, array in straight.items()
        if raw_bytes(array) != raw_bytes(resumed[name])
    }
    if not gaps:
        return Finding("update", "ok", f"all {len(straight)} tensors are the same after the kill")
    worst = [f"{name} (by {gaps[name]:.2g})" for name in sorted(gaps, key=lambda n: -gaps[n])]
    detail = f"{len(gaps)} of {len(straight)} tensors differ after the kill: {listed(worst)}"
    return Finding("update", "failed", detail)


def diagnose(straight: Run, killed: Run, resumed: Run, cut: int, *, exact: bool) -> list[Finding]:
    if cut not in resumed or not resumed[cut].state or 0 in resumed:
        detail = "the checkpoint could not be restored, for the reason logged above"
        remedy = "Make load_state_dict() accept what state_dict() returns."
        return [Finding("state", "failed", detail, remedy)]
    findings = [*_unrepeatable(straight, killed), *_lost_state(killed, resumed, cut, exact)]
    if findings or exact:
        return findings
    detail = "something is lost that is no attribute of the task, its model or its data set"
    if step := _first_difference(straight, resumed, lambda seen: seen.loss):
        detail += f"; the loss first differs at step {step}"
    remedy = (
        "Look for state in a closure, an iterator or a gradient, for what an optimizer or "
        "scheduler leaves out of its state_dict(), and for randomness late in the round."
    )
    return [Finding("state", "failed", detail, remedy)]


def judge_scores(evaluation: Evaluation | None) -> Iterator[Finding]:
    if evaluation is None:
        return
    for reason in sorted(set(evaluation.withheld.values())):
        names = [name for name, why in evaluation.withheld.items() if why == reason]
        # An untrained model may give NaN, or miss a case, where a trained one does not.
        may_pass = reason in ("not_finite", "partial", "too_many_cells", "too_many_classes")
        detail = f"no figure would be shown for {listed(names)}: {REASONS[reason]}"
        yield Finding("scores", "warning" if may_pass else "failed", detail)
    readings = {
        "classes": evaluation.confusion,
        "scores against 0/1 labels": evaluation.label_scores,
        "numbers": evaluation.errors,
    }
    parts = [f"predictions() gives {kind}" for kind, sums in readings.items() if sums][:1]
    if evaluation.metrics:
        parts.append(f"means over samples: {listed(list(evaluation.metrics))}")
    if parts:
        yield Finding("scores", "ok", f"on {evaluation.samples} samples, {'; '.join(parts)}")


def _unrepeatable(one: Run, other: Run) -> Iterator[Finding]:
    data_step = _first_difference(one, other, lambda seen: seen.samples)
    loss_step = _first_difference(one, other, lambda seen: seen.loss)
    unlike = _differing(one[0], other[0])
    generators = [name for name in unlike if one[0].state.get(name, "").startswith(GENERATOR_MARK)]
    if data_step and not any(seen.rereads_differ for seen in one.values()):
        suspects = [name for name in unlike if name.startswith("dataset.")]
        yield Finding(
            "data order",
            "failed",
            f"step {data_step} gets other samples in another run{_aside(suspects)}",
            "Sort the samples or define sample_ids(). A set's order and an unseeded shuffle change "
            "from run to run, as may sample_weights(). Run this check on data that is not growing.",
        )
    elif step := data_step or loss_step:
        where = "reading a sample" if data_step else "collate(), loss(), train_step() or the model"
        detail = f"two unbroken runs part at step {step}: {where} uses unseeded randomness"
        yield Finding(
            "randomness", "failed", detail + _aside(generators or unlike), USE_GLOBAL_GENERATORS
        )


def _lost_state(killed: Run, resumed: Run, cut: int, exact: bool) -> Iterator[Finding]:
    changed = set(_differing(killed[0], killed[cut]))
    for name in _differing(killed[cut], resumed[cut]):
        if name in changed:
            is_generator = killed[cut].state.get(name, "").startswith(GENERATOR_MARK)
            detail = f"{name} changes during training and is not restored from a checkpoint"
            yield Finding(
                "state",
                "warning" if exact else "failed",
                detail + ", though it did not affect these steps" * exact,
                USE_GLOBAL_GENERATORS if is_generator else _how_to_keep(name),
            )


def _how_to_keep(name: str) -> str:
    if name.startswith("model."):
        return "Make it a buffer, with register_buffer()."
    return "Return it from the task's state_dict(), and set it in load_state_dict()."


def _observed(reports: list[Report]) -> Run:
    return {report.step: report for report in reports if isinstance(report, Observed)}


def _first_difference(one: Run, other: Run, aspect: Callable[[Observed], object]) -> int | None:
    shared = sorted(one.keys() & other.keys())[1:]  # A run's first report comes before any step.
    return next((step for step in shared if aspect(one[step]) != aspect(other[step])), None)


def _differing(one: Observed, other: Observed) -> list[str]:
    return sorted({name for name, _ in one.state.items() ^ other.state.items()})


def _aside(names: list[str]) -> str:
    return f"; different from the start: {listed(names)}" if names else ""
