"""Records what real processes sync below a folder, and builds the disk that a cut would leave.

It grants only what POSIX does. Syncing a file keeps its content but not its name, and syncing a
folder keeps its names but not what they stand for.
"""

import os
import socketserver
import stat
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

# Of what was not synced: a power cut may keep nothing, or new names before their content, and
# SIGKILL keeps everything.
FATES = ["nothing"] + ["names", "everything"] * bool(os.getenv("EMBERFL_TEST_EVERY_FATE"))
# CI has time for every fourth cut of the longest recordings.
STRIDES = [4, pytest.param(1, marks=pytest.mark.long)]


class Node(NamedTuple):
    inode: int
    is_folder: bool


@dataclass(frozen=True)
class Sync:
    path: Path
    node: Node
    live: dict  # at that moment: each file's bytes and each folder's entries, by node

    @property
    def kind(self):
        if self.node.is_folder:
            return "folder"
        return "sqlite" if self.path.name.startswith("emberfl.db") else "file"


@dataclass(frozen=True)
class Cut:
    title: str
    image: dict  # bytes by relative path, and None for a folder
    promises: list

    def restore(self, folder):
        folder.mkdir()
        for path, content in self.image.items():
            if content is None:
                (folder / path).mkdir(mode=0o700)
            else:
                (folder / path).write_bytes(content)
        return folder


class Recorder(ExitStack):
    """`history` holds each sync and each promise, in the order in which they were made."""

    def __init__(self, folder):
        super().__init__()
        folder.mkdir()
        self.folder, self.history = folder.resolve(), []
        self._held = {}
        self._root = self._hold(folder)
        scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        shim, address = scratch / "syncs.so", str(scratch / "socket")
        source = Path(__file__).with_name("syncs.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, source, "-ldl"], check=True)
        self.environment = {"LD_PRELOAD": str(shim), "SYNC_RECORDER": address}
        server = self.enter_context(socketserver.UnixStreamServer(address, self._hear))
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self.callback(server.shutdown)

    def promise(self, what):
        """Someone has been told that this is safe."""
        self.history.append(what)

    def cuts(self, fate, *, at=lambda sync: True, removed=lambda sync: False):
        """One before and one after each sync `at`. Those `removed` are as if never called.

        Of neighbours that leave the same disk only the last is given, as it owes the most.
        """
        previous = None
        for cut in self._every_cut(fate, at, removed):
            if previous and previous.image != cut.image:
                yield previous
            previous = cut
        yield previous

    def syncs(self):
        return [entry for entry in self.history if isinstance(entry, Sync)]

    def _every_cut(self, fate, at, removed):
        synced, promises = {}, []
        for number, entry in enumerate(self.history):
            if not isinstance(entry, Sync):
                promises = [*promises, entry]
                continue
            before = synced
            if not removed(entry):
                synced = synced | {entry.node: entry.live[entry.node]}
            names = {node: held for node, held in entry.live.items() if node.is_folder}
            survivors = {"nothing": {}, "names": names, "everything": entry.live}[fate]
            for when, disk in (("before", before), ("after", synced)) if at(entry) else ():
                title = f"{when} sync {number} ({entry.path}), keeping {fate} of the rest"
                yield Cut(title, dict(_tree(disk | survivors, self._root, Path())), promises)

    def _hear(self, connection, *_):
        with connection.makefile() as lines, suppress(FileNotFoundError, ConnectionError):
            descriptor = Path(lines.readline().strip())
            path = descriptor.readlink()
            if path.is_relative_to(self.folder):
                node, live = self._hold(descriptor), {}
                self._read(self._root, live)
                self._read(node, live)
                self.history.append(Sync(path.relative_to(self.folder), node, live))
            connection.send(b".")

    def _hold(self, path):
        """Open for as long as it records, so that no later file gets the same inode number."""
        descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        node = Node(status.st_ino, stat.S_ISDIR(status.st_mode))
        if node in self._held:
            os.close(descriptor)
        else:
            self._held[node] = Path(f"/proc/self/fd/{descriptor}")
            self.callback(os.close, descriptor)
        return node

    def _read(self, node, live):
        if not node.is_folder:
            live[node] = self._held[node].read_bytes()
            return
        live[node] = entries = {}
        for path in sorted(self._held[node].iterdir()):
            with suppress(FileNotFoundError):  # Another thread has removed it.
                if not path.is_socket():
                    entries[path.name] = self._hold(path)
                    self._read(entries[path.name], live)


def _tree(disk, folder, path):
    for name, node in disk.get(folder, {}).items():
        yield path / name, None if node.is_folder else disk.get(node, b"")
        if node.is_folder:
            yield from _tree(disk, node, path / name)
