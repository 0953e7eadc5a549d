import json
import signal
from contextlib import closing

import psutil
import pytest

from runtime_host.serving.wire import Unpacker, pack
from runtime_host.spec import available_threads
from support.scripted import journal, script
from support.servers import PATIENCE, eventually, gone, serving
from support.text_models import save_text_model


def worker_of(folder):
    return eventually(lambda: journal(folder, "open"))[0]


def waiting(server, folder, **fields):
    """A connection whose request has begun, and will never end."""
    salt = script([50], "wait")
    connection = server.send("/v1/completions", {"model": str(folder), "prompt": "a", "cache_salt": salt, **fields})
    eventually(lambda: journal(folder, "admit", salt))
    return closing(connection)


def last_event(connection):
    return json.loads(connection.getresponse().read().split(b"data: ")[-1])


def test_messages_survive_any_split():
    messages = [[(1, [], [], 0, None, None)], "x" * 300, []]
    data = b"".join(map(pack, messages))
    for size in (1, 7, len(data)):
        unpacker = Unpacker()
        assert [each for at in range(0, len(data), size) for each in unpacker.feed(data[at : at + size])] == messages


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_streams_with_an_error_and_exits_cleanly(tmp_path, number):
    folder = save_text_model(tmp_path)
    with serving(folder, "--drain-timeout", 0.1) as server, waiting(server, folder, stream=True) as streamed:
        server.process.send_signal(number)
        assert "shut down" in last_event(streamed)["error"]["message"]
        assert server.process.wait(PATIENCE) == 0
        assert gone(worker_of(folder)["pid"])
        assert journal(folder, "close")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 0)])
def test_a_worker_that_is_stuck_loading_does_not_outlive_its_host(tmp_path, number, status):
    folder = save_text_model(tmp_path, on_open="hang")
    with serving(folder, wait=False) as server:
        worker = worker_of(folder)
        server.process.send_signal(number)
        assert server.process.wait(PATIENCE) == status
        eventually(lambda: gone(worker["pid"]))


@pytest.fixture(scope="module")
def idle(tmp_path_factory):
    folder = save_text_model(tmp_path_factory.mktemp("model"))
    with serving(folder, folder, "--context", 100, "--kv-tokens", 200, "--quantize", "q8_0", fresh=True) as server:
        assert server.events("/v1/completions", {"prompt": "a"})[-1] == "[DONE]"
        yield server, folder


def test_an_idle_server_never_wakes(idle):
    server, folder = idle
    processes = [psutil.Process(pid) for pid in (server.process.pid, worker_of(folder)["pid"])]
    samples = []

    def asleep_for_a_hundred_looks():
        samples.append([(process.num_ctx_switches(), process.cpu_times()) for process in processes])
        return samples[-100:] == [samples[-1]] * 100

    assert eventually(asleep_for_a_hundred_looks)


def test_both_processes_stay_light(idle):
    server, folder = idle
    worker = worker_of(folder)
    assert not {"torch", "transformers", "fastapi"}.intersection(worker["modules"])
    assert not any("libtorch" in region.path for region in psutil.Process(server.process.pid).memory_maps())
    pools = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": str(available_threads()), "OMP_WAIT_POLICY": "PASSIVE"}
    assert worker["pools"].items() >= pools.items()


def test_flags_reach_the_backend_and_the_start_is_reported(idle):
    server, folder = idle
    [worker] = journal(folder, "open")
    assert worker["options"].items() >= {"context": 100, "kv_tokens": 200, "quantize": "q8_0", "threads": None}.items()
    assert "backend scripted, none, drafts off, context 100, KV pool 65,536 tokens (4 MiB)" in server.log
