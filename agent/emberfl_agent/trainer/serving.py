"""Answers the daemon's commands. torch is imported only once there is work, or time to spare."""

import gc
import importlib
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from threading import Lock, Thread
from typing import NoReturn

from emberfl_agent.system import torch_version
from emberfl_agent.trainer.control import Control, StopRequestedError
from emberfl_agent.trainer.failures import WorkError, detail_of, kind_of
from emberfl_agent.trainer.loading import inspected, is_outdated
from emberfl_agent.trainer_messages import (
    COMMANDS,
    Alive,
    Failed,
    Finished,
    Inspect,
    Outdated,
    Probe,
    Replan,
    Report,
    Stop,
    Stopped,
    Work,
    to_line,
)

# A daemon that only wants a task inspected has said so by the time that Python is up.
FIRST_COMMAND_SECONDS = 0.05
ALIVE_SECONDS = 1.0

Request = Inspect | Probe | tuple[Work, Control]


def answer(request: Request, send: Callable[[Report], None]) -> Report:
    """Returns the last report; those before it go to `send`."""
    try:
        if isinstance(request, Inspect):
            return inspected(request.task)
        torch_version.require_supported()
        from emberfl_agent.trainer import bases
        from emberfl_agent.trainer.accelerator import chosen_device
        from emberfl_agent.trainer.work import carry_out

        if isinstance(request, Probe):
            with chosen_device("auto", send):
                return Stopped()
        if request[0].build:
            bases.build(*request, send)
            return Stopped()
        return Finished(result=carry_out(*request, send))
    except StopRequestedError:
        return Stopped()
    except (Exception, SystemExit) as error:  # A script's argparse exits when it is imported.
        data = error.data if isinstance(error, WorkError) else None
        return Failed(
            error=kind_of(error),
            detail=detail_of(error),
            data=data,
            lacked_key=isinstance(error, KeyError),
        )


def serve(link: socket.socket) -> NoReturn:
    requests: SimpleQueue[Request] = SimpleQueue()
    sending = Lock()

    def send(report: Report) -> None:
        with sending, suppress(ConnectionError):  # The listener is about to end the process.
            link.sendall(to_line(report))

    Thread(target=_listen, args=(link, requests), daemon=True).start()
    try:
        request = requests.get(timeout=FIRST_COMMAND_SECONDS)
    except Empty:
        _import_torch()
        request = requests.get()
    if isinstance(request, Inspect | Probe):
        with suppress(OSError):  # If memory runs out, a trainer at work beside us is to live.
            Path("/proc/self/oom_score_adj").write_text("1000")
    else:
        _import_torch()
    while True:
        send(_work(*request, send) if isinstance(request, tuple) else answer(request, send))
        request = requests.get()


def _work(work: Work, control: Control, send: Callable[[Report], None]) -> Report:
    due = time.monotonic() + ALIVE_SECONDS

    def show_life() -> None:
        nonlocal due
        if time.monotonic() >= due:
            send(Alive())
            due = time.monotonic() + ALIVE_SECONDS

    if is_outdated(work.source.task, work.assignment.task_digest):
        return Outdated()
    control.on_progress = show_life
    return answer((work, control), send)


def _import_torch() -> None:
    """Its objects live for ever, and the collector's passes over them only cost time."""
    gc.disable()
    with suppress(Exception):  # The first work imports it again, and reports the cause.
        importlib.import_module("emberfl_agent.trainer.work")
    gc.freeze()
    gc.enable()


def _listen(link: socket.socket, requests: SimpleQueue[Request]) -> NoReturn:
    control: Control | None = None
    status = 0
    try:
        for line in link.makefile("rb"):
            match COMMANDS.validate_json(line):
                case Inspect() | Probe() as question:
                    requests.put(question)
                case Work() as work:
                    control = Control(work.assignment.plan)
                    requests.put((work, control))
                case Replan(plan=plan) if control is not None:
                    control.plan = plan
                case Stop() as stop if control is not None:
                    control.stop = stop
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
        status = 1
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(status)  # Also in mid-step: every write is whole or not at all.
