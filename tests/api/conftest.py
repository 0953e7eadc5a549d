import warnings

import pytest

from support.servers import serving
from support.text_models import END, save_text_model, sentencepiece

LACKING = "This model was exported without it."


@pytest.fixture(autouse=True)
def _completions_are_deprecated_only_at_openai():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    tuned = {"eos_token_id": [END, 40], "temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05}
    lacking = dict.fromkeys(["logprobs", "logit_bias", "penalties"], LACKING)
    return {
        "m": save_text_model(root / "m"),
        "pieces": save_text_model(root / "pieces", sentencepiece),
        "tuned": save_text_model(root / "tuned", generation=tuned | {"repetition_penalty": 1.1}, eos_token_id=41),
        "bare": save_text_model(root / "bare", template=None, generation={"do_sample": False}, capabilities=lacking),
    }


@pytest.fixture(scope="session")
def folder(folders):
    return folders["m"]


@pytest.fixture(scope="session")
def server(folders):
    """It has a key, so that every test also passes through the guards."""
    aliases = [f"--alias={name}={folder}" for name, folder in folders.items()]
    access = ["--allow-host", "Box.example", "--allow-origin", "https://app.example/"]
    with serving(*folders.values(), *aliases, *access, "--max-lanes", 2, key="open-sesame") as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    return server.client
