"""The device `odd` has another copy of the pretrained base than the others."""

from tests.support.tasks import FrozenBackbone


class UnevenBackbone(FrozenBackbone):
    def model(self):
        model = super().model()
        model.backbone[0].bias.add_(self.context.device == "odd")
        return model
