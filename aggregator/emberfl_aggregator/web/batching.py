"""Gathers the requests that arrive while one is being served, and serves them together."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from emberfl_aggregator.service.refusals import BusyError
from emberfl_aggregator.web.problems import DATABASE_AWAY

AskedT = TypeVar("AskedT")
AnswerT = TypeVar("AnswerT")
_Asked = tuple[AskedT, int, asyncio.Future[AnswerT | Exception]]

LARGEST_BATCH = 100
LONGEST_QUEUE = 2000
# Under steady traffic a batch waits this long for company, as a transaction costs more than a row.
LINGER_SECONDS = 0.02


class Batcher(Generic[AskedT, AnswerT]):
    """`serve` runs in a thread, and gives an answer or an error for each request."""

    def __init__(self, serve: Callable[[Sequence[AskedT]], Sequence[AnswerT | Exception]]) -> None:
        self._serve = serve
        self._pressing: deque[_Asked[AskedT, AnswerT]] = deque()
        self._patient: deque[_Asked[AskedT, AnswerT]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self._is_due = False
        self._lingering: asyncio.TimerHandle | None = None

    async def ask(self, request: AskedT, *, can_wait: bool = False, weight: int = 1) -> AnswerT:
        """One that can wait lets the others pass. `weight` is the room that it takes in a batch."""
        if len(self._pressing) + len(self._patient) >= LONGEST_QUEUE:
            raise BusyError("the aggregator has too many requests waiting")
        loop = asyncio.get_running_loop()
        future: asyncio.Future[AnswerT | Exception] = loop.create_future()
        (self._patient if can_wait else self._pressing).append((request, weight, future))
        if not can_wait:
            self._start()
        elif self._lingering is None:
            self._lingering = loop.call_later(LINGER_SECONDS, self._start)
        answer = await future
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _start(self) -> None:
        if self._lingering:
            self._lingering.cancel()
            self._lingering = None
        self._is_due = True
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while self._is_due:
            if batch := self._take():
                # Not on the requests' threads, which a rush of updates can fill.
                answers = await asyncio.to_thread(self._answers, [asked[0] for asked in batch])
                for (_, _, future), answer in zip(batch, answers, strict=True):
                    if not future.cancelled():
                        future.set_result(answer)

    def _take(self) -> list[_Asked[AskedT, AnswerT]]:
        batch, room = [], LARGEST_BATCH
        for queue in (self._pressing, self._patient):
            while queue and room > 0:
                batch.append(queue.popleft())
                room -= batch[-1][1]
        self._is_due = bool(self._pressing or self._patient)
        return batch

    def _answers(self, requests: Sequence[AskedT]) -> Sequence[AnswerT | Exception]:
        try:
            return self._serve(requests)
        except Exception as error:
            if len(requests) == 1 or isinstance(error, DATABASE_AWAY):
                return [error] * len(requests)
        # One request's fault must not become its neighbours'.
        return [self._answers([request])[0] for request in requests]
