"""Runs the app beside this file on a SuperLink and SuperNodes, with TLS and node authentication.

It needs `openssl` and `ssh-keygen`, since Flower makes no keys.
"""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch

from benchmarks.slow_link import SlowLink
from benchmarks.training import BATCH_SIZE, LEARNING_RATE
from benchmarks.workload import PATIENCE_SECONDS, Workload

APP = Path(__file__).parent / "app"
HOST = "127.0.0.1"
ENVIRONMENT = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OMP_NUM_THREADS": "1",
    "NO_PROXY": "*",
    "no_proxy": "*",
}
# Its pieces of 5 MB outlast its timeout of 30 s at 1 Mbit/s, and are sent again and again.
SLOW_LINK_ENVIRONMENT = {"FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": "500000"}


class Deployment(ExitStack):
    """Flower's processes, which share a folder and a log. Leaving it ends them."""

    def __init__(self, venv: Path, folder: Path) -> None:
        super().__init__()
        self._folder, self._log = folder, folder / "flower.log"
        self._path = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self.environment = dict(ENVIRONMENT)
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, *command: object, home: str = "operator") -> "subprocess.Popen[bytes]":
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("FLWR_")}
        own = {"PATH": self._path, "FLWR_HOME": str(self._folder / home)}
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self._folder,
                env=inherited | self.environment | own,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(_kill_tree, process)
        self._processes.append(process)
        return process

    def run(self, *command: object) -> None:
        process = self.start(*command)
        self.wait_until(lambda: process.poll() == 0)

    def wait_until(self, done: Callable[[], bool], seconds: float = PATIENCE_SECONDS) -> None:
        give_up = time.monotonic() + seconds
        while not done():
            log = self._log.read_text(errors="replace")
            failed = "Traceback" in log or any(process.poll() for process in self._processes)
            if failed or time.monotonic() > give_up:
                raise SystemExit(f"Flower failed or is stuck:\n{log[-4000:]}")
            time.sleep(0.25)


def flower_version(venv: Path) -> str:
    script = "from importlib.metadata import version; print(version('flwr'), version('torch'))"
    flwr, torch_ = subprocess.check_output([venv / "bin/python", "-c", script], text=True).split()
    return f"Flower {flwr} with torch {torch_}"


def flower_rounds(
    venv: Path,
    workload: Workload,
    count: int,
    steps: int,
    *,
    secure: bool = False,
    link: SlowLink | None = None,
) -> list[float]:
    """Each round's seconds, as the server app saw them. `secure` is with SecAgg+."""
    folder = workload.scratch / "flower"
    (folder / "operator").mkdir(parents=True)
    model, report = folder / "model.pt", folder / "report.json"
    torch.save(workload.task().model(), model)  # the layers too, so that both train the same model
    settings = {
        "model": str(model),
        "report": str(report),
        "secure": secure,
        "devices": len(workload.shards),
        "rounds": count,
        "steps": steps,
        "batch-size": BATCH_SIZE,
        "learning-rate": LEARNING_RATE,
        "mean": workload.task.mean,
        "deviation": workload.task.deviation,
    }
    (folder / "run.toml").write_text(_toml(settings))
    with Deployment(venv, folder) as flower:
        flower.environment |= SLOW_LINK_ENVIRONMENT if link else {}
        address = _start_superlink(flower, folder)
        if link:
            link.target, address = int(address.rpartition(":")[2]), link.address
        for number, shard in enumerate(workload.shards, 1):
            _start_supernode(flower, f"node-{number}", address, shard)
        flower.run("flwr", "run", APP, "--run-config", folder / "run.toml")
        flower.wait_until(report.exists, PATIENCE_SECONDS * count)
    measured = json.loads(report.read_text())
    if measured["updates"] != [len(workload.shards)] * count:
        raise SystemExit(f"Flower did not get every update: {measured['updates']}")
    return measured["seconds"]


def _start_superlink(flower: Deployment, folder: Path) -> str:
    port, certificate, key = _free_port(), folder / "server.pem", folder / "server.key"
    flower.run(
        *("openssl", "req", "-x509", "-nodes", "-days", 2, "-subj", "/CN=superlink"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate),
    )
    flower.start(
        *("flower-superlink", "--host", HOST, "--port", port, "--enable-supernode-auth"),
        *("--ssl-ca-certfile", certificate, "--ssl-certfile", certificate, "--ssl-keyfile", key),
        home="superlink",
    )
    address = f"{HOST}:{port}"
    connection = _toml({"address": address, "root-certificates": str(certificate)})
    (folder / "operator/config.toml").write_text(
        f'[superlink]\ndefault = "benchmark"\n[superlink.benchmark]\n{connection}'
    )
    flower.wait_until(lambda: _listening(port))
    return address


def _start_supernode(flower: Deployment, name: str, address: str, shard: Path) -> None:
    flower.run("ssh-keygen", "-q", "-t", "ecdsa", "-b", 384, "-N", "", "-f", f"{name}.key")
    flower.run("flwr", "supernode", "register", f"{name}.key.pub")
    flower.start(
        *("flower-supernode", "--superlink", address, "--root-certificates", "server.pem"),
        *("--auth-supernode-private-key", f"{name}.key", "--host", HOST, "--port", _free_port()),
        *("--node-config", f"data={json.dumps(str(shard))}"),
        home=name,
    )


def _toml(table: dict[str, object]) -> str:
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _kill_tree(process: "subprocess.Popen[bytes]") -> None:
    """By descent, since a child may leave its parent's process group."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
