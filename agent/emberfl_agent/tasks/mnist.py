"""Handwritten digits of 28x28 pixels, with the CNN of Kim & Lee (2024)."""

from collections import OrderedDict

import torch
from torch import nn

from emberfl_agent.tasks.idx_classifier import CLASSES, IdxClassifier


class Mnist(IdxClassifier):
    name = "mnist"
    side, mean, deviation = 28, 0.1307, 0.3081

    def model(self) -> nn.Module:
        # Pooling before ReLU gives the same values as after it, for a quarter of the work.
        layers = OrderedDict(
            conv1=nn.Conv2d(1, 32, 5, padding=2),
            pool1=nn.MaxPool2d(2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(32, 64, 5, padding=2),
            pool2=nn.MaxPool2d(2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            fc1=nn.Linear(64 * 7 * 7, 512),
            relu3=nn.ReLU(),
            fc2=nn.Linear(512, CLASSES),
        )
        model = nn.Sequential(layers)
        # From torch's default to LeCun's variance, 1 / fan-in, at which SGD gets going sooner.
        for name in ("conv1", "conv2", "fc1", "fc2"):
            model.get_parameter(f"{name}.weight").detach().mul_(3**0.5)
        # A CPU convolves and pools faster in this layout.
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return model
