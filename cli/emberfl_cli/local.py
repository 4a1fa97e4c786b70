"""Real aggregator and agent processes on this machine, for the demo, tests and benchmarks."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from emberfl_cli.client import Client
from emberfl_shared.errors import EmberError

LogEntry = dict[str, Any]
START_SECONDS = 120.0


class Service:
    """A process that can be cut off and started again. It logs JSON, which is kept in `log`."""

    def __init__(self, command: Sequence[str | Path], environment: Mapping[str, str] = {}) -> None:
        self.command = [*map(str, command), "--log-format", "json"]
        self.environment = {"NO_PROXY": "*", "no_proxy": "*", **environment}
        self.log: list[LogEntry] = []
        self.on_entry: Callable[[LogEntry], None] = lambda _: None
        self._process: subprocess.Popen[str] | None = None

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        self._process = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | self.environment,
            text=True,
            errors="replace",
            start_new_session=True,
        )
        threading.Thread(target=self._read, args=[self._process], daemon=True).start()

    def cut(self) -> None:
        """SIGKILL to the process and its children."""
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def stop(self) -> int:
        """SIGTERM, as a service manager would send. Returns the exit status."""
        assert self._process
        self._process.terminate()
        return self._process.wait(START_SECONDS)

    def last_words(self) -> str:
        return "\n".join(entry["message"] for entry in self.log[-15:])

    def _read(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        with process.stdout:
            for line in process.stdout:
                try:
                    entry = {"message": "", **json.loads(line)}
                except (ValueError, TypeError):
                    entry = {"message": line.rstrip()}
                self.log.append(entry)
                self.on_entry(entry)


class LocalAggregator(Service):
    def __init__(self, state: Path, *options: str, port: int = 0) -> None:
        self.state = state
        serve = [sys.executable, "-m", "emberfl_cli", "serve", "--state", str(state)]
        super().__init__([*serve, *options, "--listen", f"127.0.0.1:{port}"])

    def start(self) -> None:
        """Returns once it serves. It comes back on the port that it had."""
        seen, give_up = len(self.log), time.monotonic() + START_SECONDS
        super().start()
        while not (up := [entry for entry in self.log[seen:] if entry.get("event") == "up"]):
            if not self.running or time.monotonic() > give_up:
                time.sleep(0.1)  # for its last lines
                raise EmberError(f"the aggregator did not start:\n{self.last_words()}")
            time.sleep(0.02)
        self.listen_on(up[0]["port"])

    def listen_on(self, port: int) -> None:
        self.port = port
        self.command[self.command.index("--listen") + 1] = f"127.0.0.1:{port}"

    def client(self) -> Client:
        return Client.from_profile(self.state, use_proxies=False)


class LocalAgent(Service):
    def __init__(self, home: Path, name: str, environment: Mapping[str, str] = {}) -> None:
        self.home, self.name = home, name
        self._program = [sys.executable, "-m", "emberfl_agent"]
        super().__init__([*self._program, "run", "--home", home], environment)

    def join(self, token: str, task: str, data: Path) -> None:
        """With one thread, so that results do not depend on this machine's cores."""
        self._join(token, "--threads", "1", "--task", task, "--data", str(data))

    def join_as_key_holder(self, token: str) -> None:
        self._join(token, "--key-holder")

    def _join(self, token: str, *options: str) -> None:
        joined = subprocess.run(
            [*self._program, "join", "-", "--home", str(self.home), "--name", self.name, *options],
            input=token,
            capture_output=True,
            text=True,
            env=os.environ | self.environment,
        )
        if joined.returncode:
            raise EmberError(f"{self.name} could not join: {joined.stderr.strip()}")
