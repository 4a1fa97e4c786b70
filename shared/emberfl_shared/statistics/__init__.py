"""Statistics of the fleet's data, pooled from sums that each device makes of its own."""
