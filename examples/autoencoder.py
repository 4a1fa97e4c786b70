"""Learns what a machine's sensors normally read, from logs that are still being written.

DATA holds CSV files of readings with a header, one column for each sensor. A window that the model
rebuilds badly is an anomaly. docs/own-loop.md explains it.
"""

import math

import numpy as np
import torch
from torch import nn

from emberfl_agent import Task

WINDOW = 16  # readings


def read_log(path, sensors):
    header, *lines = path.read_text().split("\n")[:-1] or [""]  # The last may be half written.
    if not lines:
        return np.empty((0, len(sensors)))
    columns = [header.split(",").index(sensor) for sensor in sensors]
    return np.loadtxt(lines, delimiter=",", usecols=columns, ndmin=2)


class Windows:
    """Every fifth window of a log is held out. A window keeps its name as the log grows."""

    def __init__(self, folder, sensors, held_out):
        self.names, self.windows = [], []
        for path in sorted(folder.glob("*.csv")):
            readings = read_log(path, sensors)
            for number in range(len(readings) // WINDOW):
                if (number % 5 == 4) == held_out:
                    self.names.append(f"{path.name}:{number}")
                    self.windows.append(readings[number * WINDOW :][:WINDOW])

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, position):
        return self.windows[position]


class Autoencoder(Task):
    name = "autoencoder"

    def model(self):
        width = WINDOW * len(self.params["sensors"])
        encoder = [nn.Flatten(), nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, 8)]
        decoder = [nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, width), nn.Unflatten(1, (WINDOW, -1))]
        return nn.Sequential(*encoder, *decoder)

    def optimizer(self, model):
        done = (self.context.round - 1) / self.context.rounds
        rate = self.learning_rate * (1 + math.cos(math.pi * done)) / 2
        return torch.optim.Adam(model.parameters(), lr=rate)

    def dataset(self, data_dir):
        return Windows(data_dir, self.params["sensors"], held_out=False)

    def validation_dataset(self, data_dir):
        return Windows(data_dir, self.params["sensors"], held_out=True)

    def sample_ids(self, dataset):
        return dataset.names

    def describe_data(self, dataset):
        return {"readings": np.array([window[0] for window in dataset.windows])}

    def collate(self, samples):
        fleet = self.context.statistics["readings"]
        spread = np.where(np.array(fleet.std) > 0, fleet.std, 1)
        return torch.tensor((np.array(samples) - fleet.mean) / spread, dtype=torch.float32)

    def loss(self, model, batch):
        return nn.functional.mse_loss(model(batch), batch)
