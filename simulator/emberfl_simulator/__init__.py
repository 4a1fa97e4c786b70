"""Virtual fleets in virtual time, driving the real round logic, planner and step loop."""
