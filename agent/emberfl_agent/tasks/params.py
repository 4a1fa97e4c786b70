"""The [params] of `table`, `images` and `speech`. Needs no torch."""

import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from emberfl_agent import Params
from emberfl_shared.text import folded

Text = Annotated[str, Field(min_length=1)]
Megabytes = Annotated[int, Field(ge=0, le=1 << 20)]


class ClassParams(Params):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    classes: Annotated[list[Text], Field(min_length=2, max_length=10_000)]
    other: Text | None = None  # the class of every label that is not listed
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.1

    @model_validator(mode="after")
    def _classes_are_distinct(self) -> "ClassParams":
        name, count = Counter(self.classes).most_common(1)[0]
        if count > 1:
            raise ValueError(f"classes lists {name!r} twice")
        if self.other is not None and self.other not in self.classes:
            raise ValueError(f"other is {self.other!r}, which is not one of classes")
        return self

    @cached_property
    def _numbers(self) -> dict[str, int]:
        # Exact spellings win, as `a` and `A` may be two classes.
        exact = {name: number for number, name in enumerate(self.classes)}
        return {folded(name): number for name, number in exact.items()} | exact

    def listed(self, label: str) -> int | None:
        return self._numbers.get(label if label in self._numbers else folded(label))

    def class_of(self, label: str) -> int | None:
        number = self.listed(label)
        is_whole = label and "\ufffd" not in label  # A power cut may tear a character.
        return self.listed(self.other) if number is None and self.other and is_whole else number


def _unscaled(numbers: Any) -> Any:
    return {str(name): (0, 1) for name in numbers} if isinstance(numbers, list) else numbers


Scale = tuple[float, Annotated[float, Field(gt=0)]]  # centre and spread
Units = Annotated[int, Field(ge=1, le=4096)]
Buckets = Annotated[int, Field(ge=2, le=1 << 16)]


class TableParams(ClassParams):
    label: Text
    numbers: Annotated[dict[Text, Scale], BeforeValidator(_unscaled)] = Field(default_factory=dict)
    categories: dict[Text, list[Text]] = Field(default_factory=dict)
    words: dict[Text, Buckets] = Field(default_factory=dict)
    decimal: Literal[".", ","] | None = None  # of files whose numbers do not show it
    hidden: Annotated[tuple[Units, ...], Field(max_length=16)] = (128, 64)

    @field_validator("numbers", "categories", "words")
    @classmethod
    def _in_one_order(cls, columns: dict[str, Any]) -> dict[str, Any]:
        return dict(sorted(columns.items()))  # TOML and JSON promise no order of keys.

    @model_validator(mode="after")
    def _columns_are_distinct(self) -> "TableParams":
        if len(self.columns) == 1:
            raise ValueError("name at least one column under numbers, categories or words")
        name, count = Counter(map(folded, self.columns)).most_common(1)[0]
        if count > 1:
            raise ValueError(f"the column {name!r} is used twice")
        return self

    @property
    def columns(self) -> list[str]:
        return [self.label, *self.numbers, *self.categories, *self.words]


class FolderParams(ClassParams):
    other_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    cache_megabytes: Megabytes = 64


class ImageParams(FolderParams):
    model: Literal["lenet", "alexnet", "resnet18"] = "lenet"
    size: Annotated[int, Field(ge=16, le=1024)] | None = None
    head_only: bool = False
    train_from: Text | None = None  # a layer of the model; those before it are frozen
    levels: tuple[float, float] | None = None  # black and white, in pictures of over 8 bits

    @field_validator("levels")
    @classmethod
    def _levels_rise(cls, levels: tuple[float, float] | None) -> tuple[float, float] | None:
        if levels and levels[0] >= levels[1]:
            raise ValueError("give the value of black, and then the higher one of white")
        return levels

    @model_validator(mode="after")
    def _freezes_one_way(self) -> "ImageParams":
        if self.head_only and self.train_from:
            raise ValueError("give head_only or train_from, not both")
        return self

    @property
    def side(self) -> int:
        return self.size or (224 if self.model == "resnet18" else 32)


class SpeechParams(FolderParams):
    width: Annotated[float, Field(ge=0.25, le=32)] = 1.0
    seconds: Annotated[float, Field(ge=0.25, le=30)] = 1.0
    speaker: re.Pattern[str] = re.compile("[^_/]+(?=_nohash_)")


BY_TASK: dict[str, type[ClassParams]] = {
    "images": ImageParams,
    "speech": SpeechParams,
    "table": TableParams,
}
