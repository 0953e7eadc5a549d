import pytest
from tokenizers import Tokenizer

from support.agents import save_agent_model
from support.scripted import NEWER_CAPABILITIES, journal, script
from support.servers import serving
from support.text_models import spell


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"), capabilities=NEWER_CAPABILITIES)


@pytest.fixture(scope="package")
def server(folder):
    with serving(folder, "--alias", "m", "--context", 16384, key="open-sesame") as running:
        yield running


@pytest.fixture
def saying(folder):
    """The field that makes the model say a text."""
    return lambda text="ok", *then, **pace: {"cache_salt": script(spell(folder, text), *then, **pace)}


@pytest.fixture
def admitted(server, folder, saying):
    """What the engine is given for a body, with the prompt also as `text`."""

    def send(path, body):
        salt = saying("")
        status, reply = server.call(path, body | salt)
        assert status == 200, reply
        [entry] = journal(folder, "admit", salt["cache_salt"])
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        return entry | {"text": tokenizer.decode(entry["tokens"], skip_special_tokens=False)}

    return send
