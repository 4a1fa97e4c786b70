"""A key holder's calls, against a mock aggregator."""

import asyncio
import hashlib
import json

import httpx
import pytest

from emberfl_agent.daemon import key_holding
from emberfl_shared.client.link import Link
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.protocol import PROBLEM_CONTENT_TYPE, Result
from emberfl_shared.wire.trust import Trust
from tests.support import masked

ADDRESS = "https://aggregator.invalid"


class Aggregator:
    """It has one set, `known`. The reply to the second part is lost."""

    def __init__(self, frozen):
        self.frozen, self.parts, self.answers = frozen, [], []

    def __call__(self, request):
        path = request.url.path
        if "known" not in path:
            problem = json.dumps({"title": "", "status": 410, "detail": "it was given up"})
            return httpx.Response(410, text=problem, headers={"content-type": PROBLEM_CONTENT_TYPE})
        if request.method == "GET":
            frozen = self.frozen.model_copy(update={"parts_held": len(self.parts)})
            return httpx.Response(200, text=frozen.model_dump_json())
        if path.endswith("/answer"):
            self.answers.append(json.loads(request.content))
            return httpx.Response(204)
        assert path.endswith(f"/parts/{len(self.parts)}")
        self.parts.append(request.content)
        return httpx.Response(502 if len(self.parts) == 2 else 204)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(key_holding, "PART_BYTES", 8)
    monkeypatch.setattr(key_holding, "RETRY_SECONDS", 0)
    return masked.new_ledger(tmp_path / "holder")


@pytest.fixture
def aggregator(ledger):
    terms = masked.terms_for([ledger])
    uploads = [masked.upload_of(name, terms, Result(samples=9)) for name in "abc"]
    return Aggregator(masked.frozen_set(terms, uploads))


def check_in(aggregator, sum_of_masks, *orders):
    async def run():
        async with Link(Trust(ca=None, server_name=None), [ADDRESS], None) as link:
            link._clients[ADDRESS] = httpx.AsyncClient(transport=httpx.MockTransport(aggregator))
            holding = key_holding.KeyHolding(link, sum_of_masks)
            running = asyncio.create_task(holding.run())
            for sets in orders:
                await holding.answer(sets, patience=60)
            assert running.cancel()

    asyncio.run(run())


def test_an_answer_goes_on_from_the_parts_that_arrived(ledger, aggregator):
    check_in(aggregator, ledger.answer, ["gone", "known"])
    whole = b"".join(ledger.answer(aggregator.frozen))
    assert len(aggregator.parts) == 3 and b"".join(aggregator.parts) == whole
    assert aggregator.answers == [{"sha256": hashlib.sha256(whole).hexdigest()}]


def test_a_ledger_that_cannot_be_used_for_now_delays_the_answer(ledger, aggregator, tmp_path):
    path, troubles = tmp_path / "holder", []
    sound = path.read_bytes()
    path.write_bytes(b"damaged" * 1000)

    def sum_of_masks(frozen):
        try:
            return ledger.answer(frozen)
        except EmberError as error:
            troubles.append(str(error))
            path.write_bytes(sound)
            raise

    check_in(aggregator, sum_of_masks, ["known"], ["known"])
    assert "cannot use the key holder's ledger" in troubles[0]
    assert [list(answer) for answer in aggregator.answers] == [["sha256"]]
