"""How a device makes a whole model out of a promotion that holds only the changing tensors."""

from pydantic import Field

from emberfl_shared.fields import Count, Message, Sha256
from emberfl_shared.wire.job_updates import AcceptedUpdate
from emberfl_shared.wire.protocol import Promotion

# Capabilities.
PROMOTION_PARTS, PROMOTION_REMOVAL = "promotion.parts", "promotion.removal"


class PromotionParts(Message):
    promotion: Promotion
    frozen: Sha256 | None = None
    ties: dict[str, str] = Field(default_factory=dict)  # each second name, with the first
    local_shapes: dict[str, tuple[Count, ...]] = Field(default_factory=dict)
    local_from: AcceptedUpdate | None = None  # None if the device has not trained them
