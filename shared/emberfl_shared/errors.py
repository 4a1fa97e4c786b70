"""Errors that are written for people."""


class EmberError(Exception):
    """A problem whose message names the cause. Commands print it without a traceback."""

    exit_code: int = 1


class BadBlobError(EmberError):
    """Stored or received bytes are damaged, too large, or not the tensors expected."""
