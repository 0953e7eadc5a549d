from contextlib import ExitStack, closing

import openai
import pytest

from support.scripted import journal, script
from support.servers import eventually
from support.text_models import spell, user

both_ways = pytest.mark.parametrize("stream", [False, True])


def start(server, salt, stream, prompt="a", **fields):
    body = {"model": "m", "prompt": prompt, "cache_salt": salt, "stream": stream, **fields}
    return closing(server.send("/v1/completions", body))


@both_ways
def test_closing_during_decode_frees_every_lane(server, folder, stream):
    with start(server, salt := script([50], "wait"), stream, n=2):
        eventually(lambda: len(journal(folder, "admit", salt)) == 2)
        assert not journal(folder, "retire", salt)
    eventually(lambda: len(journal(folder, "retire", salt)) == 2)


@both_ways
def test_closing_during_prefill_frees_the_lane(server, folder, stream):
    with start(server, salt := script([50], pause=0.3), stream, prompt=[9] * 500):
        eventually(lambda: journal(folder, "admit", salt))
    [retired] = eventually(lambda: journal(folder, "retire", salt))
    assert retired["position"] < 500


@both_ways
def test_a_request_closed_in_the_queue_never_runs(server, client, folder, stream):
    def settle():  # Another model's answer shows that the server has seen all that came before.
        client.completions.create(model="pieces", prompt="a")

    with ExitStack() as blockers:
        blockers.enter_context(start(server, blocking := script(then="wait"), True, n=2))
        eventually(lambda: len(journal(folder, "admit", blocking)) == 2)
        with start(server, queued := script(), stream):
            settle()
        settle()
    client.completions.create(model="m", prompt="a")
    assert not journal(folder, "admit", queued)


def test_a_stop_string_frees_its_lane(client, folder):
    salt = script(spell(folder, "a."), "wait")
    assert client.completions.create(model="m", prompt="a", stop=".", extra_body={"cache_salt": salt}).choices
    eventually(lambda: journal(folder, "retire", salt))


def test_a_silent_stream_gets_heartbeats(server, folder):
    with start(server, script(spell(folder, "held"), "wait"), True, stop="held back") as connection:
        response = connection.getresponse()
        assert response.getheader("content-type").startswith("text/event-stream")
        assert response.readline() == b": heartbeat\n"


def test_a_lane_that_fails_gives_an_error_after_its_text(server, client, folder):
    request = {"model": "m", "messages": user("hi"), "extra_body": {"cache_salt": script(spell(folder, "xy"), "fail")}}
    with pytest.raises(openai.InternalServerError, match="not finite") as caught:
        client.chat.completions.create(**request)
    assert caught.value.status_code == 503
    text = ""
    with pytest.raises(openai.APIError, match="not finite"):
        for chunk in client.chat.completions.create(**request, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "xy"
    assert server.call("/health")[0] == 200
