"""docs/openapi.json describes what the routes really do."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import MutableMapping
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from emberfl_aggregator.service.context import Heartbeats
from emberfl_shared.wire.protocol import TUS_CONTENT_TYPE
from tests.support import api_description
from tests.support.scripted import OPERATOR, PLAIN, ok, weights
from tests.support.served import Served

EXAMPLES = 16  # for each operation


def test_the_description_is_in_step_with_the_routes(server):
    in_step = api_description.FILE.read_text() == api_description.text_for(server)
    assert in_step, "run scripts/describe-api"


class World:
    """A device with work and a checkpoint in a job's second round, so that calls get past 404."""

    def __init__(self, served, name, calls):
        [device] = served.join(name, task=name)
        ok(served.submit(name, task=name, rounds=9, devices_per_round=1, **PLAIN))
        ok(device.initialize(weights(), {}))
        served.settle()
        ok(device.deliver(weights(1), loss=1, evaluation={"samples": 1, "metrics": {"m": 1}}))
        served.settle()
        promoted = ok(served.call("POST", f"/jobs/{name}/promote")).json()["sha256"]
        work = device.assignment()
        ok(device.checkpoint(work, 1, b"sealed"))
        hashes = {"download_model": work.model, "download_promotion": promoted}
        sha256 = hashes.get(name, hashlib.sha256(b"sealed").hexdigest())
        self.as_device = {"authorization": f"Bearer {device.credential}", "tus-resumable": "1.0.0"}
        self.in_path = {"name": name, "assignment": work.id, "number": 2, "sha256": sha256}
        self.in_body = {"task": name, "sha256": sha256, "assignment": work.id}
        self.in_body["join_secret"] = served.token(uses=calls).secret
        self.in_headers = {
            "upload-metadata": f"sha256 {base64.b64encode(b'0' * 64).decode()}",
            "upload-offset": "6",
        }

    def aim(self, case):
        replace(case.path_parameters, self.in_path)
        replace(case.body, self.in_body)
        replace(case.headers, self.in_headers)


def replace(generated, real):
    if isinstance(generated, MutableMapping):
        for key, value in list(generated.items()):
            replace(value, real)
            generated[key] = real.get(key, value)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_schemathesis_finds_no_server_error_and_no_mismatch(tmp_path, monkeypatch):
    import schemathesis
    from schemathesis.specs.openapi import checks

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    schemathesis.serializer.alias(TUS_CONTENT_TYPE, "application/octet-stream")
    schema = schemathesis.openapi.from_dict(json.loads(api_description.FILE.read_text()))
    conformance = [
        schemathesis.checks.not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_headers_conformance,
        checks.response_schema_conformance,
    ]
    statuses, drained = Counter(), set()

    def exercise(served, operation):
        name = operation.definition.raw["operationId"]
        world = World(served, name, EXAMPLES)
        headers = world.as_device if operation.path.startswith("/v1/device/") else OPERATOR
        served.aggregator.stopping = name == "stream_events"  # so that the stream ends
        valid = operation.as_strategy()
        invalid = operation.as_strategy(schemathesis.GenerationMode.NEGATIVE)
        takes_input = operation.definition.raw.keys() & {"parameters", "requestBody"}

        @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
        @given(valid | invalid if takes_input else valid, st.sampled_from([True, True, False]))
        def check(case, aimed):
            if aimed:
                world.aim(case)
            reply = case.call(base_url=served.url, headers=headers)
            case.validate_response(reply, checks=conformance)
            statuses[name, reply.status_code // 100] += 1

        check()
        served.settle()
        ok(served.call("GET", f"/jobs/{name}"))
        served.call("POST", f"/jobs/{name}/cancel")
        # A call may have enrolled a peer, for which the next world's rounds would wait.
        for device in served.fleet().keys() - drained:
            served.call("POST", f"/devices/{device}/drain")
            drained.add(device)

    with closing(Served(tmp_path)) as served:
        served.aggregator.heartbeats = Heartbeats(heartbeat=0.001)  # so that no check-in is held
        for found in schema.get_all_operations():
            exercise(served, found.ok())
    print(f"{statuses.total()} calls: {statuses}")
    assert sum(kind == 2 for _, kind in statuses) >= 30, "few calls got past their validation"
