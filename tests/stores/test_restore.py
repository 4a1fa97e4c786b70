"""What a restore may not bring back."""

import shutil
from contextlib import closing

import pytest
from click.testing import CliRunner

from emberfl_aggregator.server.serving import _keep_the_revoked_out
from emberfl_aggregator.service.access import credentials, revocations, sessions
from emberfl_aggregator.service.refusals import UnauthenticatedError
from emberfl_aggregator.service.upkeep import backup as backups
from emberfl_aggregator.store.blobs import FolderStore
from emberfl_aggregator.store.stores import Stores
from emberfl_cli.main import main
from emberfl_shared.wire.trust import hash_secret
from tests.support.fleet import Fleet
from tests.support.scripted import Scripted, ScriptedDevice, ok, weights

pytestmark = pytest.mark.slow

DOUBT = "not all that was revoked since may be known"


def restore(backup, state, **places):
    options = [f"--{key}={value}" for key, value in {"state": state, **places}.items()]
    done = CliRunner().invoke(main, ["restore", str(backup), *options])
    assert done.exit_code == 0, done.output
    return Scripted(state, **places), done.stderr


def new_token(server, name):
    return ok(server.call("POST", "/tokens", json={"kind": "operator", "name": name})).json()[
        "token"
    ]


def lets_in(server, token):
    return server.http.get("/jobs", headers={"authorization": f"Bearer {token}"}).is_success


@pytest.mark.parametrize(
    "left",
    ["everything", "all but the database", "a folder set aside", "a later backup", "a bucket"],
)
def test_whoever_was_revoked_since_stays_out(tmp_path, left, request):
    places = request.getfixturevalue("shared_stores") if left == "a bucket" else {}
    state, backup, target = tmp_path / "live/state", tmp_path / "backups/1", tmp_path / "new/state"
    server = Scripted(state, **places)
    server.join("stolen", "honest")
    leaked, kept = new_token(server, "leaked"), new_token(server, "kept")
    credentials.set_operator_token(server.aggregator, "replaced", "profile")
    backups.back_up(server.urls, backup)
    ok(server.call("DELETE", "/tokens/leaked"))
    ok(server.call("POST", "/devices/stolen/revoke"))
    credentials.set_operator_token(server.aggregator, "its successor", "profile")
    if left == "a later backup":
        backups.back_up(server.urls, tmp_path / "backups/2")
    server.aggregator.database.close()
    if left == "all but the database":
        (state / "emberfl.db").unlink()
        shutil.rmtree(state / "blobs")
        target = state
    elif left == "a folder set aside":
        state.rename(state.with_name("broken"))
        target = state
    elif left != "everything":
        shutil.rmtree(state)

    restored, said = restore(backup, target)
    assert [lets_in(restored, token) for token in (leaked, "replaced", kept)] == [0, 0, 1]
    assert [d["name"] for d in restored.fleet().values() if d["state"] == "revoked"] == ["stolen"]
    assert "the token leaked was revoked" in said and "the device stolen was revoked" in said
    assert (DOUBT in said) == (left not in ("everything", "a bucket"))


def test_a_revocation_that_only_the_database_knows_is_recorded_at_start(tmp_path, monkeypatch):
    server = Scripted(tmp_path / "live/state")
    server.join("stolen", "honest")
    backups.back_up(server.urls, tmp_path / "backup")
    with monkeypatch.context() as crash:
        crash.setattr(revocations, "record", lambda *_: None)
        ok(server.call("POST", "/devices/stolen/revoke"))
    stores = Stores(server.urls)
    with closing(stores.database):
        _keep_the_revoked_out(stores)
    restored, _ = restore(tmp_path / "backup", tmp_path / "new/state")
    assert [d["name"] for d in restored.fleet().values() if d["state"] == "revoked"] == ["stolen"]


def test_sessions_links_and_join_tokens_end(tmp_path):
    server = Scripted(tmp_path / "state")
    cookie, joining = sessions.log_in(server.aggregator, "the-operator"), server.token().secret
    caller = credentials.identify_caller(server.aggregator, hash_secret("the-operator"))
    link, _ = sessions.create_link(server.aggregator, caller)
    shutil.copytree(server.state, tmp_path / "by hand")
    backups.back_up(server.urls, tmp_path / "backup")

    restored, said = restore(tmp_path / "by hand", tmp_path / "new")
    assert DOUBT in said
    for copy in (restored, Scripted(tmp_path / "backup")):
        assert ScriptedDevice(copy, "a", "task").enrol(joining).status_code == 401
        for act, secret in ((sessions.identify, cookie), (sessions.log_in, link)):
            with pytest.raises(UnauthenticatedError):
                act(copy.aggregator, secret)


def test_devices_hold_what_they_say_and_not_what_the_backup_remembers(tmp_path):
    server = Scripted(tmp_path / "state")
    (device,) = server.join("a")
    server.start(rounds=9)

    def promote_and_fetch(value):
        ok(device.deliver(weights(value)))
        server.settle()
        ok(server.call("POST", "/jobs/job/promote"))
        shelf = {"held": [promotion.model_dump() for promotion in device.check_in().promotions]}
        device.check_in(shelf=shelf)
        return shelf

    promote_and_fetch(1)
    assert server.fleet()["a"]["models"] == {"job": 1}
    backups.back_up(server.urls, tmp_path / "backup")
    shelf = promote_and_fetch(2)
    device.server, said = restore(tmp_path / "backup", tmp_path / "new")
    assert "round 1 of job is the promoted one" in said
    assert device.server.fleet()["a"]["models"] == {}
    assert [promotion.round for promotion in device.check_in(shelf=shelf).promotions] == [1]
    assert device.server.fleet()["a"]["models"] == {"job": 2}


def test_a_revocation_holds_though_it_cannot_be_noted(tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise OSError("full")

    server = Scripted(tmp_path)
    token = new_token(server, "leaked")
    monkeypatch.setattr(FolderStore, "put", fail)
    ok(server.call("DELETE", "/tokens/leaked"))
    assert not lets_in(server, token) and "may not learn of a revocation" in caplog.text


@pytest.mark.local_stores
def test_a_database_that_is_put_back_by_hand_revives_no_token(tmp_path):
    server = Scripted(tmp_path / "aggregator")
    new_token(server, "leaked")
    server.aggregator.database.close()
    older = (server.state / "emberfl.db").read_bytes()
    ok(server.call("DELETE", "/tokens/leaked"))
    server.aggregator.database.close()
    (server.state / "emberfl.db").write_bytes(older)
    with Fleet(tmp_path) as fleet:
        assert [token.name for token in fleet.client.tokens()] == ["operator"]
