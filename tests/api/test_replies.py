import json

import pytest

from support.scripted import journal, script
from support.text_models import BOS, END, EOS, START, spell, user

HI = user("hi")


def whole(client, salt, model="m", extra=None, **options):
    body = {"cache_salt": salt, **(extra or {})}
    reply = client.chat.completions.create(model=model, messages=HI, extra_body=body, **options)
    return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage.completion_tokens


def streamed(client, salt, model="m", extra=None, **options):
    body = {"cache_salt": salt, **(extra or {})}
    *chunks, last = client.chat.completions.create(
        model=model, messages=HI, stream=True, stream_options={"include_usage": True}, extra_body=body, **options
    )
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


both_ways = pytest.mark.parametrize("ask", [whole, streamed])


@both_ways
@pytest.mark.parametrize("model", ["m", "pieces"])
def test_characters_split_over_tokens_arrive_whole(client, folders, ask, model):
    tokens = spell(folders[model], "🦩𠮷ก้\u2028")
    salt = script(tokens, pause=0.002)
    assert ask(client, salt, model) == ("🦩𠮷ก้\u2028", "stop", len(tokens) + 1)
    assert ask(client, salt, model, max_tokens=len(tokens) - 11) == ("🦩\ufffd", "length", len(tokens) - 11)


@both_ways
@pytest.mark.parametrize("burst", [1, 3, 50])
@pytest.mark.parametrize("stop", ["\nObserv", ["never", "\nObserv", ""]])
def test_a_stop_string_ends_the_reply_at_the_token_that_completes_it(client, folder, ask, burst, stop):
    used = [token for piece in ("ok", "\nOb", "s") for token in spell(folder, piece)] + spell(folder, "erv")
    salt = script(used + spell(folder, "ation: x"), "repeat", burst, pause=0.002)
    assert ask(client, salt, stop=stop) == ("ok", "stop", len(used))


@both_ways
def test_a_stop_string_is_found_inside_a_token(client, folder, ask):
    [token] = spell(folder, " pepper")
    assert ask(client, script([token], "repeat"), stop="pp") == (" pe", "stop", 1)


@both_ways
def test_the_start_of_a_stop_string_is_released_when_the_reply_ends(client, folder, ask):
    assert ask(client, script(spell(folder, "ok\nOb")), stop=["\nObservation:"])[:2] == ("ok\nOb", "stop")


def test_a_special_token_shows_no_text_but_can_be_a_stop(client, folder):
    salt = script([*spell(folder, "a"), START, *spell(folder, "b")])
    assert whole(client, salt)[0] == "ab"
    assert whole(client, salt, stop="<|start|>") == ("a", "stop", 2)


@pytest.mark.parametrize("token", [END, 40, 41, EOS])
def test_every_source_of_end_tokens_counts(client, token):
    assert whole(client, script([token], "repeat"), "tuned") == ("", "stop", 1)
    assert whole(client, script([token], "repeat"), "tuned", {"ignore_eos": True}, max_tokens=3)[1:] == ("length", 3)


@pytest.mark.parametrize("limit", [{}, {"max_tokens": 10**30}, {"max_completion_tokens": 600}])
def test_a_reply_may_run_to_the_end_of_the_context(client, limit):
    body = {"cache_salt": script([50], "repeat", 64)}
    reply = client.chat.completions.create(model="m", messages=HI, extra_body=body, **limit)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (512, "length")


def test_a_completion_keeps_its_leading_space_and_a_chat_drops_it(client, folders):
    salt = script(spell(folders["pieces"], "pepper, the"))
    reply = client.completions.create(model="pieces", prompt="Salt and", extra_body={"cache_salt": salt})
    assert reply.choices[0].text == " pepper, the"
    assert whole(client, salt, "pieces")[0] == "pepper, the"


def test_a_completion_finishes_the_character_that_its_prompt_began(client, folder):
    tokens = spell(folder, "a🦩")
    body = {"cache_salt": script(tokens[3:])}
    assert client.completions.create(model="m", prompt=tokens[:3], extra_body=body).choices[0].text == "🦩"
    assert client.completions.create(model="m", prompt=tokens[:3], echo=True, extra_body=body).choices[0].text == "a🦩"


def test_stream_usage_comes_once_at_the_end_and_counts_the_prompt_once(server, client, folder):
    request = {"model": "m", "messages": HI, "n": 3, "extra_body": {"cache_salt": script(spell(folder, "xyz"))}}
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        final = stream.get_final_completion()
    assert [(choice.message.role, choice.message.content) for choice in final.choices] == [("assistant", "xyz")] * 3
    assert [chunk.usage is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert chunks[-1].choices == []
    assert final.usage == client.chat.completions.create(**request).usage
    prompt = server.call("/tokenize", {"model": "m", "messages": HI})[1]
    assert (final.usage.prompt_tokens, final.usage.completion_tokens) == (prompt["count"], 12)


def test_a_stream_has_no_usage_unless_asked(server):
    *chunks, done = server.events("/v1/chat/completions", {"model": "m", "messages": HI})
    assert done == "[DONE]"
    assert not any("usage" in json.loads(chunk) for chunk in chunks)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_but_the_first(client, max_tokens):
    prompt = list(range(40, 80))
    request = {"model": "m", "prompt": [prompt], "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    request["extra_body"] = {"cache_salt": script([90])}
    [choice] = client.completions.create(**request).choices
    tokens = prompt + [90] * max_tokens
    assert choice.logprobs.token_logprobs == [None] + [-token / 8 for token in tokens[1:]]
    assert [top and len(top) for top in choice.logprobs.top_logprobs] == [None] + [2] * (len(tokens) - 1)
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == list(range(len(tokens)))
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [at for piece in pieces for at in piece.logprobs.token_logprobs] == choice.logprobs.token_logprobs


def test_echo_repeats_a_text_as_it_was_given(client, folder):
    body = {"cache_salt": script(spell(folder, " pepper"))}
    request = {"model": "m", "prompt": "Salt<|end|> and", "echo": True, "logprobs": 0, "max_tokens": 1}
    [choice] = client.completions.create(**request, extra_body=body).choices
    assert choice.text == "Salt<|end|> and pepper"
    assert choice.logprobs.tokens == ["<s>", "Salt", "<|end|>", " and", " pepper"]
    assert choice.logprobs.text_offset == [0, 0, 4, 11, 15]


def test_chat_logprobs_carry_each_tokens_bytes(client, folder):
    tokens = spell(folder, "ok🦩")
    request = {"model": "m", "messages": HI, "logprobs": True, "top_logprobs": 3, "max_tokens": len(tokens)}
    request["extra_body"] = {"cache_salt": script(tokens)}
    entries = client.chat.completions.create(**request).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "ok🦩"
    assert [(entry.logprob, len(entry.top_logprobs)) for entry in entries] == [(-token / 8, 3) for token in tokens]
    with client.chat.completions.stream(**request) as stream:
        assert [at for event in stream if event.type == "logprobs.content.delta" for at in event.content] == entries


def test_each_prompt_of_a_list_gets_n_choices_in_order(client, folder):
    salt = script(spell(folder, "!"))
    reply = client.completions.create(model="m", prompt=["a", "b"], n=2, echo=True, extra_body={"cache_salt": salt})
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a!", "a!", "b!", "b!"]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, 8)
    assert [entry["choice"] for entry in journal(folder, "admit", salt)] == [0, 1, 0, 1]


def admitted(client, folders, model, **fields):
    salt = script()
    client.completions.create(model=model, prompt="a", extra_body={"cache_salt": salt, **fields})
    return journal(folders[model], "admit", salt)[0]


def test_zero_is_a_seed_and_no_seed_is_a_fresh_one(client, folders):
    seeds = [admitted(client, folders, "m", seed=seed)["sampling_seed"] for seed in (0, 5, -2, None, None)]
    assert seeds[:3] == [0, 5, 2**64 - 2]
    assert len(set(seeds)) == 5


def test_sampling_defaults_come_from_the_model_and_yield_to_the_request(client, folders):
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.1}
    assert admitted(client, folders, "tuned")["sampling"].items() >= defaults.items()
    given = {"temperature": 0, "top_p": 1, "min_p": 0, "frequency_penalty": 0.5, "presence_penalty": -1}
    sampling = admitted(client, folders, "tuned", **given, top_k=-1, logit_bias={"9": 2, "7": -100})["sampling"]
    assert sampling == given | {"top_k": 0, "repetition_penalty": 1.1, "logit_bias": [[7, -100], [9, 2]]}
    assert admitted(client, folders, "m")["sampling"]["temperature"] == 1
    assert admitted(client, folders, "bare")["sampling"]["temperature"] == 0


def test_chats_and_completions_both_start_with_one_bos(client, folders):
    whole(client, salt := script())
    assert journal(folders["m"], "admit", salt)[0]["tokens"][:2] == [BOS, START]
    assert admitted(client, folders, "m")["tokens"] == [BOS, *spell(folders["m"], "a")]


def test_tokenize_and_detokenize_are_inverses(server):
    for model in ("m", "pieces"):
        text = "Salt  and 🦩<|end|>\n"
        tokens = server.call("/tokenize", {"model": model, "prompt": text, "add_special_tokens": False})[1]["tokens"]
        assert server.call("/detokenize", {"model": model, "tokens": tokens}) == (
            200,
            {"prompt": text, "content": text},
        )
        assert server.call("/tokenize", {"model": model, "prompt": text})[1]["tokens"] == [BOS, *tokens]


def test_models_are_listed_as_typed_and_by_alias_and_loaded_once(client, folders):
    assert {model.id for model in client.models.list() if model.loaded} == {*folders, *map(str, folders.values())}
    assert client.models.retrieve(str(folders["m"])).max_model_len == 512
    assert [len(journal(folder, "open")) for folder in folders.values()] == [1] * len(folders)
