"""Clipping in one pass gives what clipping each sample alone does, for awkward models too."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from emberfl_agent.group_norm import without_batch_norm
from emberfl_agent.tasks.bc_resnet import bc_resnet
from emberfl_agent.tasks.image_nets import lenet, resnet18
from emberfl_agent.trainer.private import clipping

COUNT = 5


class Custom(nn.ModuleDict):
    def __init__(self, forward, **parts):
        super().__init__({k: v for k, v in parts.items() if isinstance(v, nn.Module)})
        for name, part in parts.items():
            if isinstance(part, torch.Tensor):
                setattr(self, name, nn.Parameter(part))
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


class Scaled(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        return x * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        return gradient * scale, (gradient * x).sum(0)


def wide():
    return nn.Linear(40, 40)


def tied():
    table, head = nn.Embedding(30, 8, padding_idx=0), nn.Linear(8, 30)
    head.weight = table.weight
    return nn.Sequential(table, nn.Tanh(), head)


def adapted():
    parts = {"base": wide().requires_grad_(False), "down": nn.Linear(40, 2), "up": nn.Linear(2, 40)}
    return Custom(lambda m, x: m.base(x) + m.up(m.down(x)), **parts)


def hooked():
    layer = wide()
    layer.weight.register_hook(torch.tril)
    return layer


def penalised(m, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0]


TOKENS = "tokens"
IN_ONE_PASS = {
    "in place": (lambda: nn.Sequential(wide(), nn.ReLU(inplace=True), wide()), (3, 40)),
    "used twice": (lambda: Custom(lambda m, x: m.a(m.a(x).tanh()), a=wide()), (40,)),
    "also transposed": (lambda: Custom(lambda m, x: m.a(x).tanh() @ m.a.weight, a=wide()), (40,)),
    "weight decay": (lambda: Custom(lambda m, x: m.a(x) + m.a.weight.norm(), a=wide()), (40,)),
    "time first": (lambda: Custom(lambda m, x: m.a(x.transpose(0, 1)), a=wide()), (COUNT, 40)),
    "mixing": (lambda: Custom(lambda m, x: (y := m.a(x)) @ y.T, a=wide()), (40,)),
    "unused": (lambda: Custom(lambda m, x: m.a(x), a=wide(), b=wide()), (40,)),
    "tied": (tied, TOKENS),
    "embedding": (lambda: nn.Embedding(30, 8, padding_idx=1, sparse=True), TOKENS),
    "positions": (
        lambda: Custom(
            lambda m, x: x * m.a(torch.arange(3)) + m.b, a=nn.Embedding(9, 4), b=torch.ones(4)
        ),
        (3, 4),
    ),
    "adapter": (adapted, (6, 40)),
    "attention": (
        lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True),
        (3, 8),
    ),
    "spread": (lambda: nn.Conv2d(2, 3, (3, 2), (2, 1), (0, 1), (1, 2)), (2, 9, 8)),
    "same": (lambda: nn.Conv2d(2, 3, 3, padding="same"), (2, 5, 5)),
    "circular": (lambda: nn.Conv1d(2, 3, 3, padding=1, padding_mode="circular"), (2, 9)),
    "wide 1d": (lambda: nn.Conv1d(30, 30, 3, stride=2), (30, 5)),
    "shared kernel": (lambda: Custom(lambda m, x: m.a(m.a(x)), a=nn.Conv1d(2, 2, 3)), (2, 9)),
    "video": (
        lambda: Custom(lambda m, x: m.a(x.flatten(0, 1)), a=nn.Conv2d(2, 4, 3, groups=2)),
        (3, 2, 5, 5),
    ),
    "lenet": (lambda: lenet(3, 16).to(memory_format=torch.channels_last), (3, 16, 16)),
    "speech": (lambda: without_batch_norm(bc_resnet(3, 1)).eval(), (1, 40, 8)),
}
ONE_BY_ONE = {
    "branching": (lambda: Custom(lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x), a=wide()), (40,)),
    "hook": (hooked, (40,)),
    "gradient penalty": (lambda: Custom(penalised, a=wide()), (40,)),
}
EITHER = {
    "own function": (lambda: Custom(lambda m, x: Scaled.apply(x, m.a), a=torch.ones(4)), (4,)),
    "lstm": (lambda: Custom(lambda m, x: m.a(x)[0], a=nn.LSTM(4, 5, batch_first=True)), (3, 4)),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(wide()), (40,)),
}


def clipped_by_hand(loss, batches, parameters, most):
    sums = [torch.zeros_like(parameter) for parameter in parameters]
    for batch in batches:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        loss(batch).backward()
        nn.utils.clip_grad_norm_(parameters, most)
        sums = [total + parameter.grad for total, parameter in zip(sums, parameters, strict=True)]
    return sums


def compare(make, shape):
    """Returns whether one pass did."""
    torch.manual_seed(0)
    model = make()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    inputs = torch.randint(5, (COUNT, 1, 6)) if shape == TOKENS else torch.randn(COUNT, 1, *shape)
    # The first sample's gradient is too small to be clipped.
    batches = [{"x": x, "weight": torch.tensor(10.0 if n else 1e-3)} for n, x in enumerate(inputs)]

    def loss(batch):
        return batch["weight"] * (model(batch["x"]) - 1).sin().mean()

    totals = [torch.zeros(parameter.shape) for parameter in parameters]
    in_one_pass = clipping.add_in_one_pass(totals, loss, batches, parameters, 0.1)
    if not in_one_pass:
        assert clipping.add_one_by_one(totals, loss, batches, parameters, 0.1) == 0
    expected = clipped_by_hand(loss, batches, parameters, 0.1)
    torch.testing.assert_close(totals, expected, atol=2e-5, rtol=1e-3)
    assert sum(total.square().sum() for total in totals) > 1e-3
    return in_one_pass


@pytest.mark.parametrize("name", [*IN_ONE_PASS, *ONE_BY_ONE, *EITHER])
def test_the_sum_is_that_of_each_sample_alone(name):
    in_one_pass = compare(*(IN_ONE_PASS | ONE_BY_ONE | EITHER)[name])
    assert name in EITHER or in_one_pass == (name in IN_ONE_PASS)


@pytest.mark.slow
def test_resnet_takes_one_pass():
    assert compare(
        lambda: without_batch_norm(resnet18(3, 32)).to(memory_format=torch.channels_last),
        (3, 32, 32),
    )


def test_a_sample_without_a_finite_gradient_adds_nothing():
    model = nn.Linear(2, 2)
    parameters = list(model.parameters())
    batches = [torch.ones(1, 2), torch.full((1, 2), torch.nan)]

    def loss(batch):
        return F.cross_entropy(model(batch), torch.tensor([0]))

    totals = [torch.zeros_like(parameter) for parameter in parameters]
    assert not clipping.add_in_one_pass(totals, loss, batches, parameters, 0.1)
    assert clipping.add_one_by_one(totals, loss, batches, parameters, 0.1) == 1
    torch.testing.assert_close(totals, clipped_by_hand(loss, batches[:1], parameters, 0.1))
