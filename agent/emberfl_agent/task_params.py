"""A job's [params], checked."""

from collections.abc import Mapping
from typing import Any, TypeVar

from emberfl_shared.errors import EmberError
from emberfl_shared.settings_file import Settings, validate

ParamsT = TypeVar("ParamsT", bound="Params")


class BadParamsError(EmberError):
    """The job's [params] do not suit the task. The operator sees the kind `bad_params`."""


class Params(Settings):
    """Subclass it with a pydantic field for each key that a task takes."""

    @classmethod
    def read(cls: type[ParamsT], params: Mapping[str, Any]) -> ParamsT:
        try:
            return validate(cls, params, "[params]")
        except EmberError as error:
            raise BadParamsError(str(error)) from None
