"""A GAN that draws digits, with an optimizer for each of its networks. DATA holds MNIST's files.

docs/own-loop.md explains it.
"""

import torch
from torch import nn
from torch.nn.functional import softplus

from emberfl_agent import Task
from emberfl_agent.tasks.idx import read_split

NOISE, PIXELS = 32, 28 * 28


class Gan(Task):
    name = "gan"

    def model(self):
        generator = nn.Sequential(
            nn.Linear(NOISE, 256), nn.ReLU(), nn.Linear(256, PIXELS), nn.Tanh()
        )
        critic = nn.Sequential(
            nn.Linear(PIXELS, 256), nn.LeakyReLU(0.2), nn.Dropout(0.3), nn.Linear(256, 1)
        )
        return nn.ModuleDict({"generator": generator, "critic": critic})

    def optimizer(self, model):
        return {
            name: torch.optim.Adam(part.parameters(), self.learning_rate, betas=(0.5, 0.999))
            for name, part in model.items()
        }

    def dataset(self, data_dir):
        found = read_split(data_dir, "train")
        return torch.tensor(found[0]).flatten(1) if found else []

    def train_step(self, model, batch, optimizer):
        real = batch / 127.5 - 1
        fake = model.generator(torch.randn(len(real), NOISE, device=self.device))

        critic_loss = (softplus(-model.critic(real)) + softplus(model.critic(fake.detach()))).mean()
        critic_loss.backward()
        optimizer["critic"].step()

        generator_loss = softplus(-model.critic(fake)).mean()
        generator_loss.backward()
        optimizer["generator"].step()
        return critic_loss + generator_loss
