"""Ways to give a job a first model that its devices have to download."""

import os

import numpy as np
import torch

from emberfl_shared.tensors import to_safetensors
from tests.support.samples import CLASSES
from tests.support.tasks import Tiny


def one_given_bias(folder):
    """For `initial_weights`: the rest of `Tiny` still comes from a device, but no seed gives it."""
    path = folder / "bias.safetensors"
    path.write_bytes(to_safetensors({"2.bias": np.zeros(CLASSES, np.float32)}))
    return str(path)


class Unseeded(Tiny):
    """It builds another model each time."""

    def model(self):
        model = super().model()
        model[2].bias.data[0] = int.from_bytes(os.urandom(3), "big") / 2**24
        return model


class Flushing(Tiny):
    """Its processor takes denormal values for zero, and a dead unit holds some."""

    def model(self):
        torch.set_flush_denormal(True)
        model = super().model()
        model[0].weight.data[0].view(torch.int32).fill_(1)
        model[0].bias.data[0] = -100
        return model
