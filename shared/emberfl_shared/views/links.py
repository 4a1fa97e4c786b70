"""The other aggregators that this one works with, and the devices that train for others."""

from datetime import datetime
from typing import Literal

from emberfl_shared.fields import Message, Open

LinkRole = Literal["upstream", "site", "peer", "helper"]


class LinkView(Message):
    role: Open[LinkRole]
    name: str  # An upstream goes by its address.
    last_reached: datetime | None
    reachable: bool
    detail: str
    trouble: str | None = None
