"""A small CNN on CIFAR-10, as in Flower's PyTorch quickstart: DATA/train/cat/0001.jpg."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from emberfl_agent import Task


class Cifar(Task):
    name = "cifar"

    def model(self):
        first = [nn.Conv2d(3, 6, 5), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
        head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
        return nn.Sequential(*first, *second, *head)

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.learning_rate, momentum=0.9)

    def dataset(self, data_dir):
        return sorted(data_dir.glob("train/*/*.jpg"))

    def validation_dataset(self, data_dir):
        return sorted(data_dir.glob("test/*/*.jpg"))

    def sample_ids(self, dataset):
        return dataset

    def collate(self, paths):
        pixels = torch.tensor(np.array([Image.open(path).convert("RGB") for path in paths]))
        labels = [self.params["classes"].index(path.parent.name) for path in paths]
        return pixels.permute(0, 3, 1, 2) / 127.5 - 1, torch.tensor(labels)

    def predictions(self, model, batch):
        return model(batch[0]), batch[1]

    def loss(self, model, batch):
        return nn.functional.cross_entropy(*self.predictions(model, batch))
