"""A site is cut after each of its durable writes, and before and after each of its calls.

Meanwhile it has gone on without the uplink. Its device's work must count exactly once.
"""

from contextlib import contextmanager
from itertools import count
from threading import current_thread

import pytest

from emberfl_aggregator.service.upkeep import inventory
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


def _run(folder, number, compression):
    """The model, the local rounds, and whether the cut came."""
    centre = Scripted(folder / "centre")
    site = ScriptedSite(folder / "site", centre)
    site.join("a")
    site.visit()
    ok(centre.submit(rounds=9, devices_per_round=1, offline_rounds=1, compression=compression))
    site.visit(), site.visit(), site.local_round(cut_off=True)
    fuse = Fuse(site, number)
    try:
        site.visit()
    except CutError:
        site.restart(), centre.restart()
        site.local_round(), site.local_round(cut_off=True)
    site.around, is_cut, fuse.left = lambda request, send: send(), fuse.left <= 0, -1
    site.visit(), site.visit()
    assert not inventory.verify(site.urls).faults
    return centre.model()["w"][0], site.job()["rounds_done"], is_cut


@pytest.mark.parametrize(
    "compression", ["lossless", pytest.param("sparse", marks=pytest.mark.long)]
)
def test_every_local_round_counts_once(tmp_path, compression):
    for number in count(1):
        counted, done, is_cut = _run(tmp_path / str(number), number, compression)
        assert counted == pytest.approx(done, abs=0.4), f"cut at moment {number}"
        if not is_cut:
            break
    assert number > 12
