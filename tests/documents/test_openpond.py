import hashlib
import json

import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from runtime_host.documents.openpond import canonical, content_hash, content_hash_rule, sealed, value_hash
from support.documents import FORMATS

VECTORS = FORMATS / "openpond/canonical-identities.json"

scalars = (
    st.none()
    | st.booleans()
    | st.integers(1 - 2**53, 2**53 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
names = st.text().filter(lambda key: not key.isdigit())


@pytest.mark.skipif(not VECTORS.exists(), reason="openpond's vectors are not here")
def test_the_published_vectors_reproduce():
    vectors = json.loads(VECTORS.read_bytes())["vectors"]
    assert len(vectors) == 10
    for vector in vectors:
        assert (canonical(vector["value"]), value_hash(vector["value"])) == (vector["canonical"], vector["sha256"])


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=8))
def test_without_indices_it_is_rfc_8785(value):
    assert canonical(value).encode() == rfc8785.dumps(value)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"": 0, "-1": 0, "11": 0, "9": 0, "09": 0, "0": 0}, '{"0":0,"9":0,"11":0,"":0,"-1":0,"09":0}'),
        ({"9999999999": 0, "4294967295": 0, "!": 0, "7": 0}, '{"7":0,"!":0,"4294967295":0,"9999999999":0}'),
        ({"\udfff": "a\ud83d"}, '{"\\udfff":"a\\ud83d"}'),
        ([2**53 + 1, 10**22, -0.0, True], "[9007199254740992,1e+22,0,true]"),
    ],
)
def test_where_it_differs_from_rfc_8785(value, text):
    assert canonical(value) == text


@pytest.mark.parametrize("value", [float("nan"), [float("inf")], 10**400, b""])
def test_what_json_cannot_hold_is_refused(value):
    with pytest.raises(ValueError):
        canonical(value)


def test_a_content_hash_covers_nested_hashes_but_not_itself():
    document = sealed({"inner": {"contentHash": "a"}, "contentHash": "stale"})
    assert document["contentHash"] == hashlib.sha256(b'{"inner":{"contentHash":"a"}}').hexdigest()
    assert content_hash(document) == document["contentHash"]
    assert not list(content_hash_rule(document))
    assert [problem.place for problem in content_hash_rule({**document, "more": None})] == ["contentHash"]
