"""Languages by their codes, and by the English names that OpenAI's verbose_json gives them."""

import re
from collections.abc import Collection

from .checked import RequestError

DETECT = {"auto", "autodetect", "automatic", "detect", "mul", "multi", "none", "null", "und"}
"""What clients send to ask for detection."""
WHISPER_CODES = {"cmn": "zh", "fil": "tl", "filipino": "tl", "in": "id", "iw": "he", "ji": "yi", "jv": "jw", "nb": "no"}
"""Where the locales of phones and browsers differ from Whisper."""


def language_code(given: str, known: Collection[str]) -> str | None:
    """It takes "de", "de-AT", "<|de|>" and "German" alike. None means that the language is to be detected."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    if (whole := given.strip().strip("<|>")) in known:
        return whole
    if (name := re.split(r"[-_.(]", whole.lower())[0].strip()) in DETECT:
        return None
    if (code := str(TO_LANGUAGE_CODE.get(name, WHISPER_CODES.get(name, name)))) not in known:
        message = f"This model has no language {given[:40]!r}. It has: {', '.join(known)}. With auto, it is detected."
        raise RequestError(message, "language")
    return code


def language_name(code: str) -> str:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return str(LANGUAGES.get(code, code))
