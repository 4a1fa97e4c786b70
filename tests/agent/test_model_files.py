import hashlib

import pytest

from emberfl_agent.storage.model_files import ModelFiles
from emberfl_shared.wire.protocol import Promotion


@pytest.fixture
def files(tmp_path):
    tmp_path.chmod(0o700)
    return ModelFiles(tmp_path / "models", tmp_path)


def arrive(files, number, damage=b""):
    content = f"model {number}".encode()
    sha256 = hashlib.sha256(content).hexdigest()
    promotion = Promotion(job="job", round=number, sha256=sha256, size=len(content))
    assert files.prepare(promotion, [promotion])
    files.incoming(promotion).write_bytes(content + damage)
    return promotion


def test_only_a_sound_download_replaces_a_model_and_never_in_place(files):
    first = arrive(files, 1)
    assert files.place(first)
    assert not files.place(arrive(files, 2, damage=b"!"))
    assert files.held() == [first]
    with files.path(first).open("rb") as in_use:
        second = arrive(files, 2)
        assert files.place(second)
        assert in_use.read() == b"model 1"
    assert files.held() == [second]
    files.path(second).write_bytes(b"model 3")
    assert files.held() == []


def test_a_model_whose_note_a_cut_held_up_is_known_and_can_be_removed(files, tmp_path):
    folder = tmp_path / "models"
    files.place(promotion := arrive(files, 1))
    (folder / "job.json").rename(folder / ".incoming" / "note")
    files.finish_placing()
    assert files.held() == [promotion]
    files.path(promotion).unlink()  # as far as a removal may have come
    (folder / "own.json").write_bytes((folder / "job.json").read_bytes())
    files.tidy([])
    assert sorted(path.name for path in folder.iterdir()) == [".incoming", "own.json"]


@pytest.mark.parametrize(("data_mode", "home_mode"), [(0o700, 0o711), (0o755, 0o700)])
def test_the_home_is_opened_only_if_that_shows_nothing_else(files, tmp_path, data_mode, home_mode):
    (tmp_path / "recordings").mkdir()
    (tmp_path / "recordings").chmod(data_mode)
    files.place(arrive(files, 1))
    modes = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "models").iterdir()}
    assert modes == {"job.safetensors": 0o644, "job.json": 0o644, ".incoming": 0o700}
    assert (tmp_path / "models").stat().st_mode & 0o777 == 0o755
    assert tmp_path.stat().st_mode & 0o777 == home_mode
