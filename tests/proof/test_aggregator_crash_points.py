"""A real `emberfl serve` is recorded from its start through two jobs, and cut at each sync."""

import hashlib
from contextlib import closing
from functools import partial

import httpx
import numpy as np
import pytest
from sqlalchemy.exc import DBAPIError

from emberfl_aggregator.store.blobs import FolderStore
from emberfl_cli.local import LocalAggregator
from emberfl_shared import codec
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.trust import PROFILE_FILE, Profile
from tests.proof.disk import FATES, STRIDES, Recorder
from tests.support.fleet import events, wait_for
from tests.support.scripted import RIGHT, Scripted, ScriptedDevice, ok, weights

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]

GAINS = {"a": [8, 0, 0, 0], "b": [0, 8, 0, 0]}
# Two jobs at once, both with the default defences.
JOBS = {"job": {"reproducible": True}, "other": {}}


class Real(Scripted):
    """The same calls, to a process."""

    def __init__(self, process):
        self.process, self.devices = process, []
        profile = Profile.model_validate_json((process.state / PROFILE_FILE).read_bytes())
        self._operator = {"authorization": f"Bearer {profile.token}"}
        self.http = httpx.Client(
            base_url=f"{profile.url}/v1", verify=profile.ssl_context(), trust_env=False, timeout=60
        )

    def call(self, method, path, **options):
        return self.http.request(method, path, headers=self._operator, **options)


def record(recorder):
    """Each promise is a check that a restarted aggregator must pass, if given the devices."""
    process = LocalAggregator(recorder.folder / "state", "--heartbeat=600")
    process.environment |= recorder.environment
    recorder.callback(process.cut)
    process.start()
    server, promise = Real(process), recorder.promise
    recorder.callback(server.http.close)
    promise(partial(keeps_file, PROFILE_FILE, (process.state / PROFILE_FILE).read_bytes()))
    devices = [ScriptedDevice(server, name, "task") for name in GAINS]
    for device in devices:
        ok(device.enrol(server.token().secret))
        promise(partial(knows, device))
    for name in JOBS:
        submit(server, name)
        promise(partial(Scripted.job, name=name))
    for _ in range(len(JOBS) * (1 + len(devices))):
        work(promise, *wait_for(lambda: next(in_hand(devices), None)))
    wait_for(lambda: len(events(process, "job_finished")) == len(JOBS))
    promise(has_finished)
    assert process.stop() == 0  # SQLite now folds its log into the database.
    return devices


def submit(server, name):
    ok(server.submit(name, rounds=1, devices_per_round=2, **JOBS[name]))


def in_hand(devices):
    return ((device, assignment) for device in devices if (assignment := device.assignment()))


def work(promise, device, assignment):
    if assignment.kind == "initialize":
        promise(partial(counts, device, assignment, ok(device.initialize(weights(), {})).request))
        return
    in_detail = assignment.job == "job"
    for step in (1, 2) if in_detail and device.name == "a" else ():
        ok(device.checkpoint(assignment, step, b"step %d" % step))
        promise(partial(keeps_checkpoint, device, assignment, step))
    content = update(device, assignment)
    sha256, sent = hashlib.sha256(content).hexdigest(), 0
    ok(device.begin_upload(assignment, sha256, len(content)))
    for part in (content[:20], content[20:]) if in_detail and device.name == "b" else [content]:
        ok(device.patch(assignment, sha256, sent, part))
        sent += len(part)
        promise(partial(keeps_part, device, assignment, content, sent))
    reply = ok(device.put(assignment, "result", sha256=sha256, samples=1, label_check=RIGHT))
    promise(partial(counts, device, assignment, reply.request))


def update(device, assignment):
    base = device.base(assignment)
    return b"".join(codec.encode({"w": base["w"] + np.float32(GAINS[device.name])}, base))


def keeps_file(name, content, server):
    assert (server.state / name).read_bytes() == content


def knows(device, _server):
    device.check_in()


def keeps_checkpoint(device, assignment, step, _server):
    if (now := device.assignment()) and now.id == assignment.id:
        assert now.checkpoint and now.checkpoint.step >= step
        path = f"/assignments/{now.id}/checkpoints/{now.checkpoint.sha256}"
        assert ok(device.call("GET", path)).content == b"step %d" % now.checkpoint.step


def keeps_part(device, assignment, content, sent, _server):
    """Its bytes are checked when the update is handed in."""
    reply = device.begin_upload(assignment, hashlib.sha256(content).hexdigest(), len(content))
    assert reply.status_code == 410 or int(ok(reply).headers["upload-offset"]) >= sent


def counts(device, assignment, request, server):
    """The device is not asked for it again, and sends it again as if the reply had been lost."""
    assert assignment.id not in device.check_in().keep
    ok(server.http.put(request.url.path[3:], content=request.content, headers=request.headers))


def has_finished(server):
    assert {server.job(name)["state"] for name in JOBS} == {"finished"}


def recover(cut, folder, devices):
    state = cut.restore(folder) / "state"
    FolderStore(state / "blobs").drop_unfinished()
    server = Scripted(state)
    with closing(server.aggregator.database):
        for device in devices:
            device.server = server
        for check in cut.promises:
            check(server)
        play_on(server, devices)
        has_finished(server)
        rounds = [round_ for name in JOBS for round_ in server.job(name)["rounds"]]
        assert [round_["delivered"] for round_ in rounds] == [["a", "b"]] * len(JOBS)
        assert [server.model(name)["w"].tolist() for name in JOBS] == [[4, 4, 0, 0]] * len(JOBS)
        return [round_["model_sha256"] for round_ in rounds], server.blobs()


def play_on(server, devices):
    """With no retries, so that an update which is refused or asked for again is a failure."""
    joined = server.fleet()
    for device in devices:
        if device.name not in joined:
            ok(device.enrol(server.token().secret))
    for name in JOBS:
        submit(server, name)
    server.settle()
    while found := next(in_hand(devices), None):
        device, assignment = found
        assert assignment.attempt == 1
        if assignment.kind == "initialize":
            ok(device.initialize(weights(), {}))
        else:
            sha256 = device.upload(assignment, update(device, assignment))
            ok(device.put(assignment, "result", sha256=sha256, samples=1, label_check=RIGHT))
        server.settle()


def is_after_a_checkpoint(cut):
    return any(getattr(check, "func", None) is keeps_checkpoint for check in cut.promises)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    with Recorder(tmp_path_factory.mktemp("recorded") / "disk") as recorder:
        return recorder, record(recorder)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("stride", STRIDES)
def test_a_cut_at_any_sync_ends_in_the_same_model(recording, tmp_path, fate, stride):
    recorder, devices = recording
    cuts = list(recorder.cuts(fate))
    print(f"{len(recorder.syncs())} syncs, {len(cuts)} restarts")
    assert len(cuts) > 40
    from_nothing = recover(cuts[0], tmp_path / "0", devices)
    for number, cut in reversed(list(enumerate(cuts))[1::stride]):
        print(cut.title)
        assert recover(cut, tmp_path / str(number), devices) == from_nothing


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "where"),
    [
        ("sqlite", "*/emberfl.db-wal"),
        ("sqlite", "*/emberfl.db"),
        ("file", "*/uploads/*/*"),
        ("file", "*/models/*"),
        ("folder", "*/uploads/*"),
        ("folder", "*/uploads"),
        ("folder", "*/models"),
    ],
)
def test_it_fails_without_a_sync(recording, tmp_path, kind, where):
    recorder, devices = recording
    cuts = recorder.cuts(
        "nothing", removed=lambda sync: sync.kind == kind and sync.path.match(where)
    )
    *cuts, last = cuts
    saved = next((cut for cut in cuts if is_after_a_checkpoint(cut)), last)
    with pytest.raises((AssertionError, DBAPIError, EmberError)):
        for number, cut in enumerate([saved, last]):
            recover(cut, tmp_path / str(number), devices)
