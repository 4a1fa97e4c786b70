"""What the aggregator and its devices both speak."""
