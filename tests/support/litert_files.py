"""The tiny .litertlm file, and others with its graph."""

import io
import string
from pathlib import Path

import litert_lm_builder as builder
import sentencepiece
from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from runtime_host_litert.container import Container

TINY = Path(__file__).parents[1] / "litert" / "tiny.litertlm"
"""See make_tiny.py, beside it, for what it has learnt."""


def like_gemma(folder, dummy_prefix=False):
    """With SentencePiece, and affixes in place of a template. The graph never learnt these tokens, so it babbles."""
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            ["the quick brown fox jumps over a lazy dog, Hi user model é", string.punctuation + string.digits] * 9
        ),
        model_writer=pieces,
        model_type="bpe",
        vocab_size=264,
        character_coverage=1.0,
        user_defined_symbols=["<turn>", "<end>", "\n", *(f"<unused{n}>" for n in range(150))],
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    affixes = {role: {"prefix": f"<turn>{role}\n", "suffix": "<end>\n"} for role in ("user", "model")}
    metadata = LlmMetadata(
        start_token={"token_ids": {"ids": [1]}},
        stop_tokens=[{"token_str": "<end>"}],
        prompt_templates=affixes,
        sampler_params={"type": "TOP_P", "k": 40, "p": 0.95, "temperature": 0.8},
        max_num_tokens=1024,
        llm_model_type={"generic_model": {}},
    )
    return _build(folder, metadata, "tokenizer.model", pieces.getvalue())


def with_channel(folder, start, end):
    """The tiny file, with the text between two markers declared a thought."""
    metadata = Container(TINY).metadata
    metadata.channels.add(channel_name="thought", start=start, end=end)
    return _build(folder, metadata, *Container(TINY).tokenizer())


def with_tokenizer(folder, name, content):
    return _build(folder, Container(TINY).metadata, name, content)


def _build(folder, metadata, tokenizer, content):
    [graph] = Container(TINY)._spans(AnySectionDataType.TFLiteModel)
    parts = {tokenizer: content, "graph": TINY.read_bytes()[graph], "about.pb": metadata.SerializeToString()}
    for name, data in parts.items():
        (folder / name).write_bytes(data)
    making = builder.LitertLmFileBuilder().add_llm_metadata(str(folder / "about.pb"))
    add = making.add_hf_tokenizer if tokenizer == "tokenizer.json" else making.add_sentencepiece_tokenizer
    add(str(folder / tokenizer))
    making.add_tflite_model(str(folder / "graph"), builder.TfLiteModelType.PREFILL_DECODE)
    with (folder / "model.litertlm").open("wb") as file:
        making.build(file)
    return folder / "model.litertlm"
