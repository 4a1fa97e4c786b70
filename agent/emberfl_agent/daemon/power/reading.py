"""What a sensor says."""

from typing import Annotated

from pydantic import ConfigDict, Field

from emberfl_shared.fields import Message

TIMEOUT_SECONDS = 5.0
COLDEST, HOTTEST = -60, 150  # A zone that is switched off may say -256.


class Reading(Message):
    """None is "not known". An owner's command or file gives this as JSON."""

    model_config = ConfigDict(extra="forbid")

    battery_percent: float | None = None
    on_mains: bool | None = None
    battery_low: bool | None = None  # by the gauge's own judgement
    celsius: Annotated[float, Field(ge=COLDEST, le=HOTTEST)] | None = None
    under_voltage: bool | None = None
    watts: Annotated[float, Field(ge=0, le=1e5)] | None = None

    def known(self) -> dict[str, object]:
        return self.model_dump(exclude_none=True)

    def spoken(self) -> str:
        words = {
            f"battery {self.battery_percent or 0:.0f}%": self.battery_percent is not None,
            "low": self.battery_low,
            "on mains": self.on_mains,
            "on battery": self.on_mains is False,
            f"{self.celsius or 0:.0f} C": self.celsius is not None,
            "under-voltage": self.under_voltage,
            "voltage good": self.under_voltage is False,
            f"{self.watts or 0:.1f} W": self.watts is not None,
        }
        return ", ".join(text for text, applies in words.items() if applies) or "nothing reported"


class SensorError(Exception):
    pass
