"""Signed task code: its archives and its signatures."""
