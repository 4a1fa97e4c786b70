"""The aggregator: rounds, deadlines and the checkpoint store."""
