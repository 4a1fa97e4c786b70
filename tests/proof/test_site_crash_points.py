"""A site is cut after each of its durable writes, and before and after each of its calls.

Meanwhile it has gone on without the uplink. Its device's work must count exactly once.
"""

import shutil
from contextlib import contextmanager, suppress
from itertools import count
from threading import current_thread

import pytest

from emberfl_aggregator.service.upkeep import inventory
from tests.proof.disk import STRIDES
from tests.support.scripted import Scripted, ok
from tests.support.scripted_site import ScriptedSite

pytestmark = [pytest.mark.slow, pytest.mark.local_stores]


class CutError(Exception):
    pass


class Fuse:
    """It blows at the moment of that number. Only the uplink's writes count."""

    def __init__(self, site, number):
        self.left = number
        site.around = self._around
        write, put = site.aggregator.transaction, site.aggregator.blobs.put

        @contextmanager
        def transaction(**how):
            with write(**how) as tx:
                yield tx
            self._wrote()

        site.aggregator.transaction = transaction
        site.aggregator.blobs.put = lambda *arguments: (put(*arguments), self._wrote())

    def _around(self, request, send):
        reply = send()
        self._moment()
        return reply

    def _wrote(self):
        if current_thread().name.startswith("ThreadPoolExecutor"):
            self._moment()

    def _moment(self):
        self.left -= 1
        if self.left == 0:
            raise CutError


def _prepare(folder):
    """The site has delivered round 1, and run another without the uplink."""
    centre = Scripted(folder / "centre")
    site = ScriptedSite(folder / "site", centre)
    site.join("a")
    site.visit()
    ok(centre.submit(rounds=9, devices_per_round=1, offline_rounds=1, compression="sparse"))
    site.visit(), site.visit(), site.local_round(cut_off=True)
    return site


@pytest.mark.parametrize("stride", STRIDES)
def test_every_local_round_counts_once(tmp_path, stride):
    live, saved = tmp_path / "live", tmp_path / "saved"
    site = _prepare(live)
    servers = (site, centre := site.upstream)

    def restart_from(source, target):
        for server in servers:
            server.aggregator.database.close()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        for server in servers:
            server.restart()

    restart_from(live, saved)
    for number in count(1, stride):
        fuse = Fuse(site, number)
        with suppress(CutError):
            site.visit()
        is_cut, fuse.left = fuse.left <= 0, -1
        if is_cut:
            site.restart()
            assert not inventory.verify(site.urls).faults, f"cut at moment {number}"
            site.local_round(), site.local_round(cut_off=True)
        site.visit(), site.visit()
        counted, done = centre.model()["w"][0], site.job()["rounds_done"]
        assert counted == pytest.approx(done, abs=0.4), f"cut at moment {number}"
        if not is_cut:
            break
        restart_from(saved, live)
    assert number > 12
