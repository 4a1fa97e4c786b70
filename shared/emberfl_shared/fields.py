"""The base of every message, and the bounded values that messages are made of."""

from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema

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
Compression = Literal["lossless", "int8", "sparse"]

KindT = TypeVar("KindT", bound=str)
# One of the listed kinds, or one that a newer peer has added. Readers must be ready for that.
Open = Annotated[KindT, GetPydanticSchema(lambda listed, schema_of: schema_of(listed | Name))]


class Meanings(dict[KindT, str]):
    """The words for each of some `Open` kinds."""

    def __missing__(self, kind: str) -> str:
        return f"it says {kind!r}, which only a newer emberfl can explain"


class Message(BaseModel):
    """Unknown keys are ignored, so that agents and aggregators can be upgraded apart."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
