"""A typed client for the operator's REST API.

>>> with Client.from_profile() as client:
...     print(client.job("digits").state)
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, TypeVar

from httpx_sse import EventSource
from pydantic import BaseModel

from emberfl_cli.connection import Connection, RefusedError, UnreachableError, route
from emberfl_shared.errors import EmberError
from emberfl_shared.job_spec import JobChange, JobSpec
from emberfl_shared.settings_file import validate
from emberfl_shared.system.durable import read_chunks, sha256_of, write_durably
from emberfl_shared.views import (
    ENDED,
    MAX_PAGE,
    DeviceAction,
    DeviceDetail,
    DeviceFilter,
    DeviceView,
    EventFilter,
    EventView,
    Extension,
    FleetSummary,
    JobSummary,
    JobView,
    LabelChange,
    Page,
    PromotionView,
    RoundDetail,
    RoundFigures,
    RoundView,
    TokenRequest,
    TokenSummary,
    TokenView,
)
from emberfl_shared.views.findings import Findings
from emberfl_shared.views.links import LinkView
from emberfl_shared.views.login import LoginLink
from emberfl_shared.views.models import ModelAction, ModelSummary, ModelView
from emberfl_shared.views.plans import PlanRequest, PlanView
from emberfl_shared.views.publications import PublicationView, PublishRequest

__all__ = ["Client", "RefusedError", "UnreachableError"]

T = TypeVar("T")

TRIES = 3  # of an action
POLL_SECONDS = 0.25
RECONNECT_SECONDS = 1.0
STREAM_SILENCE_SECONDS = 45.0  # An idle event stream brings a comment every 15 s.
EVERY_DEVICE, EVERY_EVENT = DeviceFilter(), EventFilter()


class Client(Connection):
    """Calls raise `RefusedError` or `UnreachableError`. Lists come whole, over all their pages.

    An action whose answer is lost is sent again, and still done once. Given `seen`, an earlier
    `revision()`, it is refused with the status 412 if what it acts on has changed since.
    """

    def revision(self) -> int:
        """Names the present state. Take it before looking at what you may act on."""
        return max((event.id for event in self.events(limit=1)), default=0)

    def fleet(self) -> FleetSummary:
        return self._call(FleetSummary, "GET", "/fleet")

    def links(self) -> list[LinkView]:
        return self._call(list[LinkView], "GET", "/links")

    def devices(self, wanted: DeviceFilter = EVERY_DEVICE) -> list[DeviceView]:
        return self._all(Page[DeviceView], "/devices", **wanted.model_dump(exclude_defaults=True))

    def first_devices(self, wanted: DeviceFilter, limit: int) -> Page[DeviceView]:
        query = wanted.model_dump(exclude_defaults=True)
        return self._call(Page[DeviceView], "GET", "/devices", limit=limit, **query)

    def device(self, name: str) -> DeviceDetail:
        return self._call(DeviceDetail, "GET", route("devices", name))

    def label_device(
        self, name: str, change: LabelChange, *, seen: int | None = None
    ) -> DeviceDetail:
        return self._act(seen, DeviceDetail, "PATCH", route("devices", name, "labels"), change)

    def steer_device(
        self, name: str, action: DeviceAction, *, seen: int | None = None
    ) -> DeviceDetail:
        return self._act(seen, DeviceDetail, "POST", route("devices", name, action))

    def create_token(self, request: TokenRequest) -> TokenView:
        return self._call(TokenView, "POST", "/tokens", request)

    def tokens(self) -> list[TokenSummary]:
        return self._all(Page[TokenSummary], "/tokens")

    def revoke_token(self, name: str, *, seen: int | None = None) -> None:
        self._delete(seen, route("tokens", name))

    def create_login_link(self) -> LoginLink:
        return self._call(LoginLink, "POST", "/login-links")

    def plan(self, request: PlanRequest) -> PlanView:
        return self._call(PlanView, "POST", "/plan", request)

    def publish(self, request: PublishRequest) -> PublicationView:
        return self._call(PublicationView, "POST", "/publications", request)

    def publications(self) -> list[PublicationView]:
        return self._call(list[PublicationView], "GET", "/publications")

    def submit(self, spec: JobSpec, folder: Path = Path()) -> JobView:
        """A file named by `initial_weights` is looked for in `folder`, and sent first."""
        weights = spec.initial_weights
        if weights and not weights.startswith(("job:", "sha256:")):
            reference = self._upload_weights(folder / Path(weights).expanduser())
            spec = spec.model_copy(update={"initial_weights": reference})
        return self._once(
            None, lambda _: self._call(JobView, "POST", "/jobs", spec), "submitting the same job"
        )

    def jobs(self) -> list[JobSummary]:
        return self._all(Page[JobSummary], "/jobs")

    def job_status(self, name: str) -> JobView:
        """Without its closed rounds."""
        return self._call(JobView, "GET", route("jobs", name), limit=0)

    def job(self, name: str, after: int = 0) -> JobView:
        """With every closed round above `after` that has not been thinned."""
        rounds: list[RoundView] = []
        while True:
            view = self._call(JobView, "GET", route("jobs", name), after=after, limit=500)
            rounds += view.rounds
            if not view.rounds or (after := rounds[-1].number) >= view.rounds_done:
                return view.model_copy(update={"rounds": rounds})

    def steer_job(
        self, name: str, action: Literal["pause", "resume", "cancel"], *, seen: int | None = None
    ) -> JobView:
        return self._act(seen, JobView, "POST", route("jobs", name, action))

    def update_job(self, name: str, change: JobChange, *, seen: int | None = None) -> JobView:
        return self._act(seen, JobView, "PATCH", route("jobs", name), change)

    def delete_job(self, name: str, *, seen: int | None = None) -> None:
        self._delete(seen, route("jobs", name))

    def roll_back(self, name: str, round_number: int, *, seen: int | None = None) -> JobView:
        return self._act(seen, JobView, "POST", route("jobs", name, "rollback"), round=round_number)

    def follow(self, name: str, after: int = 0) -> Iterator[JobView | UnreachableError]:
        """Views until the job ends, each with the rounds closed since the last.

        An aggregator that is away is reported and waited for, since the job survives that.
        """
        while True:
            try:
                view = self.job(name, after)
            except UnreachableError as error:
                yield error
            else:
                after = view.rounds_done
                yield view
                if view.state in ENDED:
                    return
            time.sleep(POLL_SECONDS)

    def findings(self, name: str) -> Findings:
        """What its statistics or its evaluation found, and who is missing."""
        return self._call(Findings, "GET", route("jobs", name, "findings"))

    def history(self, name: str) -> list[RoundFigures]:
        return self._all(Page[RoundFigures], route("jobs", name, "history"))

    def history_csv(self, name: str) -> bytes:
        with self._request("GET", route("jobs", name, "history.csv"), "text/csv") as reply:
            return reply.read()

    def export(
        self,
        name: str,
        target: Path,
        round_number: int | None = None,
        *,
        trainable: bool = False,
        on_wait: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Waits while a device uploads the frozen tensors, which `trainable` leaves out."""
        if not target.parent.is_dir():
            raise EmberError(f"the folder {target.parent} does not exist")
        path, query = (
            route("jobs", name, "model"),
            {"round": round_number, "trainable": trainable or None},
        )
        while True:  # The aggregator holds each request for a while.
            try:
                with self._request("GET", path, "application/octet-stream", query) as reply:
                    return write_durably(target, reply.iter_bytes())
            except RefusedError as refusal:
                if refusal.status != HTTPStatus.LOCKED:
                    raise
                on_wait(str(refusal))

    def promote(
        self,
        name: str,
        round_number: int | None = None,
        *,
        as_name: str | None = None,
        first: Sequence[str] = (),
        seen: int | None = None,
    ) -> PromotionView:
        """With `first`, only devices with those labels get it, until it is released."""
        query: dict[str, Any] = {"round": round_number, "as": as_name, "first": list(first) or None}
        if as_name or first:  # An aggregator before 0.3.0 would ignore them, and has no such list.
            self._call(Page[ModelSummary], "GET", "/models", limit=0)
        return self._act(seen, PromotionView, "POST", route("jobs", name, "promote"), **query)

    def models(self) -> list[ModelSummary]:
        return self._all(Page[ModelSummary], "/models")

    def model(self, name: str) -> ModelView:
        return self._call(ModelView, "GET", route("models", name))

    def steer_model(self, name: str, action: ModelAction, *, seen: int | None = None) -> ModelView:
        return self._act(seen, ModelView, "POST", route("models", name, action))

    def round(self, job: str, number: int, offset: int = 0, limit: int = MAX_PAGE) -> RoundDetail:
        """`offset` and `limit` page through its assignments."""
        path = route("jobs", job, "rounds", number)
        return self._call(RoundDetail, "GET", path, offset=offset, limit=limit)

    def close_round(self, job: str, number: int, *, seen: int | None = None) -> RoundDetail:
        return self._act(seen, RoundDetail, "POST", route("jobs", job, "rounds", number, "close"))

    def extend_round(
        self, job: str, number: int, by: float | str, *, seen: int | None = None
    ) -> RoundDetail:
        """By seconds, or a length such as "10m"."""
        path = route("jobs", job, "rounds", number, "extend")
        return self._act(seen, RoundDetail, "POST", path, validate(Extension, {"by": by}))

    def events(
        self,
        wanted: EventFilter = EVERY_EVENT,
        limit: int = 100,
        after: int | None = None,
        before: int | None = None,
    ) -> list[EventView]:
        """Oldest first: those that follow the id `after`, or else the latest below `before`."""
        query = wanted.model_dump(exclude_defaults=True)
        query.update(limit=limit, after=after, before=before)
        return self._call(list[EventView], "GET", "/events", **query)

    def follow_events(
        self, wanted: EventFilter = EVERY_EVENT, after: int | None = None
    ) -> Iterator[EventView | UnreachableError]:
        """Each event once, from now or from the id `after`, however often the stream breaks."""
        if after is None:
            after = self.revision()
        return self._stream(wanted, after)

    def metrics(self) -> str:
        """In Prometheus's text format."""
        with self._request("GET", "/metrics", "text/plain") as reply:
            return reply.read().decode()

    def require_ready(self) -> None:
        with self._request("GET", "/ready"):
            pass

    def _act(
        self,
        seen: int | None,
        answer: type[T],
        method: str,
        path: str,
        body: BaseModel | None = None,
        **query: Any,
    ) -> T:
        return self._once(seen, partial(self._call, answer, method, path, body, **query))

    def _delete(self, seen: int | None, path: str) -> None:
        def send(headers: dict[str, str]) -> None:
            with self._request("DELETE", path, headers=headers):
                pass

        self._once(seen, send)

    def _once(
        self, seen: int | None, send: Callable[[dict[str, str]], T], safe_repeat: str = ""
    ) -> T:
        tries = 0
        while True:
            revision, tries = self.revision() if seen is None else seen, tries + 1
            try:
                return send({"if-match": f'"{revision}"'})
            except RefusedError as error:
                # A caller who has looked at nothing has missed nothing.
                overtaken = seen is None and error.status == HTTPStatus.PRECONDITION_FAILED
                if not overtaken or tries == TRIES:
                    raise
            except UnreachableError as error:
                if tries == TRIES:
                    repeat = safe_repeat or f"a repeat with `--seen {revision}`"
                    raise UnreachableError(
                        f"{error}; it may or may not have been done, and {repeat} will not do it "
                        "twice"
                    ) from None
                seen = revision
                time.sleep(RECONNECT_SECONDS)

    def _stream(self, wanted: EventFilter, after: int) -> Iterator[EventView | UnreachableError]:
        while True:
            query = wanted.model_dump(exclude_defaults=True) | {"after": after}
            kind, silence = "text/event-stream", STREAM_SILENCE_SECONDS
            try:
                with self._request("GET", "/events/stream", kind, query, timeout=silence) as reply:
                    for message in EventSource(reply).iter_sse():
                        if message.data:  # A comment after an event comes as an empty one.
                            event = self._parse(EventView, message.data)
                            after = event.id
                            yield event
            except UnreachableError as error:
                yield error
            time.sleep(RECONNECT_SECONDS)

    def _upload_weights(self, path: Path) -> str:
        if not path.is_file():
            raise EmberError(f"initial_weights: there is no file {path}")
        sha256 = sha256_of(read_chunks(path))
        with self._request("PUT", route("weights", sha256), content=read_chunks(path)):
            return f"sha256:{sha256}"
