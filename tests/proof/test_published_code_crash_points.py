"""A device takes two versions and drops the first, and is cut at every sync."""

import os
import subprocess
import sys

import pytest

from emberfl_agent.storage.published_tasks import Held, PublishedTasks
from emberfl_agent.task_sources import digest_on_disk, origin_by_path
from emberfl_shared.publishing import archives
from emberfl_shared.system.durable import write_durably
from emberfl_shared.wire.protocol import TaskCode
from tests.proof.disk import FATES, Recorder
from tests.support.signing import OWNER, public, signed

pytestmark = pytest.mark.slow

OWN = TaskCode(version="1", digest="own")
FILES = {
    version: {"task.py": f"import parts.more # {version}".encode(), "parts/more.py": b"# more"}
    for version in ("2", "3")
}
RECORDED = f"""
import sys
from pathlib import Path
from tests.proof.{__name__.rpartition(".")[2]} import update

update(Path(sys.argv[1]))
"""


def update(disk):
    """Checks what a start finds, and goes on as the daemon would. `told` is what it has said."""
    store = PublishedTasks(disk / "published", [public(OWNER)])
    present = store.code("task", OWN).version
    told = (disk / "told").read_text() if (disk / "told").exists() else "1"
    assert present >= (told or "1"), "it has gone back, or has lost files"
    for version, files in FILES.items():
        publication, packed = signed(version, files)
        assert store.is_older(publication, OWN) == (version < present)
        if version > present:
            archives.unpack(packed, store.folder(publication))
            digest = digest_on_disk(origin_by_path(store.source(publication)))
            code = TaskCode(version=version, digest=digest)
            store.switch(Held(publication=publication, code=code))
            write_durably(disk / "told", version.encode())
    store.drop("task", store.code("task", OWN).kept, OWN)
    store.sweep(["task"])
    (folder,) = store.path.glob("task/*")
    return {name: (folder / name).read_bytes() for name in FILES["3"]}


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    with Recorder(tmp_path_factory.mktemp("recorded") / "disk") as recorder:
        command = [sys.executable, "-c", RECORDED, recorder.folder]
        subprocess.run(command, env=os.environ | recorder.environment, check=True)
    return recorder


@pytest.mark.parametrize("fate", FATES)
def test_a_cut_at_any_sync_leaves_one_whole_version_and_never_an_older(recorder, tmp_path, fate):
    cuts = list(recorder.cuts(fate))
    assert len(cuts) > 10
    for number, cut in enumerate(cuts):
        assert update(cut.restore(tmp_path / str(number))) == FILES["3"], cut.title


def test_it_fails_without_the_syncs_of_the_files(recorder, tmp_path):
    *_, last = recorder.cuts("nothing", removed=lambda sync: sync.path.name == "parts")
    with pytest.raises(AssertionError, match="lost files"):
        update(last.restore(tmp_path / "disk"))
