"""Turn a request's biases, bans and thinking budget into the token ids that an Engine applies."""

import re
from collections import defaultdict
from weakref import WeakKeyDictionary

from runtime_host.spec import ThinkingBudget

from .checked import RequestError
from .formats.catalogue import Calls
from .formats.layout import Layout
from .request import Request
from .vocabulary import Vocabulary

_known_pieces: WeakKeyDictionary[Vocabulary, dict[tuple[str, ...], list[tuple[int, str]]]] = WeakKeyDictionary()
"""Finding them reads the whole vocabulary, so they are kept for as long as the model is loaded."""


def biases(request: Request, vocabulary: Vocabulary) -> dict[int, float]:
    """A text's bias goes to each of its tokens, and the biases of one token add up."""
    total: dict[int, float] = defaultdict(float)
    for key, amount in request.logit_bias.items():
        for token in () if amount is False else _tokens_of(key, vocabulary):
            total[token] += amount
    return total


def banned_tokens(request: Request, vocabulary: Vocabulary) -> list[int]:
    keys = (key for key, amount in request.logit_bias.items() if amount is False)
    return [token for key in keys for token in _tokens_of(key, vocabulary)]


def banned_words(request: Request, vocabulary: Vocabulary) -> list[tuple[int, ...]]:
    """Each word as it is tokenised with a space before it, and with none."""
    spellings = (space + word.lstrip() for word in request.bad_words for space in ("", " "))
    return [tuple(tokens) for spelling in spellings if (tokens := vocabulary.encode_fragment(spelling))]


def thinking_budget(request: Request, layout: Layout | None, vocabulary: Vocabulary) -> ThinkingBudget | None:
    """None if the request has no budget, or the reply can have no thought."""
    if request.thinking_token_budget is None or not layout or not (thinking := layout.thinking):
        return None
    mark, message = layout.markers.mark, request.reasoning_budget_message
    start = "" if layout.in_thought else mark(thinking.open).lstrip()
    label = vocabulary.encode_fragment(thinking.label) if start else []
    # Some models open a call without closing their thought, and a forced close would break that call.
    openings = _call_openings(layout.calls) if layout.calls and layout.tools and layout.calls.ends_thought else []
    ends = tuple(map(mark, [thinking.close, *openings]))
    closing = vocabulary.encode_fragment(message)
    if thinking.close in message or not set(closing).isdisjoint(vocabulary.tags.values()):
        raise RequestError("reasoning_budget_message may not hold a control token.", "reasoning_budget_message")
    for part in layout.markers.split(thinking.close + thinking.gap):
        closing += [part] if isinstance(part, int) else vocabulary.encode_fragment(part)
    known, markers = _known_pieces.setdefault(vocabulary, {}), (start, *ends)
    if markers not in known:
        known[markers] = _marker_pieces(vocabulary, markers)
    pieces = dict(known[markers]) | layout.markers.by_token
    tokens = request.thinking_token_budget + len(label)
    return ThinkingBudget(tokens, tuple(closing), start, ends, tuple(pieces.items()))


def _call_openings(calls: Calls) -> list[str]:
    """The marker with what follows it in a call, since a thought that only mentions the marker goes on."""
    first = re.split(r"\s|(?<=[{\[])", (calls.start + calls.before_name).lstrip())[0]
    return [calls.marker + rest for rest in (first, f" {first}", "\n", "\r", "\t")] if first else [calls.marker]


def _tokens_of(key: int | str, vocabulary: Vocabulary) -> list[int]:
    return [key] if isinstance(key, int) else vocabulary.encode_fragment(key)


def _marker_pieces(vocabulary: Vocabulary, markers: tuple[str, ...]) -> list[tuple[int, str]]:
    """The tokens that are white space, or whose text can overlap one of the markers."""
    overlaps = [r"\A\s+\Z"]
    for marker in filter(None, markers):
        overlaps.append(re.escape(marker))
        for cut in range(1, len(marker)):
            overlaps += rf"{re.escape(marker[:cut])}\Z", rf"\A{re.escape(marker[cut:])}"
    overlapping = re.compile("|".join(overlaps)).search
    texts = ((token, text) for token, text in enumerate(vocabulary.all_texts()) if text)
    return [(token, text) for token, text in texts if overlapping(text) or any(text in each for each in markers)]
