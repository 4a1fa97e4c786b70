"""Differential privacy for samples, by DP-SGD. docs/differential-privacy.md is the manual."""
