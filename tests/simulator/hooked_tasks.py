"""Tasks that use the later hooks. They read the folders of tests/support/samples.py."""

import torch

from tests.support.tasks import Files, Tiny


class Personal(Tiny):
    local_tensors = ("2.*",)


class Everything(Personal):
    """Its model's bytes depend on each hook, and on each part of the context."""

    def sample_weights(self, dataset):
        assert isinstance(dataset, Files)
        return [1 + dataset[n][1] for n in range(len(dataset))]

    def train_step(self, model, batch, optimizer):
        context = self.context
        loss = self.loss(model, batch)
        optimizer.zero_grad()
        (loss * (ord(context.device[0]) % 3 + context.round / context.rounds)).backward()
        optimizer.step()
        return loss


class Normalised(Tiny):
    def describe_data(self, dataset):
        return {"x": torch.stack([dataset[n][0] for n in range(len(dataset))])}

    def collate(self, samples):
        features, labels = super().collate(samples)
        pooled = self.context.statistics["x"]
        return (features - torch.tensor(pooled.mean)) / torch.tensor(pooled.std), labels


class NormalisedEverything(Normalised, Everything):
    pass


class ByDevice(Tiny):
    def dataset(self, data_dir):
        files = super().dataset(data_dir)
        del files.paths[: len(self.context.device)]
        return files
