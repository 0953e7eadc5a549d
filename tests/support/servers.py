"""Real `runtime-host` processes, with the scripted backend installed."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import psutil

from .forking import Forked, can_fork
from .scripted import search_path

COMMAND = str(Path(sys.executable).with_name("runtime-host"))
SHARED_DATA = Path(__file__).parents[3] / "shared" / "data"
PATIENCE = 120
"""Seconds after which a wait counts as a hang."""


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def environment(**variables):
    with tempfile.TemporaryDirectory() as folder:
        yield os.environ | {"PYTHONPATH": search_path(Path(folder))} | variables


@contextmanager
def _started(line, env, output, errors, fresh):
    """Its input is empty. It is killed at the end."""
    with open(os.devnull) as nothing:  # noqa: PTH123
        if not fresh and can_fork(line, env):
            process = Forked(line, env, [stream.fileno() for stream in (nothing, output, errors)])
        else:
            process = subprocess.Popen(line, env=env, stdin=nothing, stdout=output, stderr=errors)
    with process:
        try:
            yield process
        finally:
            process.kill()


def command(*arguments, stdin="", **variables):
    with environment(**variables) as env:
        line = [COMMAND, *map(str, arguments)]
        if stdin or variables:
            return subprocess.run(line, env=env, input=stdin, capture_output=True, text=True, timeout=PATIENCE)
        with tempfile.NamedTemporaryFile() as output, tempfile.NamedTemporaryFile() as errors:
            with _started(line, env, output, errors, fresh=False) as process:
                status = process.wait(PATIENCE)
            return subprocess.CompletedProcess(
                line, status, *(Path(each.name).read_text() for each in (output, errors))
            )


class Server:
    def __init__(self, process, log, key):
        self.process, self._log = process, log
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.key = key or "unused"

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        eventually(lambda: "Serving on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.search(r":(\d+)/v1", self.log)[1])
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=self.key, max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        """An open connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, self.headers if headers is None else headers)
        return connection

    def call(self, *request, **options):
        """The status, and the body as JSON."""
        with closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, json.load(response)

    def events(self, path, body):
        """The `data:` lines of a stream."""
        with closing(self.send(path, body | {"stream": True})) as connection:
            lines = connection.getresponse().read().decode().splitlines()
        return [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]


@contextmanager
def serving(*arguments, key=None, wait=True, fresh=False):
    with environment() as env, tempfile.NamedTemporaryFile() as log:
        line = [COMMAND, "serve", "--port", "0", *map(str, arguments), *(["--api-key", key] if key else [])]
        with _started(line, env, log, log, fresh) as process:
            server = Server(process, Path(log.name), key)
            if wait:
                server.wait()
            yield server
            assert "Traceback" not in server.log, server.log
