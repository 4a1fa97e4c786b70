"""The [helper] and [helps.NAME] tables of settings.toml, for split training."""

from pydantic import Field

from emberfl_shared.fields import Name
from emberfl_shared.settings_file import Settings
from emberfl_shared.wire.masking import PublicKey


class Helper(Settings):
    """The one agent that may read this device's labels and its front's outputs."""

    name: Name
    key: PublicKey


class Helped(Settings):
    """A device that this agent trains for."""

    key: PublicKey
    tasks: dict[Name, str] = Field(default_factory=dict)  # sources, beside those that it offers
