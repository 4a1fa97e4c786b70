"""The base of every message, and the bounded values that messages are made of."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$"
SHA256_PATTERN = r"^[0-9a-f]{64}$"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Sha256 = Annotated[str, Field(pattern=SHA256_PATTERN)]
Label = Annotated[str, Field(min_length=1, max_length=200)]
# Such as "site=north". A database or a terminal would choke on control characters.
DeviceLabel = Annotated[
    str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]+$")
]
Count = Annotated[int, Field(ge=0, le=10**15)]
Amount = Annotated[float, Field(ge=0, le=1e15)]
Compression = Literal["lossless", "int8"]


class Message(BaseModel):
    """Unknown keys are ignored, so that agents and aggregators can be upgraded apart."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
