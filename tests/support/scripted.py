"""The real application, database and store in this process, with a clock that the test moves.

Its devices are scripted: they speak the protocol, and send whatever tensors they are told to.
"""

import atexit
import base64
import hashlib
from contextlib import ExitStack
from functools import cache

import numpy as np
from anyio.from_thread import start_blocking_portal
from fastapi.testclient import TestClient

from emberfl_aggregator.service.access import credentials
from emberfl_aggregator.service.context import Aggregator, Heartbeats
from emberfl_aggregator.service.upkeep import background
from emberfl_aggregator.store.stores import Stores, StoreUrls
from emberfl_aggregator.web.app import create_app
from emberfl_aggregator.web.middleware.limits import MAX_BODY_BYTES
from emberfl_shared import codec
from emberfl_shared.tensors import from_safetensors
from emberfl_shared.wire.protocol import TUS_CONTENT_TYPE, TUS_VERSION, Orders
from emberfl_shared.wire.trust import JoinToken, Trust, new_secret
from tests.support import shortcuts

OPERATOR = {"authorization": "Bearer the-operator"}
PLAIN = {"late_rounds": 0, "guard": False, "quarantine": False}  # FedAvg and nothing more
# Label checks, of an honest device and of one whose labels are all one too high.
RIGHT = [(label, label, 45) for label in range(4)] + [(0, 1, 5), (2, 0, 5), (3, 2, 5)]
SHIFTED = [((label + 1) % 4, called, count) for label, called, count in RIGHT]


def weights(value=0.0):
    return {"w": np.full(4, value, np.float32)}


def ok(reply):
    assert reply.is_success, reply.text
    return reply


@cache
def _event_loop():
    """The test client would start one, and its threads, for each request."""
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(start_blocking_portal())


class Scripted:
    def __init__(self, state, replica_of=None, **urls):
        """`urls` are keywords of `StoreUrls`. A replica shares its original's stores and clock."""
        self.state = state
        state.mkdir(parents=True, exist_ok=True)
        self.urls = replica_of.urls if replica_of else StoreUrls(state, **urls)
        if not self.urls.database:
            shortcuts.put_empty_database(state)
        self._time = replica_of._time if replica_of else [1_800_000_000.0]
        self.devices = []
        self.aggregator = None
        self.restart()

    @property
    def now(self):
        return self._time[0]

    @now.setter
    def now(self, time):
        self._time[0] = time

    def restart(self, after=0):
        """Nothing but the stores is carried over."""
        if self.aggregator:
            self.aggregator.database.close()
        self.now += after
        trust = Trust(ca=None, server_name=None)
        stores = Stores(self.urls)
        shortcuts.share_compiled_statements(stores.database)
        stores.claim()
        self.aggregator = Aggregator(
            stores, ["https://localhost"], trust, Heartbeats(), lambda: self.now
        )
        credentials.set_operator_token(self.aggregator, "the-operator")
        self.http = TestClient(create_app(self.aggregator), base_url="https://localhost/v1")
        self.http.portal = _event_loop()
        background.sweep(self.aggregator, forgive=True)

    def call(self, method, path, **options):
        return self.http.request(method, path, headers=OPERATOR, **options)

    def settle(self):
        background.sweep(self.aggregator)
        background.do_chores(self.aggregator)

    def wait(self, seconds, alive=()):
        """Let time pass, with the devices in `alive` checking in."""
        until = self.now + seconds
        while self.now < until:
            self.now = min(until, self.now + 4)
            for device in alive:
                device.check_in()
            background.sweep(self.aggregator)
            background.do_chores(self.aggregator, collect=self.now == until)

    def token(self, **request):
        return JoinToken.decode(ok(self.call("POST", "/tokens", json=request)).json()["token"])

    def join(self, *names, task="task"):
        joined = [ScriptedDevice(self, name, task) for name in names]
        for device in joined:
            ok(device.enrol(self.token().secret))
            device.check_in()
        self.devices += joined
        return joined

    def submit(self, name="job", **settings):
        defaults = {"task": "task", "rounds": 1, "deadline": 100, "final_evaluation": False}
        defaults["devices_per_round"] = max(1, len(self.devices))
        return self.call("POST", "/jobs", json={"name": name, **defaults, **settings})

    def start(self, model=None, roles=None, **settings):
        """Submit a job, and see it through to its first training round."""
        ok(self.submit(**settings))
        first = next(device for device in self.devices if device.assignment())
        ok(first.initialize(weights() if model is None else model, roles or {}))
        self.settle()

    def job(self, name="job"):
        return ok(self.call("GET", f"/jobs/{name}")).json()

    def model(self, name="job", **query):
        return from_safetensors(ok(self.call("GET", f"/jobs/{name}/model", params=query)).content)

    def fleet(self):
        return {
            device["name"]: device for device in ok(self.call("GET", "/devices")).json()["items"]
        }

    def blobs(self, store=""):
        """Their keys, in the main store or in the checkpoint store of that name."""
        blobs = self.aggregator.uploads.stores[store]

        def below(key, depth):
            children = (f"{key}/{name}" for name in blobs.children(key))
            return (
                [found for child in children for found in below(child, depth - 1)]
                if depth
                else [key]
            )

        depths = {"jobs": 3, "uploads": 2, "promoted": 1, "inbox": 1, "bases": 1, "sets": 3}
        return sorted(key for folder, depth in depths.items() for key in below(folder, depth))


class ScriptedDevice:
    def __init__(self, server, name, task):
        self.server, self.name, self.task = server, name, task
        self.credential = new_secret()
        self.boots = 0
        self.telemetry = {}
        self.code = None  # as an agent that does not say
        self.capabilities = None  # as one of 0.1.0

    def call(self, method, path, headers=None, **options):
        headers = {"authorization": f"Bearer {self.credential}", **(headers or {})}
        return self.server.http.request(method, f"/device{path}", headers=headers, **options)

    def enrol(self, secret):
        body = {"name": self.name, "credential": self.credential, "tasks": [self.task]}
        return self.server.http.post("/enrolment", json=body | {"join_secret": secret})

    def check_in(self, **extra):
        body = {"run": f"run-{self.boots}", "tasks": [self.task], "telemetry": self.telemetry}
        body["task_codes"] = {} if self.code is None else {self.task: self.code}
        if self.capabilities:
            body["capabilities"] = self.capabilities.model_dump()
            body["capabilities_digest"] = self.capabilities.digest()
        return Orders(**ok(self.call("POST", "/check-in", json=body | extra)).json())

    def reboot(self):
        self.boots += 1
        return self.check_in()

    def assignment(self):
        return self.check_in().assignment

    def put(self, assignment, what, **body):
        return self.call("PUT", f"/assignments/{assignment.id}/{what}", json=body)

    def begin_upload(self, assignment, sha256, length, more=""):
        headers = {
            "tus-resumable": TUS_VERSION,
            "upload-length": str(length),
            "upload-metadata": f"sha256 {base64.b64encode(sha256.encode()).decode()}{more}",
        }
        return self.call("POST", f"/assignments/{assignment.id}/uploads", headers)

    def patch(self, assignment, sha256, offset, content):
        headers = {
            "tus-resumable": TUS_VERSION,
            "upload-offset": str(offset),
            "content-type": TUS_CONTENT_TYPE,
        }
        path = f"/assignments/{assignment.id}/uploads/{sha256}"
        return self.call("PATCH", path, headers, content=content)

    def upload(self, assignment, content, more=""):
        sha256 = hashlib.sha256(content).hexdigest()
        created = ok(self.begin_upload(assignment, sha256, len(content), more))
        offset = int(created.headers["upload-offset"])
        for at in range(offset, max(len(content), offset + 1), MAX_BODY_BYTES):
            ok(self.patch(assignment, sha256, at, content[at : at + MAX_BODY_BYTES]))
        return sha256

    def base(self, assignment):
        reply = self.call("GET", f"/assignments/{assignment.id}/models/{assignment.model}")
        return codec.decode([ok(reply).content], {})

    def initialize(self, model, roles):
        assignment = self.assignment()
        layout = {
            name: {"dtype": t.dtype.name, "shape": t.shape, "role": roles.get(name, "parameter")}
            for name, t in model.items()
        }
        sent = {name: tensor for name, tensor in model.items() if name not in assignment.provided}
        sha256 = self.upload(assignment, b"".join(codec.encode(sent, {})))
        code = {f"task_{key}": value for key, value in (self.code or {"version": "1"}).items()}
        return self.put(assignment, "result", sha256=sha256, layout=layout, **code)

    def stage(self, tensors, assignment):
        """Upload an update without handing it in."""
        return self.upload(assignment, b"".join(codec.encode(tensors, self.base(assignment))))

    def deliver(self, tensors, samples=1, **result):
        assignment = self.assignment()
        sha256 = self.stage(tensors, assignment)
        return self.put(assignment, "result", sha256=sha256, samples=samples, **result)

    def checkpoint(self, assignment, step, content, **progress):
        return self.put(
            assignment,
            "checkpoint",
            checkpoint={"step": step, "sha256": self.upload(assignment, content, ",checkpoint")},
            progress={"assignment": assignment.id, "step": step, "saved_step": step, **progress},
            telemetry=self.telemetry,
        )
