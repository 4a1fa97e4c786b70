"""Classifies the rows of CSV files with a multilayer perceptron."""

import functools
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from emberfl_agent.tasks import table_survey
from emberfl_agent.tasks.classifier import Classifier, params_of
from emberfl_agent.tasks.params import TableParams
from emberfl_agent.tasks.surveys import Survey, Surveyor, Tick
from emberfl_agent.tasks.table_encoding import Encoding
from emberfl_agent.tasks.table_rows import Block, RowReader
from emberfl_agent.tasks.table_samples import RowIds, TableSamples


class Table(Classifier, Surveyor):
    name = "table"

    @functools.cached_property
    def settings(self) -> TableParams:
        return TableParams.read(params_of(self, "table"))

    @functools.cached_property
    def _encoding(self) -> Encoding:
        return Encoding(self.settings)

    def model(self) -> nn.Module:
        widths = [self._encoding.width, *self.settings.hidden]
        model = nn.Sequential()
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), 1):
            model.add_module(f"hidden{number}", nn.Linear(inputs, outputs))
            model.add_module(f"relu{number}", nn.ReLU())
        model.add_module("fc", nn.Linear(widths[-1], len(self.settings.classes)))
        return model

    def dataset(self, data_dir: Path) -> TableSamples:
        return self._rows(data_dir, validation=False)

    def validation_dataset(self, data_dir: Path) -> TableSamples:
        return self._rows(data_dir, validation=True)

    def sample_ids(self, dataset: TableSamples) -> RowIds:
        return dataset.ids()

    def survey_files(self, data_dir: Path, tick: Tick) -> Survey:
        return table_survey.survey(data_dir, self.params, tick)

    def encode(self, row: Mapping[str, object]) -> Tensor:
        """The model's input for a row, whose keys are the columns as [params] spells them."""
        settings, encoding = self.settings, self._encoding
        values = np.array([row[column] for column in settings.numbers], np.float64)
        cells = (row[column] for column in (*settings.categories, *settings.words))
        texts = ["" if cell is None else str(cell) for cell in cells]
        codes = encoding.codes([([text], np.zeros(1, np.int32)) for text in texts], 1)
        return torch.from_numpy(encoding.input(encoding.scaled(values), codes[0]))

    def _rows(self, data_dir: Path, *, validation: bool) -> TableSamples:
        blocks, set_aside, trouble = _reader(Path(data_dir), self.settings.model_dump_json()).read()

        def held_out(block: Block) -> Any:
            if set_aside:
                return np.full(len(block.samples), block.file in set_aside)
            return block.samples["lot"] < self.settings.validation

        chosen = [(block, np.flatnonzero(held_out(block) == validation)) for block in blocks]
        return TableSamples(self._encoding, RowIds(chosen), trouble)


@functools.lru_cache(maxsize=1)
def _reader(data: Path, params: str) -> RowReader:
    return RowReader(data, TableParams.model_validate_json(params))
