import errno
import os
import sqlite3
from contextlib import closing, contextmanager

import alembic.command
import pytest

from emberfl_aggregator.service.upkeep import garbage_collection
from emberfl_aggregator.store.blobs import read
from emberfl_aggregator.store.database import alembic_config, open_sqlite
from emberfl_shared.errors import EmberError
from emberfl_shared.system.durable import write_durably
from tests.support.scripted import ok, weights


def test_the_migrations_build_exactly_the_tables(server):
    with server.aggregator.database.engine.begin() as connection:
        alembic.command.check(alembic_config(connection))


def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    open_sqlite(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(EmberError, match="newer emberfl"):
        open_sqlite(tmp_path / "db")


def play_on(server, a, b):
    """What two devices do, from wherever the job stands."""
    while server.job()["state"] != "finished":
        for device, gain in ((a, 1), (b, 5)):
            if assignment := device.assignment():
                ok(device.deliver({"w": device.base(assignment)["w"] + gain}))
        server.settle()


@pytest.mark.local_stores
def test_a_full_disk_is_named_and_loses_nothing(server, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    [a] = server.join("a")
    server.start()
    assignment = a.assignment()
    ok(a.begin_upload(assignment, "0" * 64, 5))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        reply = a.patch(assignment, "0" * 64, 0, b"12345")
    assert (reply.status_code, reply.json()["detail"]) == (507, "the aggregator's disk is full")

    ok(a.deliver(weights(3)))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        server.settle()
    assert "No space left on device" in server.job()["reason"]
    server.settle()
    assert server.model()["w"].tolist() == [3] * 4
    assert "every device answered" in server.job()["rounds"][0]["reason"]


def test_an_update_that_rots_in_the_store_is_asked_for_again(server):
    a, b = server.join("a", "b")
    server.start(reproducible=True)
    ok(a.deliver(weights(1)))
    [key] = [key for key in server.blobs() if key.startswith("uploads")]
    server.aggregator.blobs.put(key, b"rot")
    server.restart()  # which loses the copy in memory
    ok(b.deliver(weights(3)))
    server.wait(8, alive=[a, b])
    assert "damaged in the aggregator's store" in server.job()["reason"]
    play_on(server, a, b)
    assert server.model()["w"].tolist() == [2] * 4


def test_a_damaged_model_is_shown_until_it_is_restored(server):
    [a] = server.join("a")
    server.start()
    assignment = a.assignment()
    key = f"jobs/job/models/{assignment.model}"
    content = read(server.aggregator.blobs, key)
    server.aggregator.blobs.put(key, content[:-1] + b"x")
    server.restart()
    assert (
        a.call("GET", f"/assignments/{assignment.id}/models/{assignment.model}").status_code == 503
    )
    assert "is damaged" in server.job()["reason"]
    server.aggregator.blobs.put(key, content)
    a.base(assignment)
    assert "is damaged" not in server.job()["reason"]


def before_next_call(monkeypatch, owner, name, intruder, skip=0):
    """Runs `intruder` once, as another thread or replica might."""
    original, calls = getattr(owner, name), []

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == skip + 1:
            intruder()
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def test_a_write_does_not_rely_on_a_folder_that_another_has_yet_to_sync(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (fsync(fd), synced.append(os.fstat(fd).st_ino)))

    def overtake():
        write_durably(tmp_path / "new" / "second", b"")
        assert tmp_path.stat().st_ino in synced

    before_next_call(monkeypatch, os, "fsync", overtake)
    write_durably(tmp_path / "new" / "first", b"")
    assert (tmp_path / "new" / "second").exists()


def test_a_stray_upload_does_not_get_a_sound_update_refused(server, monkeypatch):
    """A request that was held up on its way replaces the upload while that is being screened."""
    [a] = server.join("a")
    server.start()
    assignment = a.assignment()
    before_next_call(
        monkeypatch,
        server.aggregator.uploads,
        "stream",
        lambda: ok(a.begin_upload(assignment, "0" * 64, 5)),
        skip=2,
    )
    assert a.deliver(weights(3)).status_code == 409
    assert a.assignment().id == assignment.id
    ok(a.deliver(weights(3)))


def test_a_collector_that_loses_its_turn_deletes_no_newer_model(server, monkeypatch):
    """As when PostgreSQL restarts under it, and other replicas go on."""
    [a] = server.join("a")
    server.start(rounds=2)
    aggregator = server.aggregator
    aggregator.blobs.put(f"jobs/job/models/{'0' * 64}", b"left by a crash")
    needed, calls = garbage_collection.needed_models, []

    @contextmanager
    def out_of_turn(**_):
        monkeypatch.setattr(aggregator.database, "write", write)
        with aggregator.database.read() as session:
            yield session

    def overtaken(session, job):
        calls.append(found := needed(session, job))
        if len(calls) == 1:
            monkeypatch.setattr(aggregator.database, "write", out_of_turn)
        elif len(calls) == 2:
            ok(a.deliver(weights(3)))
            server.settle()
        return found

    write = aggregator.database.write
    monkeypatch.setattr(garbage_collection, "needed_models", overtaken)
    garbage_collection.collect(aggregator)
    server.restart()
    assert server.model()["w"].tolist() == [3] * 4


def test_a_clock_that_is_set_back_does_not_keep_a_failed_device_resting(server):
    [a] = server.join("a")
    server.start()
    ok(a.put(a.assignment(), "failure", error="task_error"))
    server.now -= 86_400
    server.wait(4, alive=[a])
    assert a.assignment().attempt == 2
