"""What a device makes of `describe_data`, and of the built-in tasks' files."""

from functools import partialmethod

import numpy as np
import pytest
import torch
from PIL import Image

from emberfl_agent.tasks import idx
from emberfl_agent.tasks.digits import Digits
from emberfl_agent.tasks.images import Images
from emberfl_agent.tasks.table import Table
from emberfl_agent.trainer.describing import report_from, report_of
from emberfl_agent.trainer.failures import WorkError
from emberfl_agent.trainer.loading import load_task
from emberfl_shared.statistics import pooling
from emberfl_shared.wire.statistics import Column
from tests.support import described
from tests.support.tasks import FEATURES
from tests.support.trainer import Job

ROWS = [(f"{n % 7}.5", "none" if n % 3 else "leak") for n in range(42)]


def table_report(folder, text, **params):
    folder.mkdir(exist_ok=True)
    (folder / "log.csv").write_text(text)
    return report_of(Table(params), folder, 10)


def lines(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def test_numbers_vectors_and_labels_come_as_lists_arrays_or_tensors():
    vectors = torch.arange(40.0).reshape(20, 2)
    given = {
        "vector": vectors.requires_grad_(),
        "rows": list(vectors),
        "class": torch.tensor([9] * 10 + [10] * 10),
        "name": ["a"] * 18 + [None, float("nan")],
        "gappy": (None if n < 5 else n for n in range(20)),
    }
    found = pooling.pool(report_from(given, 20, 10))
    assert found["vector"].mean == found["rows"].mean == [19, 20]
    assert (found["class"].classes, found["class"].mean) == (["9", "10"], 9.5)
    assert (found["name"].counts, found["name"].missing) == ({"a": 18}, 2)
    assert (found["gappy"].mean, found["gappy"].missing) == (12, 5)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (3.5, "this is no list"),
        ([[1, 2], [3]], "differ in length"),
        (np.zeros((20, 3, 3)), r"the shape \[20, 3, 3\]"),
        (np.zeros((20, 2000)), "the limit is 1,024"),
        ([object()] * 20, "real numbers"),
    ],
)
def test_a_bad_description_names_its_cause(values, cause):
    with pytest.raises(WorkError, match=f"'x'.*{cause}") as raised:
        report_from({"x": values}, 20, 10)
    assert raised.value.kind == "bad_description"


@pytest.mark.parametrize(
    "text",
    [
        "Logger 5, firmware 2, hall B\n\nTemp (C),Fault\n" + lines(ROWS),
        "Temp (C),Fault\n°C,\n" + lines(ROWS) + "147,Total\n",
        "temp_c;fault\n" + lines(ROWS, ";").replace(".", ","),
        "temp_c,fault\n" + lines(ROWS[:20]) + "3.temp_c,fault\n" + lines(ROWS[20:]),
        ",temp_c,fault\n" + lines((str(n), *row) for n, row in enumerate(ROWS)),
        "temp_c,fault\n---,---\n" + lines(ROWS[:20]) + "-,-\n" * 5 + "=,=\n" + lines(ROWS[20:]),
    ],
    ids=["title", "units and total", "decimal comma", "restart after a cut", "index", "dashes"],
)
def test_a_table_needs_no_params(tmp_path, text):
    found = pooling.pool(table_report(tmp_path, text))
    assert list(found) == ["fault", "temp_c"]
    assert (found["temp_c"].count, found["temp_c"].mean, found["temp_c"].std) == (42, 3.5, 2)
    assert found["fault"].counts == {"leak": 14, "none": 28}


@pytest.mark.parametrize("rows", [ROWS, [(f"patient {chr(65 + n)}", "flu") for n in range(20)]])
def test_a_first_row_that_may_be_a_sample_is_not_sent_as_names(tmp_path, rows):
    with pytest.raises(WorkError, match="no row that is clearly a header"):
        table_report(tmp_path, lines(rows))


def test_a_label_cannot_call_up_a_row_that_holds_it(tmp_path):
    report = table_report(tmp_path, "temp,fault\n" + lines(ROWS), label="leak")
    assert [column.name for column in report.columns] == ["fault", "temp"]


def test_none_is_a_class_among_labels_and_a_gap_among_numbers(tmp_path):
    usual = table_report(tmp_path / "a", "temp,fault,on\n" + lines((*r, "TRUE") for r in ROWS))
    quiet = table_report(tmp_path / "b", "temp,fault,on\n" + "None,None,false\n" * 12)
    found = pooling.pool(pooling.add([usual, quiet]))
    assert (found["temp"].mean, found["temp"].missing) == (3.5, 12)
    assert found["fault"].counts == {"leak": 14, "none": 40}
    assert found["on"].counts == {"TRUE": 42, "false": 12}


def test_a_report_on_too_few_samples_is_withheld_whole(tmp_path):
    with pytest.raises(WorkError, match="has 9 samples") as raised:
        table_report(tmp_path, "temp,fault\n" + lines(ROWS[:9]))
    assert raised.value.kind == "report_withheld"


def test_pictures_and_digits_need_no_params(tmp_path):
    for label, count in {"cat": 7, "dog": 6, "jane": 1}.items():
        (tmp_path / label).mkdir()
        (tmp_path / label / "torn.png").write_text("no picture")
        for number in range(count):
            Image.new("RGB", (8, 4)).save(tmp_path / label / f"{number}.png")
    idx.write_split(tmp_path, "train", np.full((14, 8, 8), 51), [0] * 7 + [1] * 6 + [2])
    for task, name, mean in ((Images, "width", 8), (Digits, "brightness", 0.2)):
        found = pooling.pool(report_of(task(), tmp_path, 10))
        assert (list(found["label"].counts.values()), found["label"].rare) == ([7, 6], 1)
        assert found[name].mean == pytest.approx(mean)


def test_sounds_need_no_params(tmp_path):
    pytest.importorskip("torchaudio")
    soundfile = pytest.importorskip("soundfile")
    (tmp_path / "yes").mkdir()
    for number in range(10):
        soundfile.write(tmp_path / "yes" / f"{number}.wav", np.zeros(500), 1000)
    (tmp_path / "hum").mkdir()
    soundfile.write(tmp_path / "hum" / "long.wav", np.zeros(17_000), 1000)
    found = pooling.pool(report_of(load_task("speech")(), tmp_path, 10))
    assert (found["label"].counts, found["seconds"].mean) == ({"hum": 17, "yes": 10}, 2)


def test_the_first_model_says_which_statistic_its_head_follows(tmp_path, monkeypatch):
    statistics = {
        "x": Column(count=20, mean=[0.0] * FEATURES, std=[1.0] * FEATURES),
        "kind": Column(count=20, counts={"k0": 10, "k1": 10}),
        "shift": Column(count=20, counts={"day": 10, "night": 10}),
    }
    monkeypatch.setattr(Job, "work", partialmethod(Job.work, statistics=statistics))
    job = Job(tmp_path / "spool", f"{described.__file__}:Described", tmp_path)
    assert job.first.classes_of == "kind"
