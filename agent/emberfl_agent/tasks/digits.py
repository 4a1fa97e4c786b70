"""Handwritten digits of 8x8 pixels, small enough to learn in seconds."""

from collections import OrderedDict

from torch import nn

from emberfl_agent.tasks.idx_classifier import CLASSES, IdxClassifier


class Digits(IdxClassifier):
    name = "digits"
    side, mean, deviation = 8, 0.3, 0.38

    def model(self) -> nn.Module:
        layers = OrderedDict(
            flatten=nn.Flatten(),
            fc1=nn.Linear(8 * 8, 128),
            relu=nn.ReLU(),
            fc2=nn.Linear(128, CLASSES),
        )
        return nn.Sequential(layers)
