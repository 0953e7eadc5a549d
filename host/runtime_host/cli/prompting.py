"""The chat on a terminal: line editing, history, and the commands that start with a slash."""

import re
from collections.abc import Callable
from contextlib import suppress
from inspect import getdoc
from pathlib import Path
from typing import Any

import click
from prompt_toolkit import PromptSession
from prompt_toolkit.auto_suggest import AutoSuggestFromHistory
from prompt_toolkit.completion import NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from runtime_host.chat import Request, RequestError
from runtime_host.documents.reader import json_bytes, read_json
from runtime_host.serving import Unavailable
from runtime_host.spec import HostError

from .conversation import SETTINGS, Conversation, image_part
from .group import describe
from .output import harmless, note
from .stores import history_file

COMMAND = re.compile(r"/([a-z?]+)(?:\s+(.*))?", re.DOTALL)
"""A line such as "/etc/hosts is empty" is a message."""
KEYS = {
    "Alt-Enter": "Start a new line. Pasted text may have several.",
    "Up, Ctrl-R": "Recall or search what you have typed.",
    "Ctrl-C": "Drop the line, or the reply.",
    "Ctrl-D": "Leave.",
}
SAVED = {"format": "runtime-host-chat", "schema_version": 1}


class Slashes:
    """Each public method is a command. Its docstring is its help: what it takes, a colon, and what it does."""

    def __init__(self, conversation: Conversation) -> None:
        self._chat = conversation
        self._unanswered: Any = None

    def __call__(self, line: str) -> None:
        if not (found := COMMAND.fullmatch(line)):
            return self._ask(self._chat.illustrated(line[1:] if line.startswith("//") else line))
        name, argument = {"?": "help", "bye": "exit", "quit": "exit"}.get(found[1], found[1]), found[2] or ""
        if name not in COMMANDS:
            raise HostError(f"There is no /{name}. /help lists the commands, and // starts a message with a slash.")
        if argument and not _usage(name)[0]:
            raise HostError(f"/{name} takes nothing after it.")
        return COMMANDS[name](self, argument)

    def clear(self, _: str) -> None:
        """Forget the conversation, and keep the system message and the settings."""
        self._chat.turns, self._chat.tokens, self._chat.images, self._unanswered = [], 0, [], None
        note("The conversation is forgotten.")

    def retry(self, _: str) -> None:
        """Answer the last message again."""
        self._ask(self._unanswered or self._pop())

    def undo(self, _: str) -> None:
        """Forget the last message and its reply."""
        self._pop()
        self._unanswered = None
        note("The last exchange is forgotten.")

    def system(self, text: str) -> None:
        """[TEXT]: Set the system message, or remove it."""
        self._chat.system = text or None
        note("The system message is set." if text else "There is no system message now.")

    def image(self, name: str) -> None:
        """FILE: Show the model an image, with the next message."""
        if (reason := self._chat.model.info.capability("images")) is not True:
            raise HostError(reason)
        self._chat.images.append(image_part(_file(name)))
        note("The image will go with your next message.")

    def set(self, words: str) -> None:
        """[NAME [VALUE]]: Show the settings, change one, or put it back to its default."""
        settings = self._chat.settings
        if words:
            name, _, value = words.replace("=", " ", 1).partition(" ")
            if (name := name.strip("-").replace("-", "_")) not in SETTINGS:
                raise HostError(f"There is no setting {name}. There are: {', '.join(SETTINGS)}.")
            settings[name] = SETTINGS[name]["type"](value.strip(" =")) if value else None
        note(", ".join(f"{name} {'default' if settings[name] is None else settings[name]}" for name in SETTINGS))

    def stats(self, _: str) -> None:
        """Show each reply's tokens and speed, or stop showing them."""
        self._chat.stats = not self._chat.stats
        note(f"Figures are {'on' if self._chat.stats else 'off'}.")

    def save(self, name: str) -> None:
        """FILE: Write the conversation to a new file, as JSON."""
        with (file := _file(name)).open("xb") as stream:
            stream.write(json_bytes(SAVED | {"messages": self._chat.messages}))
        note(f"Wrote {file}.")

    def load(self, name: str) -> None:
        """FILE: Go on from a saved conversation."""
        saved = read_json(file := _file(name))
        if {key: saved.get(key) for key in SAVED} != SAVED:
            raise HostError(f"{file} was not written by this version's /save.")
        messages = saved.get("messages", [])
        system = [each.content for each in Request.parse({"messages": messages}).messages[:1] if each.role == "system"]
        turns = messages[len(system) :]
        if [each["role"] for each in turns] != ["user", "assistant"] * (len(turns) // 2):
            raise HostError(f"{file} should hold a user's messages and their replies, in turn.")
        self._chat.system, self._chat.turns = next(iter(system), None), turns
        self._chat.tokens, self._unanswered = 0, None
        note(f"Loaded {len(messages)} messages.")

    def help(self, _: str) -> None:
        """Show this."""
        rows = {f"/{name} {_usage(name)[0]}": _usage(name)[1] for name in COMMANDS} | KEYS
        click.echo("\n".join(f"  {keys:<21}{meaning}" for keys, meaning in rows.items()), err=True)

    def exit(self, _: str) -> None:
        """Leave."""
        raise EOFError

    def _ask(self, content: Any) -> None:
        self._unanswered = content
        self._chat.ask(content)
        self._unanswered = None

    def _pop(self) -> Any:
        if not self._chat.turns:
            raise HostError("There is no message yet.")
        *self._chat.turns, question, _ = self._chat.turns
        self._chat.tokens = 0
        return question["content"]


COMMANDS: dict[str, Callable[[Slashes, str], None]] = {
    name: method for name, method in vars(Slashes).items() if not name.startswith("_")
}


def converse(conversation: Conversation, name: str, remember: bool) -> None:
    model, obey, session = conversation.model, Slashes(conversation), _session(remember)
    click.secho(name, bold=True, nl=False, err=True)
    note(f" on {model.backend}, context {model.info.context:,}\n/help lists the commands, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            share = conversation.tokens / model.info.context
            click.echo(err=True)
            try:
                line = session.prompt(rprompt=[("dim", f"context {share:.0%} full" * (share >= 0.5))]).strip()
            except KeyboardInterrupt:
                note("Ctrl-D leaves.")
                continue
            try:
                if line:
                    obey(line)
            except KeyboardInterrupt:
                note("That reply is dropped. /retry asks again.")
            except (HostError, OSError, click.BadParameter) as error:
                if isinstance(error, Unavailable | BrokenPipeError):
                    raise
                click.secho(f"Error: {harmless(_advice(error))}", fg="red", err=True)


def _advice(error: Exception) -> str:
    if isinstance(error, RequestError) and error.code == "context_length_exceeded":
        return f"{error} Send less, or make room with /undo or /clear."
    return error.message if isinstance(error, click.BadParameter) else describe(error)


def _session(remember: bool) -> PromptSession[str]:
    keys, paths = KeyBindings(), PathCompleter(expanduser=True)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    words = {f"/{name}": None for name in COMMANDS} | {"/set": set(SETTINGS), "/save": paths, "/load": paths}
    return PromptSession(
        [("bold ansicyan", "> ")],
        prompt_continuation="  ",
        history=_history() if remember else InMemoryHistory(),
        auto_suggest=AutoSuggestFromHistory(),
        completer=NestedCompleter.from_nested_dict(words),
        complete_style=CompleteStyle.READLINE_LIKE,
        key_bindings=keys,
        output=create_output(always_prefer_tty=True),
    )


def _history() -> History:
    file = history_file()
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        file.touch(0o600)
    except OSError as error:
        note(f"What you type is not saved. {describe(error)}")
        return InMemoryHistory()
    return _Forgiving(file)


class _Forgiving(FileHistory):
    """A full disk, or a history that was cleared meanwhile, does not end the chat."""

    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            Path(str(self.filename)).touch(0o600)
            super().store_string(string)


def _usage(name: str) -> tuple[str, str]:
    takes, _, does = (getdoc(COMMANDS[name]) or "").rpartition(": ")
    return takes, does


def _file(name: str) -> Path:
    if not name:
        raise HostError("Name the file after the command.")
    try:
        return Path(name.strip("'\"")).expanduser()
    except RuntimeError as error:
        raise HostError(f"{name} is in a home folder that does not exist.") from error
