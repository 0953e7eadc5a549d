"""Documents as people save them, and as people break them."""

import json
import re
import subprocess
import sys

import pytest

from runtime_host.documents import DocumentError, read_bundle, read_lock, read_lock_document
from runtime_host.documents.ids import content_id
from runtime_host.documents.reader import MOST_BYTES
from support.documents import GONE, changed, eliza, hitch_lock, hitch_model, own_lock, own_manifest, save, sha256


def pretty(document):
    return json.dumps(document, indent=2, ensure_ascii=False)


SAVED = {
    "bom": lambda document: pretty(document).encode("utf-8-sig"),
    "crlf": lambda document: pretty(document).replace("\n", "\r\n").encode(),
    "utf-16": lambda document: pretty(document).encode("utf-16"),
    "escaped": lambda document: json.dumps(document, separators=(",", ":")).replace("/", "\\/").encode(),
    "sorted": lambda document: json.dumps(document, sort_keys=True, indent="\t").encode(),
    "1.0": lambda document: re.sub(r'(": -?\d+)(,?)$', r"\1.0\2", pretty(document), flags=re.M).encode(),
    "1e0": lambda document: re.sub(r'(": -?[\d.]+)(,?)$', r"\1e0\2", pretty(document), flags=re.M).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_the_way_that_a_document_is_saved_changes_nothing(way, tmp_path):
    locks = [(read_lock_document, each) for each in (own_lock(), hitch_lock("node"), hitch_model())]
    for read, document in [(read_bundle, eliza()), (read_bundle, own_manifest()), *locks]:
        expected = read(file := save(tmp_path / "document.json", document))
        file.write_bytes(SAVED[way](document))
        assert read(file) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1, column 1: is not valid JSON"),
        (b'{\r\n  "a": 1\r\n  "b": 2\r\n}', "line 3, column 3: is not valid JSON: Expecting ','"),
        (b'{"a": "caf\xe9"}', "byte 10: is not UTF-8 text"),
        (b"[]", "should hold a JSON object"),
        (b'{"a": {"b": 1, "c": 2, "c": 3}}', 'has the key "c" twice in the object that starts with "b"'),
        (b"[" * 200_000, "is nested too deeply"),
        (b" " * (MOST_BYTES + 1), "is larger than the 32 MiB"),
        (b'{"model_type": "llama"}', "is not a (lock|bundle manifest)"),
        (None, "cannot be read: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("read", [read_bundle, read_lock])
def test_a_broken_file_gets_its_name_place_and_cause(read, content, message, tmp_path):
    file = tmp_path / "broken.json"
    if content is not None:
        file.write_bytes(content)
    with pytest.raises(DocumentError, match=f"^{re.escape(str(file))}: {message}[^\n]*$"):
        read(file)


def test_every_misshapen_field_is_named_at_once(tmp_path):
    changes = {
        "execution.platform.cpu_threads": "4",
        "execution.hicache": 0,
        "execution.prefix_cache.mode": GONE,
        "generation.top_p": float("nan"),
        "generation.seed": 1.5,
        "protocol.input_modalities.0": "image",
        "resources.line\nbreak": 1,
        "model_node": None,
    }
    with pytest.raises(DocumentError, match=r"; and 5 more$") as caught:
        read_lock(save(tmp_path / "lock.json", changed(hitch_lock("cpu"), changes)))
    assert dict(caught.value.problems) == {
        "execution.platform.cpu_threads": 'should be a valid integer, not "4"',
        "execution.hicache": "should be a boolean, not 0",
        "execution.prefix_cache.mode": "is missing",
        "generation.top_p": "should be a finite number, not NaN",
        "generation.seed": "should be a valid integer, not 1.5",
        "protocol.input_modalities[0]": "should be 'text', not \"image\"",
        "resources.line\\nbreak": "is not a field of this format",
        "model_node": "should be an object, not null",
    }


def test_ids_hash_the_text_that_ecmascript_would_write():
    value = {"￿": None, "😀": [1.0, -0.0, 1e-7, 0.000001, 1e21], "é": "\n"}
    text = '{"é":"\\n","😀":[1,0,1e-7,0.000001,1e+21],"￿":null}'
    assert content_id(value) == f"sha256:{sha256(text.encode())}"


@pytest.mark.parametrize("changes", [{"generation.seed": 2**53 + 1}, {"execution.quantization": "\ud800"}])
def test_a_value_with_no_canonical_form_is_refused(changes, tmp_path):
    with pytest.raises(DocumentError, match=r"cannot be recomputed|execution\.quantization"):
        read_lock(save(tmp_path / "lock.json", changed(hitch_lock("cpu"), changes)))


def test_a_bare_model_does_not_pay_for_this_package():
    program = "import sys, runtime_host.cli, runtime_host.api, runtime_host.serving.__main__; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "runtime_host.routing" in modules and "runtime_host.documents" not in modules
