"""TOML files that people write, and errors that tell them what to change."""

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from emberfl_shared.errors import EmberError
from emberfl_shared.fields import NAME_PATTERN

MAX_FILE_BYTES = 1 << 20
ModelT = TypeVar("ModelT", bound=BaseModel)


class Settings(BaseModel):
    """A table of settings, in which an unknown key is taken for a typo."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        str_strip_whitespace=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, table: Any) -> Any:
        if isinstance(table, dict):
            known = cls.model_fields
            typos = [f"unknown key {key!r}{cls._advice(key)}" for key in table if key not in known]
            if typos:
                raise ValueError("; ".join(typos[:10]))
            for key, value in table.items():  # Python would take `true` for 1.
                if isinstance(value, bool) and not _takes_bool(known[key].annotation):
                    raise ValueError(f"{key}: Input should be a value, not true or false")
        return table

    @classmethod
    def _advice(cls, key: str) -> str:
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f" (move it under [{name}])"
        return suggest(key, cls.model_fields)


def _takes_bool(annotation: object) -> bool:
    return annotation is bool or bool in get_args(annotation)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remark naming the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word)[:100].lower(), by_lower_case, n=1, cutoff=0.5)
    return f" (did you mean {by_lower_case[nearest[0]]!r}?)" if nearest else ""


def explain(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as one line. Values are not echoed, as they may be secrets."""
    lines = []
    for error in list(errors)[:10]:
        place = ".".join(str(part) for part in error["loc"] if part != "body")
        message = error["msg"].removeprefix("Value error, ")
        if error.get("ctx", {}).get("pattern") == NAME_PATTERN:
            message = "use up to 63 letters, digits, '.', '_' or '-', the first a letter or digit"
        lines.append(f"{place}: {message}" if place else message)
    return "; ".join(lines)


def validate(kind: type[ModelT], table: Mapping[str, Any], source: object = None) -> ModelT:
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        raise EmberError((f"{source}: " if source else "") + explain(error.errors())) from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise EmberError(f"{path} is over 1 MiB, too large for a settings file")
        return tomli.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise EmberError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise EmberError(f"{path} is not UTF-8, which TOML requires; save it as UTF-8") from None
    except (tomli.TOMLDecodeError, RecursionError) as error:
        raise EmberError(f"{path} is not valid TOML: {error}") from None


def read_settings(kind: type[ModelT], path: Path) -> ModelT:
    return validate(kind, read_toml(path), path)
