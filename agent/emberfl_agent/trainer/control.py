"""What the daemon may change while work is under way."""

from dataclasses import dataclass

from emberfl_agent.trainer_link import Stop
from emberfl_shared.protocol import Plan


class StopRequestedError(Exception):
    pass


@dataclass
class Control:
    """Written by the thread that reads the socket, and read between steps."""

    plan: Plan
    stop: Stop | None = None

    def raise_if_stopped(self) -> None:
        if self.stop is not None:
            raise StopRequestedError
