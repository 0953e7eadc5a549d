"""Languages by their codes, and by the English names that OpenAI's verbose_json gives them."""

from collections.abc import Collection

from .checked import RequestError


def language_code(given: str, known: Collection[str]) -> str:
    """It takes "de", "de-AT" and "German" alike."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = given.strip().lower().replace("_", "-").partition("-")[0]
    if (code := str(TO_LANGUAGE_CODE.get(name, name))) not in known:
        raise RequestError(f"This model has no language {given[:40]!r}. It has: {', '.join(known)}.", "language")
    return code


def language_name(code: str) -> str:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return str(LANGUAGES.get(code, code))
