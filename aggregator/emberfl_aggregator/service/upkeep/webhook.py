"""Posts the events that need a person to one URL, in order, and each at least once.

The URL is often a secret, so it is never stored, logged or shown. How far the posts have come and
when to try again is a row, which outlasts a cut and lets replicas take turns.
"""

import html
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
from sqlalchemy import ColumnElement
from sqlmodel import Session, col, select

from emberfl_aggregator.service import events, queries
from emberfl_aggregator.service.context import Aggregator, moment
from emberfl_aggregator.service.upkeep import alerts
from emberfl_aggregator.store.tables import EventRow, JobRow, WebhookRow
from emberfl_shared.errors import EmberError
from emberfl_shared.wire.trust import hash_secret

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 10.0
CLAIM_SECONDS = 60.0  # Another replica takes a post over after so long.
LONGEST_PAUSE = 300.0
REFUSED_SECONDS = 86_400.0  # An event that is still refused by then must not hold the rest up.
POLL_SECONDS = 1.0
LOOK_HEARTBEATS = 3
PASSED_OVER = 1000  # other events, after which the row is moved on to keep the search short
_IS_HIDDEN = select(JobRow.name).where(JobRow.name == EventRow.job, ~queries.IS_LISTED).exists()


def checked(url: str) -> str:
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url.strip())
        if parsed.scheme in ("http", "https") and parsed.host:
            return str(parsed)
    raise EmberError("--webhook takes a URL that begins with https:// or http://")


class Webhook:
    def __init__(self, aggregator: Aggregator, url: str, client: httpx.Client) -> None:
        """The first URL gets nothing from before it was set. A later one gets what is unsent."""
        self._aggregator, self._url, self._client = aggregator, url, client
        with aggregator.transaction() as tx:
            row = tx.session.get(WebhookRow, WebhookRow.ONLY)
            row = row or WebhookRow(sent_to=events.latest_in(tx.session))
            if row.url_sha256 != hash_secret(url):
                tx.tell("webhook_set", "this webhook will now be told of jobs, models and devices")
            row.url_sha256, row.next_try_at = hash_secret(url), 0
            tx.session.add(row)

    def post_due(self) -> None:
        while not self._aggregator.stopping and (event := self._claim()):
            self._record(event, *self._post(event))

    def _claim(self) -> EventRow | None:
        with self._aggregator.database.read() as session:
            row = session.get_one(WebhookRow, WebhookRow.ONLY)
            far_behind = events.latest_in(session) - row.sent_to > PASSED_OVER
            if _waits(row, self._aggregator.clock()) or not (far_behind or _next(session, row)):
                return None
        with self._aggregator.transaction() as tx:
            row = tx.session.get_one(WebhookRow, WebhookRow.ONLY)
            if _waits(row, tx.now):
                return None
            # Those of hidden jobs are passed over now: once the job is deleted, nothing says so.
            if event := _next(tx.session, row, ~_IS_HIDDEN):
                row.next_try_at = tx.now + CLAIM_SECONDS
            else:
                row.sent_to = events.latest_in(tx.session)
            return event

    def _post(self, event: EventRow) -> tuple[str | None, bool]:
        """What went wrong, and whether the receiver turned the event itself down."""
        body = event.model_dump(exclude={"arguments"}) | {
            "at": moment(event.at).isoformat(),
            "text": html.escape(event.message, quote=False),  # Chat tools read <…> as a mention.
        }
        try:
            with self._client.stream("POST", self._url, json=body) as reply:
                status = reply.status_code
        except httpx.HTTPError as error:  # Its text may hold the URL.
            return f"cannot be reached ({type(error).__name__})", False
        return (
            (None, False) if reply.is_success else (f"answers {status}", status in (400, 413, 422))
        )

    def _record(self, event: EventRow, fault: str | None, refused: bool) -> None:
        assert event.id
        with self._aggregator.transaction() as tx:
            row = tx.session.get_one(WebhookRow, WebhookRow.ONLY)
            if fault and not (refused and tx.now - event.at > REFUSED_SECONDS):
                if not row.failures:
                    tx.tell("webhook_failed", f"the webhook {fault}, and will be tried again")
                row.next_try_at = tx.now + min(2 ** min(row.failures, 20), LONGEST_PAUSE)
                row.failures += 1
                return
            if fault:
                tx.tell("webhook_failed", f"the webhook {fault} to event {event.id}; it is skipped")
            elif row.failures:
                tx.tell("webhook_recovered", "the webhook takes events again")
            row.sent_to, row.next_try_at, row.failures = max(row.sent_to, event.id), 0, 0


def _waits(row: WebhookRow, now: float) -> bool:
    """A time that is further off than any pause dates from before the clock went back."""
    return 0 < row.next_try_at - now <= LONGEST_PAUSE


def _next(session: Session, row: WebhookRow, *only: ColumnElement[bool]) -> EventRow | None:
    query = select(EventRow).where(
        col(EventRow.id) > row.sent_to, col(EventRow.kind).in_(events.POSTED), *only
    )
    return session.exec(query.order_by(col(EventRow.id)).limit(1)).first()


@contextmanager
def running(aggregator: Aggregator, url: str) -> Iterator[None]:
    """In a thread of its own, so that a slow receiver holds no round up."""
    stopping = threading.Event()

    def run(webhook: Webhook) -> None:
        looked_at = 0.0
        while not stopping.wait(POLL_SECONDS):
            try:
                now = aggregator.clock()
                if abs(now - looked_at) >= LOOK_HEARTBEATS * aggregator.heartbeats.heartbeat:
                    looked_at = now
                    alerts.look(aggregator)
                webhook.post_due()
            except Exception:
                log.exception("the webhook's work failed, and will be tried again")
                stopping.wait(CLAIM_SECONDS)

    webhook = Webhook(aggregator, url, httpx.Client(timeout=TIMEOUT_SECONDS))
    threading.Thread(target=run, args=[webhook], name="webhook", daemon=True).start()
    try:
        yield
    finally:
        stopping.set()
