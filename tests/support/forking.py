"""Starts `runtime-host` by forking a process that has done its imports, which are most of a short command's time.

The command is a process of its own, with its own environment, streams and signals, and it exits as any other does.
But all such processes hash strings alike, so a test that compares two starts makes one of them `fresh`.
"""

import atexit
import importlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from functools import cache

WARM = "runtime_host.api", "runtime_host.chat.local", "transformers.models.auto.tokenization_auto"
LIGHT = [[name] for name in ("serve", "run", "transcribe", "bench", "calibrate", "lock", "bundle", "receipt")]
"""The commands that shut torch out, as the parent has done."""
READ_AT_IMPORT = "HF_", "XDG_", "HOME"
_starting = threading.Lock()


def _settled(environment):
    return {name: value for name, value in environment.items() if name.startswith(READ_AT_IMPORT)}


_USUAL = _settled(os.environ)


def can_fork(line, environment):
    return line[1:2] in LIGHT and _settled(environment) == _USUAL


@cache
def _parent():
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    with theirs:
        line = [sys.executable, "-P", __file__, str(theirs.fileno())]
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    atexit.register(process.communicate)
    return ours


class Forked:
    """As much of a Popen as the tests use. `streams` are the descriptors of its input, output and errors."""

    def __init__(self, line, environment, streams):
        self.args, self.returncode = line, None
        self._news, theirs = socket.socketpair()
        with _starting, theirs:
            socket.send_fds(_parent(), [b"."], [theirs.fileno(), *streams])
        self._news.sendall(json.dumps([line, environment, os.getcwd()]).encode() + b"\n")  # noqa: PTH109
        self.pid = self._number()

    def _number(self):
        return int(self._news.recv(12, socket.MSG_WAITALL))

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._news], [], [], timeout)[0]:
            self.returncode = self._number()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self._news.close()


def _next_request(requests):
    """Returns only in a child, one for each request. The parent ends when its standard input does."""
    while requests in select.select([requests, sys.stdin], [], [])[0]:
        descriptors = socket.recv_fds(requests, 1, 4)[1]
        if not os.fork():
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(-1, os.WNOHANG)
    os._exit(0)


def _become_command(news, streams):
    """Returns only in a child. This process tells the child's id, and then its exit status."""
    line, environment, folder = json.loads(news.makefile().readline())
    if pid := os.fork():
        for descriptor in streams:
            os.close(descriptor)
        news.sendall(b"%12d" % pid)
        news.sendall(b"%12d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv, sys.path[:0] = line, environment["PYTHONPATH"].split(os.pathsep)


if __name__ == "__main__":
    from runtime_host.cli import main
    from runtime_host.cli.options import stay_light

    stay_light()
    for module in WARM:
        importlib.import_module(module)
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        first, *streams = _next_request(requests)
    with socket.socket(fileno=first) as news:
        _become_command(news, streams)
    main()
