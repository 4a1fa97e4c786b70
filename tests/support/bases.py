"""Scripted devices that hold a job's frozen tensors, and send them only when asked."""

import hashlib
from types import SimpleNamespace

import numpy as np

from emberfl_agent.daemon.capabilities import CAN
from emberfl_shared import codec
from emberfl_shared.tensors import to_safetensors
from emberfl_shared.wire.capabilities import Capabilities
from tests.support.scripted import ScriptedDevice, ok

HEAD = {"head": np.arange(4, dtype=np.float32)}
BODY = {"body": np.arange(1000, dtype=np.float32), "scale": np.full(3, 2, np.float64)}
BASE = to_safetensors(BODY)


class Holder(ScriptedDevice):
    def __init__(self, server, name):
        super().__init__(server, name, "task")
        self.capabilities = Capabilities(version="0.3.0", can=CAN)

    @staticmethod
    def under(request):
        return SimpleNamespace(id=request.assignment)

    def build(self):
        assignment = self.assignment()
        layout = {
            name: {"dtype": t.dtype.name, "shape": t.shape, "role": role}
            for role, tensors in (("parameter", HEAD), ("frozen", BODY))
            for name, t in tensors.items()
        }
        sha256 = self.upload(assignment, b"".join(codec.encode(HEAD, {})))
        frozen = hashlib.sha256(BASE).hexdigest()
        return self.put(assignment, "result", sha256=sha256, layout=layout, frozen=frozen)

    def send_part(self, length, content=BASE):
        """Returns how much the aggregator had."""
        request = self.check_in().send_base
        created = ok(self.begin_upload(self.under(request), request.sha256, len(content)))
        offset = int(created.headers["upload-offset"])
        ok(self.patch(self.under(request), request.sha256, offset, content[offset:][:length]))
        return offset

    def send_base(self, content=BASE):
        self.send_part(len(content), content)
        return self.call("PUT", f"/assignments/{self.check_in().send_base.assignment}/base")


def joined(server, *names):
    holders = [Holder(server, name) for name in names]
    for holder in holders:
        ok(holder.enrol(server.token().secret))
        holder.check_in()
    server.devices += holders
    return holders


def begin(server, first, name="job", **settings):
    """Submit a job, whose first model `first` makes, and see it through to its first round."""
    others = [device for device in server.devices if device is not first]
    for device in others:
        device.check_in(pause="too_hot")
    ok(server.submit(name, **settings))
    for device in others:
        device.check_in()
    ok(first.build())
    server.settle()


def stored_bases(server):
    return [key for key in server.blobs() if key.startswith("bases/")]
