"""The tokenizer, chat template and generation settings that a GGUF file holds."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash
from pydantic import BaseModel, Field, InstanceOf, NonNegativeInt
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from runtime_host.models.checkpoint import validate
from runtime_host.models.gguf import Header, Strings, conversion_of
from runtime_host.routing import explain
from runtime_host.spec import LoadError, cache_load, cache_save

from .tokenizer_files import joined_template

SPACE = "▁"
ENDS = {
    "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>",
    "<end_of_turn>", "<turn|>", "<|tool_response>", "<end_of_utterance>", "<|EOT|>", "<EOT>", "▁<EOT>",
    "<\uff5cend▁of▁sentence\uff5c>",
}  # fmt: skip
"""A file names only one of its model's end tokens, so the rest are known by their spelling."""
SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
UNSUPPORTED_SAMPLERS = ("general.sampling.mirostat", "general.sampling.xtc_probability", "general.sampling.sequence")
SENTENCEPIECE_IDS = {f"tokenizer.ggml.{name}_token_id": n for n, name in enumerate(("unknown", "bos", "eos"))}
"""llama.cpp assumes these where a SentencePiece vocabulary does not name them."""


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. A file gives only a name for this."""

    patterns: Sequence[str]
    whole_words: bool = False
    """Whether a word that is in the vocabulary is taken as it is, with no merging."""
    begins: bool = False
    """Whether a text begins with the BOS token, where the file does not say."""


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GAPS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"


def _words(letters: str, digits: int) -> str:
    return rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_GAPS}"


def _cased_words(ending: str, digits: int) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_GAPS}"


_FAMILIES = {
    "llama-bpe llama3 llama-v3 falcon3": Splitting([_words(r"\p{L}", 3)], True, True),
    "smaug-bpe dbrx": Splitting([_words(r"\p{L}", 3)]),
    "qwen2 deepseek-r1-qwen": Splitting([_words(r"\p{L}", 1)]),
    "qwen35": Splitting([_words(r"\p{L}\p{M}", 1)]),
    "tekken pixtral": Splitting([_cased_words("", 1)], True, True),
    "gpt-4o": Splitting([_cased_words(f"(?i:{_ENDINGS})?", 3)]),
    "smollm starcoder refact": Splitting([r"\p{N}", _GPT2]),
    "gpt-2 olmo": Splitting([_GPT2]),
    "deepseek-coder": Splitting([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", r"\p{N}"]),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}


class Settings(BaseModel, alias_generator="tokenizer.ggml.{}".format):
    model: Literal["gpt2", "llama", "gemma4"]
    """Byte-level BPE, SentencePiece, or BPE over SentencePiece's spelling."""
    pre: str = "default"
    tokens: InstanceOf[Strings]
    token_type: list[int]
    merges: InstanceOf[Strings] | None = None
    scores: list[float] = []
    add_space_prefix: bool | None = None
    prepend_scheme: Literal["never", "first", "always"] = Field(
        "never", alias="tokenizer.ggml.metaspace.prepend_scheme"
    )
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: NonNegativeInt | None = None
    fim_pad_token_id: NonNegativeInt | None = None
    fim_rep_token_id: NonNegativeInt | None = None
    fim_sep_token_id: NonNegativeInt | None = None
    suppress_tokens: list[int] = []


class GgufText:
    def __init__(self, header: Header) -> None:
        self._path, self._metadata = header.file.path, header.metadata
        assumed = SENTENCEPIECE_IDS if header.metadata.get("tokenizer.ggml.model") == "llama" else {}
        self._settings = settings = validate(assumed | header.metadata, Settings, f"the header of {self._path.name}")
        self._tokens = tokens = list(settings.tokens)
        named = [token for name, token in settings if name.endswith("_id") and token is not None]
        lists: list[Sequence[float]] = [settings.token_type, *[settings.scores] * (settings.model == "llama")]
        if any(len(each) != len(tokens) for each in lists) or max(named, default=0) >= len(tokens):
            raise LoadError(f"The token types, scores or special tokens of {self._path} do not match its vocabulary.")
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        self._template = joined_template({name: str(header.metadata.get(key, "")) for name, key in keys.items()}) or ""

    @classmethod
    def of_model(cls, path: Path) -> "GgufText":
        conversion_of(header := Header(path))
        return cls(header)

    @property
    def sampling(self) -> dict[str, Any]:
        """As in a generation_config.json."""
        config = {name: self._metadata.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
        if self._metadata.get("general.sampling.penalty_last_n") == 0:
            config["repetition_penalty"] = None
        return config | {"suppress_tokens": [n for n in self._settings.suppress_tokens if 0 <= n < len(self._tokens)]}

    @property
    def unsupported_sampling(self) -> list[str]:
        """The keys that ask for a sampler that llama.cpp has and this host lacks."""
        window = ("general.sampling.penalty_last_n",) if self.sampling["repetition_penalty"] not in (None, 1) else ()
        return [key for key in (*UNSUPPORTED_SAMPLERS, *window) if self._metadata.get(key) not in (None, "", 0, -1)]

    def tokenizer(self) -> Any:
        """One of transformers', which renders the template."""
        from transformers import TokenizersBackend

        settings, tokens = self._settings, self._tokens
        vocabulary = dict(zip(tokens, range(len(tokens)), strict=True))
        backend, begins = self._byte_level(vocabulary) if settings.model == "gpt2" else self._pieces(vocabulary)
        # Gemma 4 needs its BOS token. Early files say that it does not, and llama.cpp overrides them too.
        if settings.add_bos_token is not None and settings.model != "gemma4":
            begins = settings.add_bos_token
        kinds, markers = np.array(settings.token_type), {*self.end_tokens, settings.bos_token_id if begins else None}
        kinds[[token for token in markers if token is not None and kinds[token] == Kind.NORMAL]] = Kind.CONTROL
        added = np.flatnonzero(np.isin(kinds, (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))).tolist()
        backend.add_tokens(
            [AddedToken(tokens[n], special=bool(kinds[n] != Kind.USER_DEFINED), normalized=False) for n in added]
        )

        class GgufTokenizer(TokenizersBackend):
            _tokenizer = backend  # Given as an argument, it would be copied, which doubles the time.

        ids = settings.bos_token_id, settings.eos_token_id, settings.unknown_token_id, settings.padding_token_id
        # To name an ordinary token here would make it a special one.
        spellings = (tokens[token] if token is not None and token in added else None for token in ids)
        return GgufTokenizer(  # type: ignore[no-untyped-call]
            chat_template=self._template or None,
            add_bos_token=begins,
            add_eos_token=settings.add_eos_token,
            **dict(zip(("bos_token", "eos_token", "unk_token", "pad_token"), spellings, strict=True)),
        )

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        settings = self._settings
        spelt = (
            number
            for number, token in enumerate(self._tokens)
            if token in ENDS and (settings.token_type[number] != Kind.NORMAL or token in self._template)
        )
        named = settings.eos_token_id, settings.eot_token_id, settings.eom_token_id
        infill = settings.fim_pad_token_id, settings.fim_rep_token_id, settings.fim_sep_token_id
        return frozenset(token for token in (*spelt, *named, *infill) if token is not None)

    def _byte_level(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        if not (splitting := SPLITTINGS.get(self._settings.pre)):
            raise LoadError(
                f"{self._path} splits text by the unknown rule {self._settings.pre!r} (tokenizer.ggml.pre). "
                f"The known ones are {', '.join(SPLITTINGS)}."
            )
        tokenizer = self._bpe(vocabulary, ignore_merges=splitting.whole_words)
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*splits, spell]), decoders.ByteLevel()
        return tokenizer, splitting.begins

    def _pieces(self, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
        tokenizer = self._bpe(vocabulary, byte_fallback=True)
        prefixed = self._settings.model == "llama" and self._settings.add_space_prefix is not False
        tokenizer.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
        )
        if self._settings.model == "gemma4" and self._settings.prepend_scheme != "never":
            prefixed = True
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, self._settings.prepend_scheme, split=False)
        steps = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
        tokenizer.decoder = decoders.Sequence([*steps, *[decoders.Strip(" ", 1)] * prefixed])
        return tokenizer, True

    def _bpe(self, vocabulary: dict[str, int], **options: Any) -> Tokenizer:
        if self._settings.model == "llama":
            merges = self._scored_merges(vocabulary)
        elif self._settings.merges:
            merges = [merge.partition(" ")[::2] for merge in self._settings.merges]
        else:
            raise LoadError(f"{self._path} lacks tokenizer.ggml.merges.")
        try:
            return Tokenizer(BPE(vocabulary, merges, **options))
        except Exception as error:
            raise LoadError(f"The merges of {self._path} do not match its vocabulary: {explain(error)}") from error

    def _scored_merges(self, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the token of the highest score. Listing them takes seconds."""
        settings, tokens = self._settings, self._tokens
        sources = (
            Path(__file__).read_bytes(),
            settings.tokens.content,
            np.array([settings.scores, settings.token_type]).tobytes(),
        )
        key = xxhash.xxh3_128_hexdigest(b"".join(sources))
        if (listed := cache_load("merges", key)) is None:
            ranked = (
                tokens[n]
                for n in np.argsort(np.negative(settings.scores), kind="stable")
                if settings.token_type[n] == Kind.NORMAL
            )
            halves = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
            pairs = [(vocabulary[a], vocabulary[b]) for a, b in halves if a in vocabulary and b in vocabulary]
            cache_save("merges", key, listed := np.array(pairs, np.int32).tobytes())
        numbers = np.frombuffer(listed, np.int32).tolist()
        return [(tokens[a], tokens[b]) for a, b in zip(numbers[::2], numbers[1::2], strict=True)]
