"""When a device should save and upload its work. docs/planner.md explains the model."""

from emberfl_aggregator.decisions.planning.fault_history import (
    History,
    came_back,
    learn,
    went_missing,
)
from emberfl_aggregator.decisions.planning.inputs import Costs, Position, Risk, write_seconds
from emberfl_aggregator.decisions.planning.planner import plan

__all__ = [
    "Costs",
    "History",
    "Position",
    "Risk",
    "came_back",
    "learn",
    "plan",
    "went_missing",
    "write_seconds",
]
