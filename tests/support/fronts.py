"""Tasks whose models begin with frozen layers, and some that wrongly call their inputs fixed."""

import errno
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from emberfl_agent import Task


class Net(nn.Module):
    """Written as torchvision's are: no Sequential, and a function before the head."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.relu, self.deep = nn.ReLU(inplace=True), nn.Conv2d(8, 5, 3)
        self.gelu, self.drop = nn.GELU(), nn.Dropout(0.2)
        self.requires_grad_(False)
        self.head = nn.Linear(5 * 4 * 4, 2)

    def forward(self, x):
        x = self.deep(self.relu(self.norm(self.conv(x))))
        return self.head(torch.flatten(self.drop(self.gelu(x)), 1))


class Fixed(Task):
    name = "fixed"
    fixed_inputs = True

    def model(self):
        return Net()

    def dataset(self, data_dir):
        pictures = torch.from_numpy(np.load(data_dir / "pictures.npy"))
        return [(picture, int(picture.mean() > 0)) for picture in pictures]

    def validation_dataset(self, data_dir):
        return Fixed.dataset(self, data_dir)[:12]

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]


class Weighted(Fixed):
    local_tensors = ("head.bias",)

    def sample_weights(self, dataset):
        return [1 + label for _, label in dataset]

    def train_step(self, model, batch, optimizer):
        loss = self.loss(model, batch)
        loss.backward()
        optimizer.step()
        return loss


class Crowded(Fixed):
    """The disk is full for as long as the file that the data folder names is there."""

    def dataset(self, data_dir):
        if Path((data_dir / "in-the-way").read_text()).exists():
            self.loss = _no_space
        return super().dataset(data_dir)


def _no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


class Flipping(Fixed):
    def loss(self, model, batch):
        pictures = batch[0].flip(-1) if torch.rand(()) < 0.5 else batch[0]
        return super().loss(model, (pictures, batch[1]))


class _Noisy(list):
    def __getitem__(self, position):
        picture, label = super().__getitem__(position)
        return picture + torch.randn_like(picture), label


class Jittering(Fixed):
    def dataset(self, data_dir):
        return _Noisy(super().dataset(data_dir))


def write_pictures(folder, count=24, seed=0):
    folder.mkdir(exist_ok=True)
    pictures = np.random.default_rng(seed).normal(size=(count, 3, 8, 8))
    np.save(folder / "pictures.npy", pictures.astype(np.float32))
    return folder
