"""FedProx, against sums done by hand."""

import pytest
import torch
from torch import nn

from emberfl_agent import Task
from emberfl_agent.trainer.loop import Learner, StepLoop
from emberfl_agent.trainer.weights import read_weights
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import validate


class Slope(Task):
    """Both weights start at 1. The gradient of w is always 2; that of `once` is 2, then absent."""

    name = "slope"

    def model(self):
        return nn.ParameterDict({name: nn.Parameter(torch.ones(())) for name in ("w", "once")})

    def dataset(self, data_dir):
        return [0]

    def loss(self, model, batch):
        return 2 * model["w"] + (2 * model["once"] if model["w"] == 1 else 0)


class SlopeWithMomentum(Slope):
    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.learning_rate, momentum=0.5)


def new_loop(task_class, mu):
    recipe = JobSpec(name="j", task="slope", steps=3, proximal_mu=mu).recipe()
    learner = Learner(task_class(learning_rate=0.25), seed=0)
    base = {name: a.copy() for name, a in read_weights(learner.model, learner.layout).items()}
    return StepLoop(learner, recipe, "pi", 1, base, [0])


@pytest.mark.parametrize("cut_after", [0, 1, 2])
@pytest.mark.parametrize(
    ("task_class", "mu", "w", "once"),
    [
        (Slope, 0, -0.5, 0.5),
        # Gradients of w: 2, 2 + 2 * (0.5 - 1) = 1, 2 + 2 * (0.25 - 1) = 0.5. Of once: 2, -1, -0.5.
        (Slope, 2, 0.125, 0.875),
        # Velocities of w: 2, 1 + 1 = 2, 1 + 0 = 1. Of once: 2, 1 - 1 = 0, 0 - 1 = -1.
        (SlopeWithMomentum, 2, -0.25, 0.75),
    ],
)
def test_steps_are_pulled_to_the_rounds_model_also_after_a_cut(task_class, mu, w, once, cut_after):
    first, resumed = new_loop(task_class, mu), new_loop(task_class, mu)
    for _ in range(cut_after):
        first.step()
    resumed.restore(first.snapshot())
    while not resumed.finished:
        resumed.step()
    assert {name: p.item() for name, p in resumed.learner.model.items()} == {"w": w, "once": once}


def test_a_negative_mu_is_refused():
    with pytest.raises(EmberError, match="proximal_mu"):
        validate(JobSpec, {"name": "j", "task": "t", "proximal_mu": -0.1})
