"""Runs a server as a child process for the length of a `with` block."""

import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

LOOPBACK = "127.0.0.1"


def free_ports(count):
    """Return distinct loopback ports that nothing is using."""
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def server_process(command, log_path, ready, timeout_seconds=120, **popen_arguments):
    """Yield the process once `ready()` is true. If it never is, raise with the end of its log."""
    command = [str(part) for part in command]
    with open(log_path, "ab") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **popen_arguments
        )
    try:
        deadline = time.monotonic() + timeout_seconds
        while not ready():
            if process.poll() is not None or time.monotonic() > deadline:
                output = Path(log_path).read_text(errors="replace")[-4000:]
                raise RuntimeError(f"{command[0]} did not start:\n{output}")
            time.sleep(0.05)
        yield process
    finally:
        # Its data is thrown away, and this also ends a process that has been stopped.
        process.kill()
        process.wait()
