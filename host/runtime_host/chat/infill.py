"""Fill-in-the-middle prompts, for a vocabulary that has the tokens for them."""

from collections.abc import Sequence
from functools import cached_property

from .checked import RequestError
from .controls import Controls
from .request import ContextFile
from .vocabulary import Vocabulary

MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
"""The tokens that come before the prefix, the suffix and the middle."""
REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<REPO>", "<repo_name>", "<reponame>")
FILE_SEPARATOR = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>")
ENDS = ("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<EOT>", "<|EOT|>")
"""A middle may end with one of these, which a chat model's files do not list as end tokens."""


class Infill:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        added = {entry.content: token for token, entry in self._tokenizer.get_added_tokens_decoder().items()}
        self._markers = next((markers for markers in MARKERS if added.keys() >= set(markers)), ())
        self._repository = next(filter(added.__contains__, REPOSITORY), "")
        self._separator = next(filter(added.__contains__, FILE_SEPARATOR), "")
        self._spellings = [*self._markers, *filter(added.__contains__, (*REPOSITORY, *FILE_SEPARATOR, *ENDS))]
        self.end_tokens = frozenset(added[spelling] for spelling in self._spellings)

    @cached_property
    def _controls(self) -> Controls:
        return Controls(self._tokenizer, " ".join(self._spellings))

    def encode(self, prefix: str, suffix: str, files: Sequence[ContextFile]) -> list[int]:
        """Source code that spells a control token stays text."""
        if not self._markers:
            message = "A suffix needs a model with fill-in-the-middle tokens, such as <|fim_prefix|>. This has none."
            raise RequestError(message, "suffix", "unsupported_parameter")
        defuse, (before_prefix, before_suffix, before_middle) = self._controls.defuse, self._markers
        text = f"{before_prefix}{defuse(prefix)}{before_suffix}{defuse(suffix)}{before_middle}"
        return self._controls.encode(self._context(files) + text)

    def _context(self, files: Sequence[ContextFile]) -> str:
        """Other files come first, laid out as a repository if the model has the tokens for that."""
        defuse = self._controls.defuse
        if not files or not self._separator:
            return "".join(f"{defuse(file.text)}\n\n" for file in files)
        head = self._repository and f"{self._repository}project\n"
        listed = (self._separator + defuse(f"{file.filename}\n{file.text}") for file in files)
        return f"{head}{''.join(listed)}{self._separator}current\n"
