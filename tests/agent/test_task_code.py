"""Which code a device says that it has, and which its trainer runs."""

import asyncio
import os
import py_compile
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from emberfl_agent.daemon.supervision import task_codes
from emberfl_agent.daemon.supervision.task_codes import TaskCodes
from emberfl_agent.storage.home import Home, TaskSettings
from emberfl_agent.task_sources import digest_on_disk, file_origin, read_sources
from emberfl_agent.trainer.loading import digest_of, inspected, is_outdated, load_task
from emberfl_shared.client.joining import Membership
from emberfl_shared.wire.protocol import TaskCode
from tests.support.fleet import events, wait_for
from tests.support.samples import write_samples
from tests.support.warm import WarmAgent, run_agent

LIGHT = """from emberfl_agent import Task
{imports}
class Light(Task):
    name, version = {name!r}, {version}
    model = dataset = loss = print
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write(folder, files, newline="\n"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline=newline)
    return f"{folder}/task.py:Light"


def light(imports="", name="light", version="'1'"):
    return LIGHT.format(imports=imports, name=name, version=version)


def test_a_digest_covers_the_tasks_own_modules_and_nothing_else(tmp_path):
    own = {
        "task.py": light("import json, nets.deep\ndef later():\n    from lazy import x"),
        "lazy.py": "from spaced import inner",
        "spaced/inner.py": "",
        "nets/__init__.py": "from . import blocks",
        "nets/blocks.py": "import nets",
        "nets/deep.py": "from .layers import *",
        "nets/layers.py": "A = 1\nB = 2\n",
    }
    origin = file_origin(write(tmp_path / "a", own | {"unused.py": "", "nets/unused.py": ""}))
    read = {
        str(source.path.relative_to(tmp_path / "a")) for source in read_sources(origin).values()
    }
    assert read == own.keys()
    digests = [digest_on_disk(origin)]
    assert digests == [digest_on_disk(file_origin(write(tmp_path / "b", own, "\r\n")))]
    for name, text in own.items():
        write(tmp_path / "a", {name: text + "\nEDITED = 1"})
        digests.append(digest_on_disk(origin))
    assert len(set(digests)) == len(own) + 1


def test_a_digest_is_the_same_under_every_python(tmp_path):
    source = write(tmp_path, {"task.py": "import b\n", "b.py": "x = 'a'"})
    assert digest_on_disk(file_origin(source)) == "cfb403c63a140de1"


def test_an_installed_task_has_its_packages_digest_and_a_built_in_one_none(tmp_path):
    files = {
        "owners_package/__init__.py": "",
        "owners_package/tasks.py": light("from .parts import V\nimport a_library", version="V"),
        "owners_package/parts.py": "V = 7",
        "a_library.py": "",
        "owners-1.dist-info/METADATA": "Name: owners\nVersion: 1",
        "owners-1.dist-info/entry_points.txt": "[emberfl.tasks]\nown = owners_package.tasks:Light",
    }
    write(tmp_path, files)
    sys.path.append(str(tmp_path))
    assert inspected("own").version == "7"
    assert digest_of("own") == digest_of("owners_package.tasks:Light") is not None
    write(tmp_path, {"a_library.py": "EDITED = 1"})
    assert not is_outdated("own", None)
    write(tmp_path, {"owners_package/parts.py": "V = 8"})
    assert is_outdated("own", None) and is_outdated("own", "another")
    assert not is_outdated("own", digest_of("own"))
    assert digest_of("digits") is None and not is_outdated("digits", None)


def test_the_code_that_runs_is_the_code_that_was_digested(tmp_path):
    imports = "from eager_part import V\ndef late():\n    import late_part\n    return late_part.V"
    files = {"task.py": light(imports, version="(V, late)"), "eager_part.py": "V = 1"}
    source = write(tmp_path, files | {"late_part.py": "V = 1"})
    eager = tmp_path / "eager_part.py"
    py_compile.compile(eager)
    before = eager.stat()
    eager.write_text("V = 2")
    os.utime(eager, ns=(before.st_atime_ns, before.st_mtime_ns))  # as within the same second
    version, late = load_task(source).version
    write(tmp_path, {"late_part.py": "V = 3"})
    assert (version, late()) == (2, 1)


def test_a_task_never_gets_another_tasks_module_of_the_same_name(tmp_path):
    first, second = (
        write(tmp_path / v, {"task.py": light("import namesake"), "namesake.py": f"V = {v}"})
        for v in "12"
    )
    assert not is_outdated(second, None)
    load_task(first)
    assert is_outdated(second, None)


def test_the_daemon_follows_edits_and_boots_without_a_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(task_codes, "LOOK_SECONDS", 0.02)
    folder, told, inspections = tmp_path / "disk", [], []
    source = write(
        folder, {"task.py": light("from part import V", version="V"), "part.py": "V = 1"}
    )
    real = task_codes.inspect
    monkeypatch.setattr(task_codes, "inspect", lambda *a: inspections.append(a) or real(*a))

    async def boot(*changes):
        tasks, changed = {"light": TaskSettings(source=source, data=folder)}, asyncio.Queue()
        codes = TaskCodes(tmp_path, tasks, lambda: changed.put_nowait(codes.codes.get("light")))
        running = asyncio.create_task(codes.run())
        for change in (lambda: None, *changes):
            change()
            while (code := await asyncio.wait_for(changed.get(), 120)) == TaskCode():
                told.append("finding out")
            told.append(code and code.version)
        running.cancel()

    def edit(text):
        return lambda: write(folder, {"part.py": text})

    asyncio.run(boot(edit("V = 2"), edit("V ="), edit("V = 3")))
    assert told == ["1", "finding out", "2", "finding out", None, "finding out", "3"]
    told.clear()
    folder.rename(tmp_path / "unmounted")
    asyncio.run(boot(lambda: (tmp_path / "unmounted").rename(folder)))
    assert told == [None, "3"] and len(inspections) == 4


@pytest.mark.slow
def test_tasks_that_are_added_and_removed_at_once_all_count(tmp_path):
    home = Home(tmp_path / "home")
    home.save_membership(Membership(name="a", addresses=[], ca=None, server_name=None))
    assert (
        run_agent("task", "add", "mnist", "--data", tmp_path, "--home", home.path).returncode == 0
    )
    sources = [write(tmp_path / name, {"task.py": light(name=name)}) for name in "abcd"]
    commands = [("add", source, "--data", tmp_path) for source in sources] + [("remove", "mnist")]
    with ThreadPoolExecutor(5) as pool:
        done = list(pool.map(lambda c: run_agent("task", *c, "--home", home.path), commands))
    assert [each.returncode for each in done] == [0] * 5
    assert sorted(home.settings().tasks) == list("abcd")


@pytest.mark.slow
def test_a_warm_trainer_gives_a_new_job_the_new_code(fleet, tmp_path):
    task = (
        "import sizes\nfrom tests.support.tasks import Tiny\n"
        "class Light(Tiny):\n    version = sizes.V\n"
        "    def model(self):\n        print('version', sizes.V, flush=True)\n"
        "        return super().model()"
    )
    source = write(tmp_path / "task", {"task.py": task, "sizes.py": "V = 1"})
    agent = WarmAgent(tmp_path / "a", "a")
    fleet.agents.append(agent)
    write_samples(agent.home / "data", 60, seed=0)
    agent.join(fleet.token(), source, agent.home / "data")
    agent.start()
    # This job waits for ever for a second device, and keeps the trainer warm.
    fleet.submit("waiting", devices_per_round=2, quorum=2)
    fleet.submit("old")
    fleet.finish("old")
    assert not events(agent, "task_inspected")
    write(tmp_path / "task", {"sizes.py": "V = 2"})
    digest = wait_for(lambda: events(agent, "task_inspected", version="2"))[0]["digest"]
    assert f"tiny (version 2, code {digest})" in run_agent("status", "--home", agent.home).stdout
    seen = len(agent.log)
    fleet.submit("new")
    fleet.finish("new")
    assert {e["message"] for e in agent.log[seen:] if "event" not in e} == {"version 2"}
    assert len(events(agent, "trainer_outdated")) == 1
