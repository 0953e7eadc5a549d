"""How the commands are listed, and how their failures are told."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import click

from .options import MODEL_FLAGS

BOUNDS = re.compile(r"(; )?(([\d.]+<=?)?x[<>]=?|from [\d,]+ to )[\d.,]+(?=]$)")
INTERRUPTED = 130
"""What a shell expects of a command that Ctrl-C has ended."""


class Commands(click.Group):
    def __init__(self, sections: Mapping[str, Sequence[click.Command]], **settings: Any) -> None:
        super().__init__(commands=list(chain(*sections.values())), **settings)
        self._sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in self._sections.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:<{width}}", each.get_short_help_str(200)) for each in commands])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _in_one_line(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _in_one_line(ctx):
            return super().invoke(ctx)


class Sectioned(click.Command):
    """Its help lists the flags under titles. A number's bounds are left to the error, which gives them."""

    def __init__(self, sections: Mapping[str, Collection[str]] | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._sections = {**(sections or {}), "How a model is loaded": MODEL_FLAGS}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Options", *self._sections)}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (row := param.get_help_record(ctx)):
                title = next((title for title, flags in self._sections.items() if param.opts[0] in flags), "Options")
                rows[title].append((row[0].replace("INTEGER RANGE", "N"), BOUNDS.sub("", row[1]).removesuffix("  []")))
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title], col_max=26)


@contextmanager
def _in_one_line(context: click.Context) -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        message = " ".join(error.format_message().split()).replace("valid integer range", "whole number")
        message = message.replace("valid float range", "number") + "." * (not message.endswith((".", "?", "?)")))
        raise click.UsageError(f"{message} See `{(error.ctx or context).command_path} --help`.") from error
    except (click.exceptions.Exit, click.ClickException, BrokenPipeError):
        raise
    except (KeyboardInterrupt, click.Abort):
        click.echo(err=True)
        context.exit(INTERRUPTED)
    except Exception as error:
        if context.params.get("traceback"):
            raise
        raise click.ClickException(describe(error)) from error


def describe(error: Exception) -> str:
    from runtime_host.routing import explain
    from runtime_host.spec import HostError

    if isinstance(error, HostError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return f"{explain(error).rstrip('.')}. That was not expected. To see where, put --traceback before the command."
