"""Other networks and optimizers for a site's arrays."""

import torch
from torch import Tensor, nn

from benchmarks.sites.task import Arrays

WIDTH, RANK = 128, 8


class _LoRA(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen = frozen.requires_grad_(False)
        self.down = nn.Linear(frozen.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.frozen(inputs) + self.up(self.down(inputs))
        return outputs


class Nets(Arrays):
    def model(self) -> nn.Module:
        net = self.params["net"]
        layers: list[nn.Module] = []
        for inputs in (self.params["inputs"], WIDTH):
            linear = nn.Linear(inputs, WIDTH)
            layers.append(_LoRA(linear) if net == "lora" else linear)
            layers += [nn.BatchNorm1d(WIDTH), nn.ReLU()] if net == "batchnorm" else [nn.ReLU()]
        return nn.Sequential(*layers, nn.Linear(WIDTH, self.params["outputs"]))


class AdamNets(Nets):
    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trained, self.learning_rate, foreach=True)
