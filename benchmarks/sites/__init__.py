"""Fleets whose sites differ, made from public data sets, and fleets behind site aggregators."""
