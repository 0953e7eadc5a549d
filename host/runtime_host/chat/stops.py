"""Stop strings, matched on text as it arrives."""

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = [string for string in strings if string]
        self._initials = {string[0] for string in self._strings}
        self.held = ""
        """The end of the text so far, which may be the start of a stop string."""

    def add(self, text: str) -> tuple[str, str | None]:
        """The text that is now safe to show, and the stop string that follows it, if one does."""
        if not self._strings:
            return text, None
        text, self.held = self.held + text, ""
        if found := [(start, string) for string in self._strings if (start := text.find(string)) >= 0]:
            start, string = min(found)
            return text[:start], string
        for start, letter in enumerate(text):
            if letter in self._initials and any(string.startswith(text[start:]) for string in self._strings):
                self.held = text[start:]
                return text[:start], None
        return text, None
