import json

import numpy as np
import pytest
import tomli
from click.testing import CliRunner

from emberfl_agent.tasks import idx
from emberfl_agent.tasks.table import Table
from emberfl_cli.main import main
from emberfl_shared.job_spec import JobSpec
from emberfl_shared.settings_file import read_settings


def split(*arguments, status=0):
    result = CliRunner().invoke(main, ["split", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def contents(folder):
    return [path.read_text() for path in folder.rglob("*") if path.is_file()]


@pytest.fixture
def table(tmp_path):
    rows = [f"{n};{n % 5},5;{'ab'[n % 2]};note {n};{'wxyz'[n % 4]}\n" for n in range(80)]
    (tmp_path / "all.csv").write_text("ID;Größe;Mode;Note;Label\n" + "".join(rows), "utf-8")
    return tmp_path / "all.csv"


def test_a_table_is_described_without_being_split(table):
    job = JobSpec(**tomli.loads(split("table", table, "--drop", "id")))
    assert job.params == {
        "label": "label",
        "classes": list("wxyz"),
        "numbers": {"grösse": [2.5, 2]},
        "categories": {"mode": ["a", "b"]},
        "words": {"note": 256},
    }
    assert list(table.parent.iterdir()) == [table]


@pytest.mark.parametrize("how", ["iid", "shards", "dirichlet", "quantity"])
def test_every_row_goes_to_one_device_and_the_job_reads_it(tmp_path, table, how):
    out = tmp_path / "out"
    options = ["--devices", 4, "--split", how, "--shards", 1, "--json"]
    shares = json.loads(split("table", table, out, *options))["devices"]
    task = Table(read_settings(JobSpec, out / "job.toml").params | {"validation": 0})

    def rows(data):
        found = task.dataset(data)
        return [(found[n][0].tolist(), found[n][1]) for n in range(len(found))]

    dealt = [rows(out / share["folder"]) for share in shares]
    assert sorted(row for share in dealt for row in share) == sorted(rows(table))
    assert [len(share) for share in dealt] == [share["samples"] for share in shares]
    assert ({share["classes"] for share in shares} == {1}) == (how == "shards")


def test_speakers_stay_whole(tmp_path):
    names = [f"{word}/{n}_nohash_0.wav" for word in ("on", "off") for n in range(9)]
    touch(tmp_path / "data", [*names, ".DS_Store"])
    split("speech", tmp_path / "data", tmp_path / "out", "--devices", 3)
    dealt = [contents(tmp_path / f"out/device-{n}") for n in (1, 2, 3)]
    assert sorted(name for share in dealt for name in share) == sorted(names)
    assert [len({name.split("/")[1] for name in share}) for share in dealt] == [3, 3, 3]


def test_the_full_speech_commands_becomes_twelve_classes(tmp_path):
    words = ["yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go", "cat", "dog"]
    touch(tmp_path, [f"{word}/a_nohash_0.wav" for word in [*words, "_background_noise_"]])
    params = tomli.loads(split("speech", tmp_path))["params"]
    assert params["classes"] == [*words[:10], "_silence_", "_unknown_"]
    assert (params["other"], params["other_share"]) == ("_unknown_", 0.5)


def test_a_test_set_stays_one(tmp_path):
    names = [f"{p}/{c}/{n}.png" for p in ("train", "val", "test") for c in "ab" for n in (1, 2)]
    touch(tmp_path / "data", names)
    split("images", tmp_path / "data", tmp_path / "out", "--devices", 2, "--split", "shards")
    for part, expected in (("train", names[:4]), ("test", names[4:])):
        dealt = [contents(folder) for folder in tmp_path.glob(f"out/*/{part}")]
        assert sorted(dealt[0] + dealt[1]) == sorted(expected) and len(dealt[0]) == len(dealt[1])


def test_idx_files(tmp_path):
    labels = np.arange(20) % 4
    for part in ("train", "t10k"):
        idx.write_split(tmp_path / "data", part, np.tile(labels[:, None, None], (8, 8)), labels)
    split("digits", tmp_path / "data", tmp_path / "out", "--devices", 2, "--split", "shards")
    images, dealt = idx.read_split(tmp_path / "out/device-1", "train")
    assert len(dealt) == 10 and len(set(dealt)) == 2 and (images[:, 0, 0] == dealt).all()
    assert len(idx.read_split(tmp_path / "out/device-2", "t10k")[1]) == 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--label", "kind"], "not found: kind"),
        (["--drop", "nose"], "did you mean 'note'"),
        (["--classes", "w,q"], "no sample has the class 'q'"),
        (["--devices", 81], "too few"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, table, options, cause):
    assert cause in split("table", table, tmp_path / "out", *options, status=1)
    assert list(tmp_path.iterdir()) == [table]


def test_a_folder_that_is_in_use_is_refused(tmp_path, table):
    assert "not empty" in split("table", table, tmp_path, status=1)
    assert "inside the data set" in split("table", tmp_path, tmp_path / "out", status=1)
