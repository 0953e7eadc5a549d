"""`runtime-host plugins`."""

import faulthandler
import json
import os
import sys
from collections import Counter
from contextlib import closing, redirect_stdout
from pathlib import Path
from textwrap import indent

import click

from .checking import JSON_FLAG
from .options import examples
from .output import table


@click.group(invoke_without_command=True, epilog=examples("plugins", "plugins new my_backend"))
@JSON_FLAG
@click.pass_context
def plugins(context: click.Context, as_json: bool) -> None:
    """List the backends, and whether each can run here. Or start a new one, or check one."""
    if context.invoked_subcommand:
        if as_json:
            raise click.UsageError(f"--json belongs after `{context.invoked_subcommand}`.")
        return
    from runtime_host.routing import discover

    with redirect_stdout(sys.stderr):  # A plugin may print as it is imported.
        rows = [listing.summary() for listing in discover()]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
        return
    table(
        ["backend", ">priority", "reads", "status"],
        ([row["name"], row["priority"], ", ".join(row["runtime_classes"]), row["reason"] or "usable"] for row in rows),
    )


@plugins.command(epilog=examples("plugins new my_backend"))
@click.argument("name")
def new(name: str) -> None:
    """Write a small, working backend and its test in ./NAME."""
    from runtime_host.kit.scaffold import scaffold

    with redirect_stdout(sys.stderr):
        scaffold(name, Path())
    click.echo(f"Wrote ./{name}. Next:\n  pip install -e ./{name}\n  runtime-host plugins check {name}")


@plugins.command(epilog=examples("plugins check cpu_amx", "plugins check my_backend --only seeds"))
@click.argument("backend")
@click.option("--model", metavar="MODEL", help="A small model, for a backend that cannot read the kit's own.")
@click.option("--only", metavar="PREFIX", default="", help="Only the rules whose names begin so, such as `seeds`.")
@JSON_FLAG
def check(backend: str, model: str | None, only: str, as_json: bool) -> None:
    """Hold BACKEND to the contract, for each capability that it claims."""
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    faulthandler.enable()  # An Engine runs in this process, and a crash should say where.

    from runtime_host.kit.conformance import RULES, judge
    from runtime_host.kit.subject import Subject

    if not (rules := [rule for rule in RULES if rule.name.startswith(only)]):
        raise click.UsageError(f"No rule's name begins with {only}.")
    rulings, shown = [], sys.stdout
    with redirect_stdout(sys.stderr), closing(Subject(backend, model)) as subject:
        for rule in rules:
            rulings.append(ruling := judge(subject, rule))
            if not as_json:
                detail = f"\n{indent(str(ruling), ' ' * 9)}" if ruling.status == "fail" else f"  {ruling.finding}"
                click.echo(f"{ruling.status:<9}{rule.name}{detail}".rstrip(), shown)
    counts = Counter(ruling.status for ruling in rulings)
    rows = [
        {
            "rule": rule.name,
            "status": status,
            "expected": rule.expectation,
            "found": found or None,
            "read": rule.reading,
        }
        for rule, status, found, _ in rulings
    ]
    tally = f"{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped."
    click.echo(json.dumps(rows, indent=2) if as_json else tally)
    if failed := [ruling.rule.name for ruling in rulings if ruling.status == "fail"]:
        raise click.ClickException(f"{backend} breaks the contract: {', '.join(failed)}.")
