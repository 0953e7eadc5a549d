"""A command on a real terminal, with someone typing at it."""

import os
import pty
import re
import select
import signal
import subprocess
import termios
import time
from contextlib import contextmanager, suppress

from .servers import COMMAND, PATIENCE, environment

STYLES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor = process, descriptor
        self.raw, self._seen = b"", 0

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def expect(self, text):
        """What was shown since the last call, up to and with this text."""
        deadline = time.monotonic() + PATIENCE
        while (place := self.raw.find(text.encode(), self._seen)) < 0:
            data = b""
            if select.select([self._descriptor], [], [], max(0, deadline - time.monotonic()))[0]:
                with suppress(OSError):
                    data = os.read(self._descriptor, 65536)
            assert data, f"{text!r} was not in {self.raw[self._seen :]!r}"
            self.raw += data
        start, self._seen = self._seen, place + len(text.encode())
        return STYLES.sub("", self.raw[start : self._seen].decode(errors="replace"))


def _log_in(descriptor):
    os.login_tty(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests that a shell runs in the background are born ignoring it.


@contextmanager
def terminal(*arguments, **variables):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    with (
        environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1", **variables) as env,
        subprocess.Popen([COMMAND, *map(str, arguments)], env=env, preexec_fn=lambda: _log_in(theirs)) as process,
    ):
        os.close(theirs)
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
