"""The check-in, a long poll that every device keeps open."""

from collections import Counter
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request

from emberfl_aggregator.service.context import Aggregator
from emberfl_aggregator.service.devices import check_ins, orders
from emberfl_aggregator.service.refusals import UnauthenticatedError
from emberfl_aggregator.web.batching import Batcher
from emberfl_aggregator.web.callers import Secret
from emberfl_aggregator.web.middleware.held_replies import HeldReply
from emberfl_shared.wire.protocol import CheckIn, Orders
from emberfl_shared.wire.trust import hash_secret

router = APIRouter(tags=["device"])

AT_WORK = 6  # Such a device costs as much as this many idle ones.


class CheckInHandler:
    def __init__(self, aggregator: Aggregator, identifying: Batcher[str, str]) -> None:
        self._aggregator, self._identifying = aggregator, identifying
        self._check_ins: Batcher[check_ins.Call, check_ins.Answer] = Batcher(
            partial(check_ins.check_in, aggregator)
        )
        self._orders: Batcher[str, Orders] = Batcher(partial(orders.read, aggregator))
        self._names: dict[str, str] = {}  # by credential, which each check-in still verifies
        self._unheard: Counter[str] = Counter()  # each device's calls that wait for their batch

    async def name_of(self, credential_sha256: str) -> str:
        if credential_sha256 not in self._names:
            self._names[credential_sha256] = await self._identifying.ask(credential_sha256)
        return self._names[credential_sha256]

    async def answer(self, call: check_ins.Call) -> bytes:
        device = call.device
        with self._aggregator.wakeups.listen(device) as waiter:
            reply, seconds, may_change = await self._hear(call)
            del call  # Thousands wait here, with as little as they can.
            if not seconds:
                return reply
            await waiter.wait(seconds)
        if may_change or (waiter.woken and not self._aggregator.stopping):
            return _as_json(await self._orders.ask(device, weight=AT_WORK // 2))
        return reply

    async def _hear(self, call: check_ins.Call) -> tuple[bytes, float, bool]:
        """The reply, how long it may be held, and whether time alone can change it."""
        message, heartbeats = call.message, self._aggregator.heartbeats
        # It must not pass an earlier call of its own, whose stale news would then stand.
        can_wait = message.wait_seconds > 0 or self._unheard[call.device] > 0
        self._unheard[call.device] += 1
        try:
            answer = await self._check_ins.ask(
                call, can_wait=can_wait, weight=AT_WORK if message.progress else 1
            )
        except UnauthenticatedError:
            self._names.pop(call.credential_sha256, None)
            raise
        finally:
            self._unheard[call.device] -= 1
        hold = heartbeats.heartbeat if message.progress and not message.pause else heartbeats.idle
        seconds = min(hold, message.wait_seconds) if answer.may_hold else 0
        return _as_json(answer.orders), seconds, bool(answer.orders.keep)


def _as_json(given: Orders) -> bytes:
    return given.model_dump_json(exclude_defaults=True).encode()


async def _caller(request: Request, secret: Secret) -> tuple[str, str]:
    credential_sha256 = hash_secret(secret)
    return await request.app.state.check_ins.name_of(credential_sha256), credential_sha256


@router.post("/device/check-in", response_model=Orders)
async def check_in(
    request: Request, caller: Annotated[tuple[str, str], Depends(_caller)], message: CheckIn
) -> HeldReply:
    """Held until the device's orders change, or its next check-in is due."""
    handler: CheckInHandler = request.app.state.check_ins
    return HeldReply(handler.answer(check_ins.Call(*caller, message)))
