"""Runs the agent's own step loop for a virtual device.

A resume is exact, so a device's steps are run once, however often it was cut.
"""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from emberfl_agent.task import Dataset
from emberfl_agent.trainer import describing, weights
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loading import load_task, make_task
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.private import planning
from emberfl_agent.trainer.private.private_loop import PrivateLoop
from emberfl_agent.trainer.scoring.evaluation import check_labels, evaluate
from emberfl_agent.trainer.seeding import seed_everything, seed_for_data
from emberfl_agent.trainer_messages import MIN_SAMPLES
from emberfl_aggregator.decisions import first_model, labels
from emberfl_aggregator.decisions.kinds import describe
from emberfl_aggregator.decisions.merging import screening
from emberfl_aggregator.decisions.merging.summary import Summariser
from emberfl_shared import class_rows
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.privacy_budget import Account
from emberfl_shared.statistics import model_notes, pooling
from emberfl_shared.system.commands import needs_extra
from emberfl_shared.tensors import Tensors, from_safetensors, to_safetensors
from emberfl_shared.updates.pipeline import UpdatePipeline
from emberfl_shared.wire.layout import Layout, averaged, distinct, kept, local
from emberfl_shared.wire.protocol import Evaluation
from emberfl_shared.wire.statistics import Statistics
from emberfl_simulator.training import device_data
from emberfl_simulator.training.calls import First, Setup, Trained, Work
from emberfl_simulator.training.device_data import new_learner

torch.set_num_threads(1)  # The pool spreads the work, and results must not depend on its size.


def statistics(setup: Setup) -> Statistics:
    """Those that the initial weights bring, or else those of the job's first round."""
    job, notes = setup.job, _notes(setup.job)
    if notes and notes.statistics and job.statistics != "afresh":
        return notes.statistics
    if not job.statistics:
        return {}
    if job.privacy.epsilon:
        raise EmberError("under epsilon no statistics can be gathered, as they are not noised")
    reports = {}
    for folder in device_data.folders(setup.training):
        seed_everything(job.seed, "task")
        context = device_data.context_of(setup, folder.name, 1)
        task = make_task(load_task(setup.source), job.recipe(), context=context)
        seed_for_data(job.seed, folder.name)
        reports[folder.name] = describing.report_of(task, folder, MIN_SAMPLES)
    stored = describe.outcome(job, pooling.add(reports.values()), reports).job_fields["statistics"]
    return TypeAdapter(Statistics).validate_python(stored)


def first(setup: Setup) -> First:
    layout, whole, builds_frozen = _first(setup)
    return First(layout, {name: whole[name] for name in averaged(layout)}, builds_frozen)


def sample_counts(setup: Setup, devices: list[str]) -> list[int]:
    return [
        len(device_data.training_data(setup, new_learner(setup, name).task, index, name))
        for index, name in enumerate(devices)
    ]


def train(setup: Setup, work: Work) -> Trained | None:
    """None if training diverged."""
    learner = new_learner(setup, work.device, work.number)
    learner.begin(whole := _first(setup)[1] | work.base)
    dataset = device_data.data_for(setup, learner.task, work)
    loop, account = _new_loop(setup, learner, work, whole, dataset)
    label_check = _check(setup, learner, work, dataset) if setup.job.quarantines else None
    layout, base = learner.layout, loop.base
    try:
        while not loop.finished:
            loop.step()
        pipeline = UpdatePipeline(loop.recipe, layout, base)
        tensors, of_steps, sent_bytes = pipeline.as_received(loop.update(), work.of_steps)
    except WorkError as error:
        if error.kind != "diverged":
            raise
        return None
    summariser = Summariser(layout, base)
    if screening.fault_in_tensors(summariser.watch(tensors.items()), base):
        return None
    return Trained(
        content=to_safetensors(tensors),
        summary=summariser.summary(),
        samples=loop.batches.pins.count,
        loss=loop.mean_loss,
        check=label_check,
        local=weights.read_weights(learner.model, local(layout)),
        account=account,
        of_steps=of_steps,
        sent_bytes=sent_bytes,
    )


def check(setup: Setup, work: Work) -> labels.Check | None:
    learner = new_learner(setup, work.device, work.number)
    dataset = device_data.data_for(setup, learner.task, work)
    learner.load(_first(setup)[1] | work.base)
    return _check(setup, learner, work, dataset)


def score(setup: Setup, folder: Path, work: Work, at_most: int | None) -> Evaluation | None:
    learner = new_learner(setup, work.device, work.number)
    seed_for_data(setup.job.seed, folder.name)
    learner.task.dataset(folder)  # It may set the task up, as it does on a device.
    learner.load(_first(setup)[1] | work.base)
    return _score(setup, learner, folder, work, at_most)


@lru_cache(maxsize=4)
def _first(setup: Setup) -> tuple[Layout, Tensors, bool]:
    """With whether its frozen tensors are those that the task builds."""
    learner, job = new_learner(setup), setup.job
    layout = learner.layout
    initial = (
        from_safetensors(Path(job.initial_weights).read_bytes()) if job.initial_weights else {}
    )
    initial = first_model.without(initial, job.reinitialize)
    seeded = weights.read_weights(learner.model, distinct(layout))
    before = None
    if notes := _notes(job):
        before = class_rows.names_in(notes.task, notes.params, notes.model_dump()["statistics"])
    after = class_rows.names_in(job.task, job.params, setup.model_dump()["statistics"])
    whole = first_model.combine(layout, seeded, initial, before, after)
    return layout, whole, all(np.array_equal(seeded[name], whole[name]) for name in kept(layout))


def _new_loop(
    setup: Setup, learner: Learner, work: Work, whole: Tensors, dataset: Dataset
) -> tuple[StepLoop, Account | None]:
    job, recipe = setup.job, setup.job.recipe()
    given = (learner, recipe, work.device, work.number, whole, dataset)
    if work.budgeted is None:
        return StepLoop(*given), None
    account, turns, left = work.budgeted.account, work.budgeted.turns, job.rounds - work.number + 1
    with needs_extra("dp"):
        charge = planning.next_charge(account, recipe, len(dataset), turns, left)
    if charge is None:
        raise EmberError(f"no noise lets {work.device} train within epsilon {job.privacy.epsilon}")
    # A device's secret would make a run differ each time. Nothing is released here.
    secret = hashlib.sha256(f"{job.seed}/{work.device}/{work.number}".encode()).digest()
    return PrivateLoop(*given, secret=secret, charge=charge), planning.charged(account, charge)


def _notes(job: JobSpec) -> model_notes.ModelNotes | None:
    if not job.initial_weights:
        return None
    with Path(job.initial_weights).open("rb") as file:
        return model_notes.read(file)


def _check(setup: Setup, learner: Learner, work: Work, dataset: Dataset) -> labels.Check | None:
    if local(learner.layout):  # They learn the device's own labels, right or wrong.
        return None
    job, key = setup.job, (setup.job.seed, work.device, work.number, "labels")
    training = check_labels(learner, dataset, job.recipe(), labels.CHECKED_SAMPLES, key)
    if not training:
        return None
    scored = None
    if setup.training.split == "folders" and job.evaluation_samples:
        folder = setup.training.data / work.device
        scored = _score(setup, learner, folder, work, job.evaluation_samples)
    return labels.Check(training=training, validation=scored and scored.confusion)


def _score(
    setup: Setup, learner: Learner, folder: Path, work: Work, at_most: int | None
) -> Evaluation | None:
    seed_for_data(setup.job.seed, folder.name)
    dataset = learner.task.validation_dataset(folder)
    if dataset is None or not len(dataset):
        return None
    if local(learner.layout) and setup.training.split != "folders":
        dataset = device_data.own_test_data(setup, dataset, work.index)
    return evaluate(learner, dataset, setup.job.recipe(), at_most)
