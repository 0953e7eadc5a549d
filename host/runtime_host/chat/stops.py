"""Stop strings and the stop at an indentation, matched on text as it arrives."""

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


class IndentStop:
    """Ends a reply at the first line, after its first, that is indented by fewer than `columns` spaces or tabs."""

    def __init__(self, columns: int) -> None:
        self._columns = columns
        self._indent: int | None = None
        """That of the current line, until its first other character."""

    def find(self, text: str) -> int | None:
        """Where the reply ends in its next `text`, if it does."""
        for at, letter in enumerate(text):
            if self._indent is not None:
                if letter in " \t":
                    self._indent += 1
                    continue
                if self._indent < self._columns:
                    return at
            self._indent = 0 if letter == "\n" else None
        return None
