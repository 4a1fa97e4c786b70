"""Two real aggregators as peers, of which one can be reached."""

import pytest

from tests.support.fleet import Fleet, events, wait_for

pytestmark = pytest.mark.slow


def test_peers_train_through_a_kill_and_part_with_clear_errors(tmp_path):
    with (
        Fleet(tmp_path / "host") as host,
        Fleet(tmp_path / "caller", "--peer", host.token()) as caller,
    ):
        pair = (host, caller)
        for number, fleet in enumerate(pair):
            fleet.add(f"device-{number}")
            wait_for(lambda fleet=fleet: any(link.reachable for link in fleet.client.links()))
        (name,) = (link.name for link in host.client.links())

        host.submit(rounds=2)
        wait_for(lambda: "waiting for the model of" in (host.client.job("job").reason or ""))
        host.aggregator.cut()
        caller.submit(rounds=2)
        host.aggregator.start()
        views = [fleet.finish() for fleet in pair]
        assert len({view.rounds[-1].model_sha256 for view in views}) == 1
        assert views[0].peers == {name: "last counted in round 2"}

        for seed, fleet in enumerate(pair):
            fleet.submit("other", seed=seed)
        for fleet in pair:
            (state,) = fleet.finish("other").peers.values()
            assert state == "not counted; the two jobs differ in seed"

        host.client.steer_device(name, "revoke")
        trouble = wait_for(lambda: caller.client.links()[0].trouble)
        assert "the peer refuses this aggregator" in trouble and "revoked" in trouble
        caller.submit("alone")
        assert caller.finish("alone").rounds_done == 1
        assert not any(events(fleet.aggregator, "peer_missed") for fleet in pair)
