"""A relay on loopback that carries so many bytes a second each way, over all its connections."""

import math
import socket
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"
PIECE_BYTES = 4096
# Or a sender would be done long before its bytes had crossed, and give up waiting for the answer.
# Its own buffer grows with the segments, which on loopback are of 64 kB.
BUFFER_BYTES, SEGMENT_BYTES = 32 << 10, 1448


class _Direction:
    def __init__(self, bytes_a_second: float) -> None:
        self.rate, self._free_at, self._lock = bytes_a_second, 0.0, threading.Lock()
        self.carried = 0

    def carry(self, source: socket.socket, target: socket.socket) -> None:
        overslept = 0.0  # It is made up for, or a busy machine would slow the link.
        with suppress(OSError):
            while piece := source.recv(PIECE_BYTES):
                with self._lock:
                    due = max(self._free_at, time.monotonic() - overslept) + len(piece) / self.rate
                    self._free_at, self.carried = due, self.carried + len(piece)
                time.sleep(max(due - time.monotonic(), 0))
                target.sendall(piece)
                overslept = time.monotonic() - due
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)


class SlowLink:
    """What connects to `address` reaches the port `target`."""

    def __init__(self, bits_a_second: float = math.inf) -> None:
        self.up, self.down = _Direction(bits_a_second / 8), _Direction(bits_a_second / 8)
        self._listener = _tuned(socket.create_server((HOST, 0)))
        self.address, self.target = f"{HOST}:{self._listener.getsockname()[1]}", 0
        threading.Thread(target=self._accept, daemon=True).start()

    def throttle(self, bits_a_second: float) -> None:
        self.up.rate = self.down.rate = bits_a_second / 8

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._relay, args=[near], daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with suppress(OSError), _tuned(near), _tuned(socket.socket()) as far:
            far.connect((HOST, self.target))
            back = threading.Thread(target=self.down.carry, args=[far, near], daemon=True)
            back.start()
            self.up.carry(near, far)
            back.join()


def _tuned(end: socket.socket) -> socket.socket:
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, BUFFER_BYTES)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
    return end
