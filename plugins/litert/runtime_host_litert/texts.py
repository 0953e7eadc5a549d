"""A file's tokenizer, chat template and generation settings, in the forms that transformers saves."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from runtime_host.spec import LoadError

from .container import Container

ROLES = {"system": "system", "user": "user", "assistant": "model"}


class Spellings:
    """What is needed of either kind of tokenizer."""

    def __init__(self, container: Container) -> None:
        self.name, self.content = container.tokenizer()
        self.encode: Callable[[str], Sequence[int]]
        self._find: Callable[[str], int | None]
        try:
            self._parse()
        except (ValueError, RuntimeError) as error:
            raise LoadError(f"The tokenizer in {container.path} is damaged: {error}") from error

    def _parse(self) -> None:
        if self.name == "tokenizer.json":
            tokenizer = Tokenizer.from_buffer(self.content)
            self.size: int = tokenizer.get_vocab_size()
            self.spell, self._find = tokenizer.id_to_token, tokenizer.token_to_id
            self.encode = lambda text: tokenizer.encode(text, add_special_tokens=False).ids
        else:
            pieces = SentencePieceProcessor(model_proto=self.content)
            self.size, self.spell, self.encode = pieces.vocab_size(), pieces.id_to_piece, pieces.encode
            self._find = lambda text: found if self.spell(found := pieces.piece_to_id(text)) == text else None

    def tokens(self, named: Any) -> list[int]:
        """The metadata names tokens by their ids, or by their text."""
        whole = self._find(named.token_str)
        return [*named.token_ids.ids] or ([*self.encode(named.token_str)] if whole is None else [whole])

    def ends(self, metadata: Any) -> list[int]:
        """The library also stops at runs, such as an end token and a line break, but those add nothing to these."""
        runs = list(map(self.tokens, metadata.stop_tokens))
        return sorted({run[0] for run in runs if len(run) == 1}) or min(runs, key=len, default=[])[:1]


def text_files(container: Container) -> dict[str, bytes]:
    spellings, metadata = Spellings(container), container.metadata
    start, ends = spellings.tokens(metadata.start_token), spellings.ends(metadata)
    tokenizer: dict[str, Any] = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": spellings.spell(start[0]) if start else None,
        "eos_token": spellings.spell(ends[0]) if ends else None,
        "extra_special_tokens": [*map(spellings.spell, ends)],
        "add_bos_token": bool(start),
        "chat_template": metadata.jinja_prompt_template or _template(metadata.prompt_templates),
    }
    sampler = metadata.sampler_params
    settings = {"temperature": round(sampler.temperature, 6), "top_k": sampler.k, "top_p": round(sampler.p, 6)}
    generation = {name: value for name, value in settings.items() if value}
    generation |= {"do_sample": sampler.type != sampler.GREEDY, "eos_token_id": ends}
    documents = {"tokenizer_config.json": tokenizer, "generation_config.json": generation}
    return {spellings.name: spellings.content} | {name: json.dumps(each).encode() for name, each in documents.items()}


def _template(affixes: Any) -> str | None:
    """Older files give only the text that goes before and after each role's message."""
    if not affixes.user.prefix:
        return None
    given = {role: getattr(affixes, name) for role, name in ROLES.items() if affixes.HasField(name)}
    around = json.dumps({role: [each.prefix, each.suffix] for role, each in given.items()}, ensure_ascii=False)
    return (
        f"{{% set around = {around} %}}{{{{ bos_token or '' }}}}"
        "{% for message in messages %}"
        "{{ around[message.role][0] }}{{ message.content }}{{ around[message.role][1] }}"
        "{% endfor %}{% if add_generation_prompt %}{{ around.assistant[0] }}{% endif %}"
    )
