"""The grammar and the parser of any format of calls, with a small tokenizer and no template."""

import json
import re
from functools import cache
from types import SimpleNamespace

from llguidance import LLMatcher, LLTokenizer

from runtime_host.chat import Request
from runtime_host.chat.draft import Draft
from runtime_host.chat.formats import catalogue, harmony
from runtime_host.chat.formats.grammar import reply_grammar
from runtime_host.chat.formats.parser import Parser
from runtime_host.chat.formats.taught import TAUGHT_LIST
from runtime_host.chat.formats.writing import write_calls
from runtime_host.chat.planning import plan_reply
from runtime_host.chat.vocabulary import Vocabulary
from runtime_host.executor.grammars import parser_limits

from .text_models import EOS, byte_level, user

FORMATS = {name: calls for name, calls in vars(catalogue).items() if isinstance(calls, catalogue.Calls)}
FORMATS["TAUGHT"] = TAUGHT_LIST
NOTATIONS = ["HERMES", "QWEN_XML", "GLM", "DEEPSEEK_V3_2", "GEMMA", "LFM"]
"""One format for each way to write arguments."""
BAR = "\N{FULLWIDTH VERTICAL LINE}"
TOKEN = re.compile(
    rf'<\|[\w"/]+\|?>|<\w+\|>|\[/?[A-Z_]{{4,}}\]|{BAR}DSML{BAR}|<{BAR}[\w▁]+{BAR}>'
    r"|</?(?:think|tool_call|arg_key|arg_value|function_calls)>"
)


@cache
def _tokenizer(tokens):
    tokenizer = byte_level()
    if tokens:
        formats = [*FORMATS.values(), *catalogue.THINKING]
        tokenizer.add_special_tokens(
            TOKEN.findall(" ".join([harmony.SPELLINGS, *(each.spellings for each in formats)]))
        )
    else:  # The tokenizer's own control tokens are two of Harmony's.
        text = tokenizer.to_str().replace("<|start|>", "<|first|>").replace("<|end|>", "<|last|>")
        tokenizer = tokenizer.from_str(text)
    return Vocabulary(tokenizer), LLTokenizer(tokenizer.to_str(), eos_token=EOS)


class Replies:
    """The replies to one request. Without `tokens`, the format's markers are plain text."""

    def __init__(self, calls, thinking=None, prompt="", tokens=True, **fields):
        self.calls = FORMATS.get(calls, calls)
        self.vocabulary, lexicon = _tokenizer(tokens)
        thinking = catalogue.CHANNELS if self.calls == catalogue.HARMONY else thinking
        template = SimpleNamespace(calls=self.calls, thinking=thinking)
        self.layout = plan_reply(Request.parse({"messages": user("hi")} | fields), template, prompt, self.vocabulary)
        self.grammar = reply_grammar(self.layout)
        self._matcher = LLMatcher(lexicon, self.grammar, log_level=0, limits=parser_limits())
        assert not self._matcher.is_error(), self._matcher.get_error()

    def write(self, *calls):
        return write_calls(self.calls, [{"name": name, "arguments": arguments} for name, arguments in calls])

    def accepts(self, text):
        """Whether each token is in its mask, and the reply may then end."""
        matcher = self._matcher.deep_copy()
        for token in [*self.vocabulary.encode(text), EOS]:
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            if not mask[token]:
                return False
            matcher.consume_token(token)
        return True

    def read(self, text):
        """(reasoning, text, calls), which must be the same whole and a letter at a time."""
        marked = self.layout.markers.mark(text)
        whole = self._parse([marked])
        assert self._parse(marked) == whole
        return whole

    def walk(self, chance, words=(), steps=300):
        """A random reply that the grammar allows, or None if it went on too long.

        Random tokens would seldom spell a key or a closing tag, so `words` and such signs are tried first.
        """
        tags = catalogue.TAGS.get(self.calls.notation)
        signs = [*"\"'}]):,=><\n07", catalogue.QUOTE, *(tags or ()), "\n</parameter>\n<", self.calls.close]
        hints = [self.vocabulary.encode(text) for text in [*words, *signs] if text]
        matcher, tokens = self._matcher.deep_copy(), []
        for _ in range(steps):
            options = [[token] for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), (matcher.get_error(), self.vocabulary.tokenizer.decode(tokens, False))
            if [EOS] in options:
                return self.vocabulary.tokenizer.decode(tokens, skip_special_tokens=False)
            fitting = [hint for hint in hints if matcher.validate_tokens(hint) == len(hint)]
            step = chance.choice(fitting if fitting and chance.random() < 0.8 else options)
            matcher.consume_tokens(step)
            tokens += step
        return None

    def _parse(self, pieces):
        draft = Draft(0)
        parser = Parser(self.layout, draft)
        for piece in pieces:
            parser.feed(piece)
        parser.finish()
        [choice] = draft.take(merged=True)
        return choice.reasoning, choice.text, [(call.name, _loads(call.arguments)) for call in choice.calls]


def _loads(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
