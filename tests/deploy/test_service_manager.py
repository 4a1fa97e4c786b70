"""The real agent and aggregator, with this test in systemd's place."""

import secrets
import socket

import pytest

from emberfl_cli.local import LocalAggregator


def agent(fleet):
    return fleet.add("pi", start=False)


def aggregator(fleet):
    return LocalAggregator(fleet.folder / "second")


@pytest.mark.slow
@pytest.mark.parametrize(("make", "abstract"), [(agent, False), (aggregator, True)])
def test_a_service_says_that_it_is_up_alive_and_stopping(fleet, tmp_path, make, abstract):
    address = f"@{secrets.token_hex(8)}" if abstract else str(tmp_path / "notify")
    service = make(fleet)
    service.environment |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "600000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(address.replace("@", "\0"))
        manager.settimeout(120)
        fleet.callback(service.cut)
        service.start()
        assert [manager.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
        assert service.stop() == 0
        while (state := manager.recv(64)) == b"WATCHDOG=1":
            pass
        assert state == b"STOPPING=1"
