"""A device whose copy of the pretrained base is not the others'."""

import runpy
from pathlib import Path

FrozenBackbone = runpy.run_path(str(Path(__file__).with_name("tasks.py")))["FrozenBackbone"]


class OtherBackbone(FrozenBackbone):
    def model(self):
        model = super().model()
        model.backbone[0].bias.add_(1)
        return model
