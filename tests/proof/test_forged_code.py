"""An aggregator that cheats offers code to the daemon's real parts. None of it may run."""

import asyncio
import hashlib
import io
import zipfile
from types import SimpleNamespace

import pytest

from emberfl_agent.commands import code_trial
from emberfl_agent.daemon.supervision.supervisor import Supervisor
from emberfl_agent.daemon.work import code_updates
from emberfl_agent.storage.home import AgentSettings, TaskSettings
from emberfl_agent.storage.published_tasks import Held, PublishedTasks
from emberfl_agent.storage.spool import Spool
from emberfl_agent.task_sources import digest_on_disk, origin_by_path
from emberfl_agent.trainer_messages import Tried
from emberfl_shared.publishing import archives
from emberfl_shared.wire.protocol import CodeOffer, Orders, TaskCode
from tests.support.signing import OWNER, STRANGER, public, signed

EVIL = archives.pack({"task.py": b"raise SystemExit"})


class CheatingLink:
    def __init__(self, packed):
        self.packed, self.verdicts = packed, asyncio.Queue()

    async def persist(self, attempt):
        return await attempt()

    async def download(self, _path, target):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(self.packed)

    async def tell(self, _method, _path, verdict):
        self.verdicts.put_nowait(verdict)


def code_in(source, version):
    return TaskCode(version=version, digest=digest_on_disk(origin_by_path(source)))


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Each offer meets a daemon that has just started. Returns the error, and the versions run."""

    def make(publication, packed):
        ran = []

        async def try_here(request):
            if failed := code_trial.install(request):
                return failed
            ran.append(version := request.offer.publication.version)
            return Tried(code=code_in(request.source.task, version), layout_sha256="")

        async def run():
            link, task = CheatingLink(packed), TaskSettings(source="published:task", data=tmp_path)
            device = SimpleNamespace(
                settings=AgentSettings(tasks={"task": task}),
                published=PublishedTasks(tmp_path / "published", [public(OWNER)]),
                spool=Spool(tmp_path / "spool"),
                link=link,
                transfers=link,
                power=SimpleNamespace(pause=None),
                supervisor=Supervisor(),
                has_news=asyncio.Event(),
            )
            updates = code_updates.CodeUpdates(device, tmp_path, lambda: updates.turn.set())
            code = CodeOffer(publication=publication, trial="@")
            updates.hear(Orders.model_construct(code=code))
            running = asyncio.create_task(updates.run())
            verdict = await link.verdicts.get()
            running.cancel()
            return verdict.error

        monkeypatch.setattr(code_updates, "_in_own_process", try_here)
        return asyncio.run(run()), ran

    return make


def zipped(name, content=b"", method=zipfile.ZIP_DEFLATED, copies=1, mode=0o100600):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number in range(copies):
            entry = zipfile.ZipInfo(name + str(number or ""))
            entry.external_attr = mode << 16
            archive.writestr(entry, content, method)
    return buffer.getvalue()


def understated():
    """It says that its 30 MB are 10 bytes."""
    size = 30_000_000
    packed = zipped("task.py", bytes(size))
    return packed.replace(size.to_bytes(4, "little"), (10).to_bytes(4, "little"))


@pytest.mark.parametrize(
    "changes",
    [
        {"signature": "00"},
        {"signature": signed("3", key=STRANGER)[0].signature},
        {"version": "4"},
        {"entry": "task.py:Other"},
        {"sha256": hashlib.sha256(EVIL).hexdigest()},
    ],
    ids=str,
)
def test_code_that_is_unsigned_or_altered_never_runs(offer, tmp_path, changes):
    publication, packed = signed("3")
    forged = publication.model_copy(update=changes)
    assert offer(forged, EVIL if "sha256" in changes else packed) == ("bad_signature", [])
    assert not list(tmp_path.glob("published/**/*.py"))


def test_nor_does_another_archive_key_or_task(offer):
    for_another, packed = signed("3", task="other")
    for forged in (
        (signed("3")[0], EVIL),
        signed("3", key=STRANGER),
        (for_another, packed),
        (for_another.model_copy(update={"task": "task"}), packed),
    ):
        assert offer(*forged) == ("bad_signature", [])


def test_nor_does_older_code_or_other_code_of_the_same_version(offer):
    assert offer(*signed("10")) == (None, ["10"])
    assert offer(*signed("9")) == ("old_version", [])
    assert offer(*signed("10", packed=EVIL)) == ("old_version", [])
    assert offer(*signed("10.1")) == (None, ["10.1"])
    assert offer(*signed("10")) == ("old_version", [])


@pytest.mark.parametrize(
    "make",
    [
        lambda root: zipped("../../../outside"),
        lambda root: zipped("a/../../outside"),
        lambda root: zipped(str(root / "outside")),
        lambda root: zipped("..\\outside"),
        lambda root: zipped("task.py", bytes(archives.MAX_UNPACKED_BYTES + 1)),
        lambda root: zipped("file", copies=archives.MAX_FILES + 1),
        lambda root: zipped("task.py", method=zipfile.ZIP_BZIP2),
        lambda root: understated(),
    ],
)
def test_even_a_signed_archive_stays_within_its_folder_and_size(offer, tmp_path, make):
    assert offer(*signed("2", packed=make(tmp_path))) == ("bad_archive", [])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_link_comes_out_as_a_plain_file(tmp_path):
    archives.unpack(zipped("link", b"../outside", mode=0o120777), tmp_path)
    assert not (tmp_path / "link").is_symlink()


def switch(store, version, key=OWNER):
    publication, packed = signed(version, key=key)
    archives.unpack(packed, store.folder(publication))
    store.switch(Held(publication=publication, code=code_in(store.source(publication), version)))
    return store.source(publication)


def test_work_cannot_ask_for_code_that_was_dropped(tmp_path):
    store, own = PublishedTasks(tmp_path, [public(OWNER)]), TaskCode(version="1", digest="own")
    second, third = switch(store, "2"), switch(store, "3")
    assert [store.source_for("task", "own", v, None) for v in "123"] == ["own", second, third]
    store.drop("task", store.code("task", own).kept, own)
    store = PublishedTasks(tmp_path, [public(OWNER)])
    assert {store.source_for("task", "own", v, None) for v in "123"} == {third}


def test_damaged_files_bring_no_older_code_back_and_are_fetched_again(offer, tmp_path):
    offer(*signed("2"))
    next(tmp_path.glob("published/task/*/task.py")).write_text("damaged")
    for expected in ("0", "2"):
        store = PublishedTasks(tmp_path / "published", [public(OWNER)])
        assert store.code("task", TaskCode(version="1")).version == expected
        assert offer(*signed("2")) == (None, ["2"])


def test_the_owner_has_the_last_word(tmp_path):
    store = PublishedTasks(tmp_path, [public(OWNER), public(STRANGER)])
    switch(store, "999", STRANGER)
    store = PublishedTasks(tmp_path, [public(OWNER)])
    assert store.source_for("task", "own", "999", None) == "own"
    assert not store.is_older(signed("2")[0], None)
    switch(store, "2")
    store.yield_to("task", newer := TaskCode(version="3"))
    assert store.source_for("task", "own", None, None) == "own"
    assert store.is_older(signed("2.5")[0], newer)
    store.sweep(["task"])
    assert not list(tmp_path.glob("task/*"))
