"""MNIST on a network of 25,000 parameters, which makes sweeps of many runs affordable."""

from torch import nn

from emberfl_agent.tasks.mnist import Mnist


class SmallMnist(Mnist):
    name = "small-mnist"

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), nn.ReLU(), nn.Linear(32, 10))
