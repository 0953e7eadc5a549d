"""`runtime-host route`."""

import json
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from .checking import JSON_FLAG
from .options import MODEL_FLAGS, SMALL_MODEL, examples

if TYPE_CHECKING:
    from runtime_host.routing.router import Route, Router


def engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Those of `serve` that can change the backend, or the kernels that it needs."""
    for flag in ("--threads", "--context", "--kv-cache", "--quantize", "--draft", "--backend"):
        command = click.option(flag, **MODEL_FLAGS[flag])(command)
    return command


def dry_router(model: str, backend: str | None, draft: str, options: Mapping[str, Any]) -> "Router":
    from runtime_host.routing.bundles import select
    from runtime_host.routing.router import Router
    from runtime_host.spec import Options

    selection = select(model, backend, with_drafter=draft == "auto")
    return Router(
        selection.artifact, Options(**options), backend, selection.bundle, *selection.drafting(draft), dry=True
    )


@click.command(epilog=examples(f"route {SMALL_MODEL}"))
@click.argument("model")
@JSON_FLAG
@engine_flags
def route(model: str, as_json: bool, backend: str | None, draft: str, **options: Any) -> None:
    """Say which backend would run a model, and why no other would. Kernels with no record are verified first."""
    from runtime_host.routing import discover
    from runtime_host.routing.choice import Refused

    router, chosen, failure = dry_router(model, backend, draft, options), None, None
    with redirect_stdout(sys.stderr):  # A plugin may print.
        listings = discover()
        try:
            chosen = router.open(listings)
        except Refused as error:
            failure = error
        if chosen and chosen.engine:
            chosen.engine.close()
        others = [
            {
                "backend": each.backend,
                "target": each.target,
                "reason": each.reason,
                "command": each.remedy and each.remedy.replace("MODEL", shlex.quote(model)),
            }
            for each in router.others(listings, chosen)
        ]
    report = {
        "model": model,
        "path": str(router.artifact.path),
        "runtime_class": router.artifact.runtime_class,
        "manifest": str(router.bundle.file) if router.bundle else None,
        "chosen": chosen and _choice(chosen),
        "others": others,
    }
    click.echo(json.dumps(report, indent=2) if as_json else _text(report, chosen))
    if failure:
        raise failure


def _choice(chosen: "Route") -> dict[str, Any]:
    budget = chosen.budget
    return {
        "backend": chosen.backend,
        "target": chosen.target,
        "verification": "pass" if chosen.target else "skipped",
        "record": str(chosen.record.path),
        "memory": {
            "fit": budget.fit,
            "min_mb": budget.least,
            "recommended_mb": budget.recommended,
            "usable_mb": budget.usable,
        },
        "notices": chosen.notices,
    }


def _text(report: Mapping[str, Any], chosen: "Route | None") -> str:
    from runtime_host.routing.choice import subject

    lines = [f"{report['model']}: runtime class {report['runtime_class']}"]
    if chosen:
        lines += [
            f"\n{subject(chosen.backend, chosen.target)} would run it.",
            f"  Verification: {report['chosen']['verification']}, in {chosen.record.path}",
            f"  Memory: {chosen.budget.fit}. {chosen.budget}",
            *(f"  {notice}" for notice in chosen.notices if str(chosen.budget) not in notice),
        ]
    for other in report["others"]:
        lines.append(f"\n{subject(other['backend'], other['target'])}: {other['reason']}")
        lines += [f"  $ {other['command']}"] if other["command"] else []
    return "\n".join(lines)
