"""Ways to give a job a first model that its devices have to download."""

import os

import numpy as np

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
