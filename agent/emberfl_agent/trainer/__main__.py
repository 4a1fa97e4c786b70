"""`python -m emberfl_agent.trainer FD`, as the daemon starts it."""

import signal
import socket
import sys

from emberfl_agent.trainer.serving import serve

if __name__ == "__main__":
    # Ctrl-C and systemd signal the whole group, and the daemon then wants a last checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    link = socket.socket(fileno=int(sys.argv[1]))
    link.setblocking(True)
    link.set_inheritable(False)
    serve(link)
