"""Text for people to read."""

import re
import sys
from collections.abc import Iterable, Sequence

import click

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
UNLIMITED = 10_000


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with > aligns right. The last column wraps on a terminal, and a pipe gets a line a row."""
    from rich.console import Console
    from rich.table import Table

    made = Table(box=None, pad_edge=False)
    for heading in headings:
        made.add_column(
            heading.lstrip(">"),
            justify="right" if heading.startswith(">") else "left",
            overflow="fold",
            no_wrap=heading != headings[-1],
        )
    for row in rows:
        made.add_row(*(harmless(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else UNLIMITED)
    if (
        sum(max(map(len, [str(each.header), *map(str, each.cells)])) + 2 for each in made.columns[:-1])
        > console.width - 12
    ):
        console.width = UNLIMITED  # Too narrow to wrap in, and rich would drop columns.
    with console.capture() as captured:
        console.print(made)
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def in_bytes(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def harmless(text: str) -> str:
    """Spell out the characters that a terminal would obey."""
    return CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def note(text: str) -> None:
    """A remark beside the output, which a pipe does not get."""
    click.secho(text, err=True, dim=True)
