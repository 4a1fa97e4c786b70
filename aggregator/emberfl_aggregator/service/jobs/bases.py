"""Moved."""

from emberfl_aggregator.service.transfers.bases import is_stored, key, reading

__all__ = ["is_stored", "key", "reading"]
