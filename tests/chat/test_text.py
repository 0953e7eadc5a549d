import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_host.chat import Detokenizer
from runtime_host.chat.defaults import default_sampling, end_tokens
from runtime_host.chat.stops import Stops
from runtime_host.chat.vocabulary import Vocabulary, load_tokenizer
from runtime_host.spec import LoadError, Sampling
from support.text_models import byte_level, sentencepiece

BYTES, PIECES = Vocabulary(byte_level()), Vocabulary(sentencepiece())
seeded = settings(derandomize=True, deadline=None)


@seeded
@given(st.sampled_from([BYTES, PIECES]), st.text() | st.text(" \nthe cat\ufffd"))
def test_decoding_a_token_at_a_time_equals_decoding_them_together(vocabulary, text):
    tokens = vocabulary.encode(text)
    assert Detokenizer(vocabulary).whole(tokens) == vocabulary.tokenizer.decode(tokens)


@seeded
@given(st.lists(st.integers(0, BYTES.tokenizer.get_vocab_size() + 8)))
def test_broken_bytes_and_unused_ids_decode_as_the_tokenizer_decodes_them(tokens):
    assert Detokenizer(BYTES).whole(tokens) == BYTES.tokenizer.decode(tokens)


@seeded
@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_stops_hold_back_only_what_may_start_one(pieces, strings):
    stops, shown, seen = Stops(strings), "", ""
    for piece in pieces:
        text, stopped = stops.add(piece)
        shown, seen = shown + text, seen + piece
        starts = [seen.find(string) for string in strings if string in seen]
        assert bool(stopped) == bool(starts)
        if stopped:
            assert shown == seen[: min(starts)]
            assert stopped in strings and seen.startswith(shown + stopped)
            return
        assert shown + stops.held == seen
        assert not stops.held or any(string.startswith(stops.held) for string in strings)


def test_truncation_saved_in_a_tokenizer_never_cuts_a_prompt():
    tokenizer = byte_level()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    assert len(Vocabulary(tokenizer).encode("x" * 10)) == 10


def test_a_folder_with_no_tokenizer_fails_the_load(tmp_path):
    with pytest.raises(LoadError, match="has no tokenizer"):
        load_tokenizer(tmp_path)


def test_a_model_needs_no_generation_config(tmp_path):
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": [4, 5]}}')
    assert (default_sampling(tmp_path), end_tokens(tmp_path, None)) == (Sampling(), {4, 5})


@pytest.mark.parametrize("content", ["{", "[]", '{"top_p": 7}', '{"eos_token_id": "</s>"}', '{"do_sample": "no"}'])
def test_a_broken_generation_config_fails_the_load_by_name(tmp_path, content):
    (tmp_path / "generation_config.json").write_text(content)
    with pytest.raises(LoadError, match=r"generation_config\.json"):
        default_sampling(tmp_path)
        end_tokens(tmp_path, None)
