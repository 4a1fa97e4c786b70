"""Three classic networks for colour images. Each ends in a layer called `fc`."""

from collections import OrderedDict

from torch import Tensor, nn


def lenet(classes: int, side: int) -> nn.Module:
    """LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""
    last_pool, left = _pool((side - 4) // 2 - 4, to_about=5)
    return _for_relu(
        conv1=nn.Conv2d(3, 6, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(6, 16, 5),
        pool2=last_pool,
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden1=nn.Linear(16 * left**2, 120),
        relu3=nn.ReLU(),
        hidden2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc=nn.Linear(84, classes),
    )


def alexnet(classes: int, side: int) -> nn.Module:
    """AlexNet's five convolutions and three layers (Krizhevsky et al., 2012), for small images."""
    last_pool, left = _pool(side // 4, to_about=4)
    return _for_relu(
        conv1=nn.Conv2d(3, 32, 3, padding=1),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(32, 64, 3, padding=1),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        conv3=nn.Conv2d(64, 96, 3, padding=1),
        relu3=nn.ReLU(),
        conv4=nn.Conv2d(96, 96, 3, padding=1),
        relu4=nn.ReLU(),
        conv5=nn.Conv2d(96, 64, 3, padding=1),
        pool5=last_pool,
        relu5=nn.ReLU(),
        flatten=nn.Flatten(),
        hidden1=nn.Linear(64 * left**2, 256),
        relu6=nn.ReLU(),
        dropout=nn.Dropout(0.5),
        hidden2=nn.Linear(256, 256),
        relu7=nn.ReLU(),
        fc=nn.Linear(256, classes),
    )


def _pool(side: int, to_about: int) -> tuple[nn.Module, int]:
    """And the side that it leaves. Adaptive pooling has no deterministic gradient on CUDA."""
    kernel = max(1, side // to_about)
    return nn.MaxPool2d(kernel), side // kernel


def _for_relu(**layers: nn.Module) -> nn.Module:
    """With He's variance, 2 / fan-in. At torch's default the signal fades, and SGD stalls."""
    for name, layer in layers.items():
        if isinstance(layer, nn.Conv2d | nn.Linear) and name != "fc":
            nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return nn.Sequential(OrderedDict(layers))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)
        return total.relu_()


def resnet18(classes: int, side: int) -> nn.Module:
    """ResNet-18 (He et al., 2016), for any side, with the tensor names of published weights."""
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    for number, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        blocks = _Residual(inputs, outputs), _Residual(outputs, outputs)
        layers[f"layer{number}"] = nn.Sequential(*blocks)
    layers.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
    return nn.Sequential(layers)


NETS = {"lenet": lenet, "alexnet": alexnet, "resnet18": resnet18}
