"""`emberfl-agent status`. A running daemon answers on a private socket, which wears no flash."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import humanize
from pydantic import Field

from emberfl_agent.storage.home import Home
from emberfl_agent.storage.model_files import ModelFiles
from emberfl_agent.storage.privacy_ledger import PrivacyLedger
from emberfl_shared.errors import EmberError
from emberfl_shared.fields import Message
from emberfl_shared.privacy_budget import epsilon_of
from emberfl_shared.text import printable
from emberfl_shared.wire.conditions import AS_EXPECTED, TRAINS_ON, Concerns
from emberfl_shared.wire.protocol import Assignment, Progress, Promotion, TaskCode, Telemetry
from emberfl_shared.wire.split import UNSPLIT_MEANINGS, SplitRoles
from emberfl_shared.wire.troubles import ERROR_MEANINGS, PAUSE_MEANINGS, ErrorKind, PauseKind

log = logging.getLogger(__name__)

SOCKET = "status.sock"
PATIENCE_SECONDS = 10.0
_LONGEST_SOCKET_PATH = 100


class WorkStatus(Message):
    job: str
    round: int
    step: int
    saved_step: int
    steps: int | None  # not known of a job in epochs until it has read its data
    plan: str
    error: ErrorKind | None

    @classmethod
    def of(cls, work: Assignment, progress: Progress, error: ErrorKind | None) -> "WorkStatus":
        return cls(
            job=work.job,
            round=work.round,
            step=progress.step,
            saved_step=progress.saved_step,
            steps=progress.steps if work.recipe.epochs else work.recipe.steps,
            plan=work.plan.reason,
            error=error,
        )


class Status(Message):
    name: str
    running: bool
    tasks: list[str]
    models: list[Promotion]
    holds_keys: bool = False
    split: SplitRoles | None = None
    privacy: str | None = None  # what it has spent, which is read from its ledger
    # The rest is known only while it runs.
    task_codes: dict[str, TaskCode] = Field(default_factory=dict)
    aggregator: str | None = None
    link_trouble: str | None = None
    pauses: list[PauseKind] = Field(default_factory=list)
    work: WorkStatus | None = None
    telemetry: Telemetry | None = None
    processor_detail: str = ""
    memory_limit: int | None = None  # in bytes, inside its service
    concerns: dict[str, Concerns] = Field(default_factory=dict)  # by task
    sensors: dict[str, str] = Field(default_factory=dict)
    bytes_today: int | None = None  # counted only under a cap


async def serve(state: Path, snapshot: Callable[[], Status]) -> None:
    """Until it is cancelled. The caller holds the home's lock, so an old socket is a leftover."""

    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(snapshot().model_dump_json().encode())
        writer.close()

    with ExitStack() as stack:
        try:
            with _address(state) as address:
                stack.callback((await asyncio.start_unix_server(answer, address)).close)
            stack.callback((state / SOCKET).unlink, missing_ok=True)
            (state / SOCKET).chmod(0o600)
        except OSError as error:
            log.warning("`emberfl-agent status` will not see this agent: %s", error)
        await asyncio.Event().wait()


def read_status(home: Home) -> Status:
    return _ask_daemon(home).model_copy(update={"privacy": _privacy_spent(home)})


def _privacy_spent(home: Home) -> str | None:
    try:
        entries = PrivacyLedger(home.ledger).read()
        demands = home.settings().privacy
    except EmberError as error:
        return str(error)
    if not (entries.jobs or demands.epsilon):
        return None
    spent, jobs = epsilon_of(entries.life(), demands.delta), len(entries.jobs)
    budget = f" of {demands.epsilon:g}" if demands.epsilon else ""
    plural = "s" * (jobs != 1)
    return f"epsilon {spent:.3g}{budget} spent at delta {demands.delta:g}, on {jobs} job{plural}"


def _ask_daemon(home: Home) -> Status:
    name = home.membership().name
    try:
        with _address(home.state) as address, socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(PATIENCE_SECONDS)
            connection.connect(address)
            with connection.makefile("rb") as answer:
                return Status.model_validate_json(answer.read())
    except TimeoutError:
        raise EmberError("the agent is running, but does not answer; restart it") from None
    except (FileNotFoundError, ConnectionError):
        models = ModelFiles(home.models, home.path).held()
        return Status(
            name=name,
            running=False,
            tasks=list(home.settings().tasks),
            models=models,
            holds_keys=home.key_holder.exists(),
        )


def describe(status: Status) -> str:
    tasks = ", ".join(_task(status, name) for name in status.tasks)
    rows = [(status.name, _state(status)), ("tasks", tasks or "none")]
    if status.holds_keys:
        rows.append(("holds keys", "for secure aggregation; `emberfl-agent keys show` lists them"))
    rows += _split_rows(status.split or SplitRoles())
    if status.privacy:
        rows.append(("privacy", status.privacy))
    if status.aggregator:
        trouble = f" ({status.link_trouble})" if status.link_trouble else ""
        rows.append(("aggregator", status.aggregator + trouble))
    if processor := status.telemetry and status.telemetry.processor:
        cause = "" if processor in AS_EXPECTED else status.processor_detail.strip().split("\n")[-1]
        rows.append(("trains on", TRAINS_ON[processor] + (cause and f" ({cause})")))
    for task, concerns in status.concerns.items():
        warnings = concerns.warnings(task).items()
        rows += [("warning", f"{subject}: {text}") for subject, text in warnings if text]
    if work := status.work:
        steps = f"step {work.step} of {work.steps or '?'}, saved at {work.saved_step}"
        rows += [("work", f"{work.job}, round {work.round}: {steps}"), ("plan", work.plan)]
        if work.error:
            rows.append(("error", ERROR_MEANINGS[work.error]))
    rows += status.sensors.items()
    if counted := status.telemetry:
        rows.append(("faults", f"{counted.power_cuts} by power cut, {counted.crashes} by crash"))
    if status.bytes_today is not None:
        rows.append(("data today", humanize.naturalsize(status.bytes_today)))
    rows += [("model", f"{p.job}, round {p.round} ({p.sha256[:12]})") for p in status.models]
    width = max(len(label) for label, _ in rows)
    return printable("\n".join(f"{label:{width}}  {text}" for label, text in rows))


def _split_rows(roles: SplitRoles) -> list[tuple[str, str]]:
    unused = f" (not used, as {UNSPLIT_MEANINGS[roles.unsplit]})" if roles.unsplit else ""
    rows = {"helper": roles.helper and roles.helper + unused, "helps": ", ".join(roles.helps)}
    return [(label, text) for label, text in rows.items() if text]


def _task(status: Status, name: str) -> str:
    code = status.task_codes.get(name)
    if code is None:
        return f"{name} (cannot be loaded; see the log)" if status.running else name
    known = (code.version and f"version {code.version}", code.digest and f"code {code.digest}")
    return f"{name} ({', '.join(filter(None, known)) or 'finding out its version'})"


def _state(status: Status) -> str:
    if not status.running:
        return "not running"
    if status.pauses:
        return "paused: " + "; ".join(PAUSE_MEANINGS[kind] for kind in status.pauses)
    return "working" if status.work else "idle"


@contextmanager
def _address(state: Path) -> Iterator[str]:
    """A socket's path has a short limit, which a way through the open folder keeps to."""
    folder = os.open(state, os.O_RDONLY | os.O_DIRECTORY)
    try:
        short = len(bytes(state / SOCKET)) <= _LONGEST_SOCKET_PATH
        yield str(state / SOCKET) if short else f"/proc/self/fd/{folder}/{SOCKET}"
    finally:
        os.close(folder)
