"""Sensors, what is believed of them, and whether the owner's policy allows work."""

from emberfl_agent.daemon.power.sensors import SensorReport, probe

__all__ = ["SensorReport", "probe"]
