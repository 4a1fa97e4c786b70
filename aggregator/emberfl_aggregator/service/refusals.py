"""Requests that the aggregator turns down. The API gives each kind its status code."""

from emberfl_shared.errors import EmberError


class UnauthenticatedError(EmberError):
    pass


class ForbiddenError(EmberError):
    pass


class NotFoundError(EmberError):
    pass


class ConflictError(EmberError):
    pass


class UnchangedError(ConflictError):
    """What the operator asks for is so already. To most callers that is a success."""


class StaleError(EmberError):
    """The state that the operator saw has changed."""


class OverError(EmberError):
    """The assignment can no longer count."""


class ArrivingError(EmberError):
    """A device is still uploading what was asked for."""


class TooLargeError(EmberError):
    pass


class BusyError(EmberError):
    """The caller is told when to try again."""
