import errno
import itertools
import os
import shutil
import sqlite3
from contextlib import closing

import alembic.command
import pytest
from sqlalchemy import event

from emberfl_aggregator.store.blobs import read
from emberfl_aggregator.store.database import alembic_config, open_sqlite
from emberfl_shared.errors import EmberError
from tests.support.scripted import Scripted, ok, weights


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


@pytest.mark.slow
def test_a_kill_between_any_two_durable_steps_ends_in_the_same_model(tmp_path, monkeypatch):
    """The state folder is copied at each sync and commit, which is what SIGKILL would leave."""
    server = Scripted(tmp_path / "whole")
    a, b = server.join("a", "b")
    server.start(rounds=2)
    numbers, fsync = itertools.count(), os.fsync

    def freeze(*_):
        if server.job_is_in_round_one:
            shutil.copytree(server.state, tmp_path / f"cut-{next(numbers)}")

    server.job_is_in_round_one = True
    event.listen(server.aggregator.database.engine, "commit", freeze)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: (freeze(), fsync(descriptor)))
        ok(a.deliver(weights(1)))
        ok(b.deliver(weights(5)))
        server.settle()
    server.job_is_in_round_one = False
    play_on(server, a, b)
    assert server.model()["w"].tolist() == [6] * 4

    cuts = list(tmp_path.glob("cut-*"))
    assert len(cuts) > 20
    for folder in cuts:
        a.server = b.server = restarted = Scripted(folder)
        play_on(restarted, a, b)
        assert (
            restarted.job()["rounds"][-1]["model_sha256"]
            == (server.job()["rounds"][-1]["model_sha256"])
        )
        assert restarted.blobs() == server.blobs()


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
