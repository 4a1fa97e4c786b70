"""Tasks with the loops that people bring."""

import torch
from torch import nn

from emberfl_agent import Task


class Line(Task):
    """DATA/count, if it exists, says how many samples there are. One in ten is rare."""

    name = "line"

    def model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def dataset(self, data_dir):
        count = int((data_dir / "count").read_text()) if (data_dir / "count").exists() else 50
        return [torch.tensor([n / 50, n % 10 == 0, n % 3 / 3]) for n in range(count)]

    def loss(self, model, batch):
        return (model(batch)[:, 0] - batch.sum(1)).square().mean()


class Balanced(Line):
    def sample_weights(self, dataset):
        rare = torch.stack(dataset)[:, 1].long()
        return 1 / rare.bincount()[rare]


class BalancedByName(Balanced):
    def dataset(self, data_dir):
        return super().dataset(data_dir)[::-1]  # New samples come first.

    def sample_ids(self, dataset):
        return [f"{sample[0]:.2f}" for sample in dataset]


class QuasiNewton(Line):
    def optimizer(self, model):
        return torch.optim.LBFGS(model.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    def train_step(self, model, batch, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := self.loss(model, batch)).backward()
            return loss

        return optimizer.step(closure)


class TwoPaces(Line):
    """One optimizer steps at each call, and the other gathers gradients over four."""

    calls = 0

    def optimizer(self, model):
        return torch.optim.Adam(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1)

    def scheduler(self, optimizer, steps):
        return [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer[0], steps)]

    def train_step(self, model, batch, optimizer):
        (loss := self.loss(model, batch)).backward()
        optimizer[0].step()
        self.calls += 1
        if self.calls % 4 == 0:
            optimizer[1].step()
        return loss.item()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Scaled(Line):
    def __init__(self):
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, growth_interval=3)

    def train_step(self, model, batch, optimizer):
        optimizer.zero_grad()
        loss = self.loss(model, batch)
        self.scaler.scale(loss).backward()
        self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def state_dict(self):
        return self.scaler.state_dict()

    def load_state_dict(self, state):
        self.scaler.load_state_dict(state)


class Fading(Line):
    def __init__(self):
        self.learning_rate *= 1 - (self.context.round - 1) / self.context.rounds


class WithEverything(Balanced, Fading):
    local_tensors = ("2.*",)

    def describe_data(self, dataset):
        return {"x": [float(sample[0]) for sample in dataset]}

    def train_step(self, model, batch, optimizer):
        return super().train_step(model, batch - self.context.statistics["x"].mean, optimizer)


class Misdeclared(Line):
    def train_step(self, batch):
        raise NotImplementedError


class Widening(Line):
    def model(self):
        return nn.Linear(3, self.context.round + 1)


class ForgetsItsHead(Line):
    """What it loses in a cut reaches only the local tensors."""

    local_tensors = ("own",)
    calls = 0

    def model(self):
        (model := super().model()).register_buffer("own", torch.zeros(()))
        return model

    def loss(self, model, batch):
        self.calls += 1
        model.own += self.calls
        return super().loss(model, batch)


class NoSuchHead(Line):
    local_tensors = ("head.*",)


class DescribesSums(Line):
    def describe_data(self, dataset):
        return {"mean": 0.5}
