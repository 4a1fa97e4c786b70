"""What a device's own application does with a promoted model of the `images` task.

python classify.py job.toml HOME/models/pictures.safetensors PICTURE...
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from emberfl_agent.tasks.images import Images
from emberfl_shared.settings_file import read_toml

job, weights, *pictures = map(Path, sys.argv[1:])
task = Images(read_toml(job)["params"])
model = task.model().eval()
model.load_state_dict(load_file(weights))

for picture in pictures:
    with torch.no_grad():
        chances = model(task.encode(picture)[None])[0].softmax(dim=0)
    print(picture, task.settings.classes[int(chances.argmax())], f"{chances.max():.0%}")
