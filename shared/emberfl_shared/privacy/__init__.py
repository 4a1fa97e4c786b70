"""Secure aggregation and differential privacy, with no I/O."""
