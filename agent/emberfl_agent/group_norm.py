"""GroupNorm in place of BatchNorm, which mixes samples and so rules out differential privacy."""

from typing import TypeVar

from torch import Tensor, nn

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
MOST_GROUPS, FEWEST_CHANNELS = 32, 8  # in each group
ModelT = TypeVar("ModelT", bound=nn.Module)


class _GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        # A subspectral norm takes each band of a channel for a channel.
        return super().forward(input.reshape(len(input), self.num_channels, -1)).view(input.shape)


def without_batch_norm(model: ModelT) -> ModelT:
    """Changes the model in place. A frozen BatchNorm stays, as its statistics are fixed."""
    for name, child in model.named_children():
        if isinstance(child, BatchNorm) and all(p.requires_grad for p in child.parameters()):
            channels = child.num_features
            most = max(min(MOST_GROUPS, channels // FEWEST_CHANNELS), 1)
            groups = next(count for count in range(most, 0, -1) if channels % count == 0)
            setattr(model, name, _GroupNorm(groups, channels, child.eps, child.affine))
        else:
            without_batch_norm(child)
    return model
