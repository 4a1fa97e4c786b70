"""Devices that mask, and key holders with real ledgers, for scripted and for real aggregators."""

import hashlib

from emberfl_agent.daemon.capabilities import CAN
from emberfl_agent.key_holder.ledger import Ledger
from emberfl_shared.privacy.upload import Trained, mask
from emberfl_shared.wire.capabilities import Capabilities
from emberfl_shared.wire.masking import PART_BYTES, FrozenSet, RefusedSetError
from emberfl_shared.wire.protocol import Result
from tests.support.masked import layout_of, secret_of
from tests.support.scripted import ScriptedDevice, ok
from tests.support.warm import WarmAgent, run_agent

SECURE = {"privacy": {"secure_aggregation": True}}
CAPABLE = Capabilities(version="0.3.0", can=CAN)


class MaskingDevice(ScriptedDevice):
    def __init__(self, server, name, task="task"):
        super().__init__(server, name, task)
        self.capabilities = CAPABLE

    def masked(self, assignment, change=None, **figures):
        """The upload and the result. `change` is added to the tensor `w`."""
        update = None
        if change is not None:
            base = self.base(assignment)
            moved = (base["w"] + change).astype(base["w"].dtype)
            update, figures = Trained(layout_of(base), base, {"w": moved}), {"samples": 1} | figures
        chunks, result = mask(assignment, secret_of(self.name), Result(**figures), update)
        return b"".join(chunks), result

    def hand_in(self, assignment, content, result):
        said = result.model_dump(mode="json") | {"sha256": self.upload(assignment, content)}
        return self.put(assignment, "result", **said)

    def send(self, change=None, **figures):
        assignment = self.assignment()
        return self.hand_in(assignment, *self.masked(assignment, change, **figures))


class ScriptedHolder(ScriptedDevice):
    def __init__(self, server, name, folder):
        super().__init__(server, name, None)
        self.ledger = Ledger(folder / f"{name}.ledger")
        self.key = self.ledger.create()

    def enrol(self, secret):
        body = {"name": self.name, "credential": self.credential, "holder_key": self.key}
        return self.server.http.post("/enrolment", json=body | {"join_secret": secret, "tasks": []})

    def check_in(self, **extra):
        return super().check_in(tasks=[], **extra)

    def frozen(self, name):
        return FrozenSet(**ok(self.call("GET", f"/sets/{name}")).json())

    def answer(self, alter=lambda content: content):
        """Each set that awaits it. Returns them."""
        sets = {name: self.frozen(name) for name in self.check_in().sets}
        for name, frozen in sets.items():
            try:
                content = alter(b"".join(self.ledger.answer(frozen)))
            except RefusedSetError as error:
                said = {"refusal": error.refusal, "devices": error.devices}
            else:
                said = {"sha256": hashlib.sha256(content).hexdigest()}
                for number in range(frozen.parts_held, -(-len(content) // PART_BYTES)):
                    part = content[number * PART_BYTES :][:PART_BYTES]
                    ok(self.call("PUT", f"/sets/{name}/parts/{number}", content=part))
            ok(self.call("PUT", f"/sets/{name}/answer", json=said))
        return list(sets.values())


def join_masking(server, *names):
    server.devices += (joined := [_joined(MaskingDevice(server, name)) for name in names])
    return joined


def join_holder(server, name="holder"):
    return _joined(ScriptedHolder(server, name, server.state.parent))


def _joined(party):
    ok(party.enrol(party.server.token().secret))
    party.check_in()
    return party


def add_key_holder(fleet, name="holder"):
    """A real one, which is not among `fleet.agents`."""
    holder = WarmAgent(fleet.folder / name, name)
    joined = run_agent("join", fleet.token(), "--home", holder.home, "--name", name, "--key-holder")
    assert joined.returncode == 0, joined.stdout
    fleet.callback(holder.cut)
    holder.start()
    return holder
