"""`runtime-host verify`."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

from .checking import JSON_FLAG
from .options import SMALL_MODEL, examples
from .route import dry_router, engine_flags

if TYPE_CHECKING:
    from runtime_host.documents import Bundle
    from runtime_host.routing.survey import Verdict


@click.command(epilog=examples("verify --backend cpu_amx", f"verify {SMALL_MODEL} --quantize q4_0"))
@click.argument("model", required=False)
@click.option("--all-targets", is_flag=True, help="Go on to the other instruction sets after one has passed.")
@click.option("--write", is_flag=True, help="Put the results in the verifiedBackends of MODEL, a manifest.")
@JSON_FLAG
@engine_flags
def verify(
    model: str | None, all_targets: bool, write: bool, as_json: bool, backend: str | None, draft: str, **options: Any
) -> None:
    """Check kernels against the reference, and write the records. It checks those that MODEL needs, or every kind."""
    from runtime_host.routing import discover
    from runtime_host.routing.survey import survey
    from runtime_host.spec import Options

    if not model and (options["quantize"] or options["kv_cache"] or draft != "auto"):
        raise click.UsageError("--quantize, --kv-cache and --draft need a MODEL. Without one, every format is checked.")
    router = dry_router(model, backend, draft, options) if model else None
    if write and not (router and router.bundle):
        raise click.UsageError("--write needs a bundle's manifest as the MODEL.")
    verdicts, shown = [], sys.stdout
    with redirect_stdout(sys.stderr):  # A plugin may print.
        for verdict in survey(discover(), backend, Options(**options), router, all_targets):
            verdicts.append(verdict)
            if not as_json:
                click.echo(_text(verdict), shown)
    if as_json:
        click.echo(json.dumps([_json(verdict) for verdict in verdicts], indent=2))
    if write and router and router.bundle:
        _write(router.bundle, verdicts)
    if failed := next((verdict for verdict in verdicts if verdict.status == "fail"), None):
        raise click.ClickException(f"{_subject(failed)}: {failed.reason}")
    if not any(verdict.record for verdict in verdicts):
        raise click.ClickException(f"Nothing could be verified. {verdicts[0].backend}: {verdicts[0].reason}")


def _subject(verdict: "Verdict") -> str:
    from runtime_host.routing.choice import subject

    return subject(verdict.backend, verdict.target)


def _text(verdict: "Verdict") -> str:
    lines = [" ".join(filter(None, [f"{_subject(verdict)}: {verdict.status}.", verdict.reason]))]
    if verdict.checks and (record := verdict.record):
        facts = {"device": record.device, "driver": record.driver, "arithmetic": record.arithmetic_id}
        facts |= {"record": str(record.path), "checks": _tally(verdict)}
        if verdict.exact:
            facts["exact"] = "yes" if verdict.exact is True else f"no. {verdict.exact}"
        lines += [f"  {name:<11}{fact}" for name, fact in facts.items()]
        lines.append("  status   error    allowed  same bits  kernel")
    for name, check in verdict.checks.items():
        error, tolerance = ("-" if figure is None else f"{figure:.1e}" for figure in (check.error, check.tolerance))
        bits = {True: "yes", False: "no", None: "-"}[check.invariant]
        cause = f": {check.report}" if check.status == "fail" else ""
        lines.append(f"  {check.status:<9}{error:<9}{tolerance:<9}{bits:<11}{name}{cause}")
    return "\n".join(lines)


def _tally(verdict: "Verdict") -> str:
    counts = Counter(check.status for check in verdict.checks.values())
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _json(verdict: "Verdict") -> dict[str, Any]:
    record = verdict.record
    return {
        **{name: getattr(verdict, name) for name in ("backend", "target", "status", "reason", "exact")},
        **{name: record and getattr(record, name) for name in ("device", "driver", "arithmetic_id")},
        "record": record and str(record.path),
        "checks": {name: check.model_dump() for name, check in verdict.checks.items()},
    }


def _write(bundle: "Bundle", verdicts: Sequence["Verdict"]) -> None:
    """A backend's entry is for the target that would serve."""
    from importlib.metadata import version

    from runtime_host.documents import record_verification

    for backend in dict.fromkeys(verdict.backend for verdict in verdicts):
        tried = [verdict for verdict in verdicts if verdict.backend == backend]
        verdict = next((verdict for verdict in tried if verdict.status == "pass"), tried[0])
        if not (record := verdict.record) and verdict.status == "skipped":
            continue
        if not bundle.slot(backend):
            click.echo(f"The manifest's format has no entry for {backend}.", err=True)
            continue
        slot = record_verification(
            bundle.file,
            backend,
            verdict.status,
            at_commit=f"runtime-host {version('runtime-host')}",
            report=verdict.reason or f"runtime-host verify: {_tally(verdict)}",
            device=f"{record.device} ({record.target})" if record else None,
            caveat=verdict.exact if isinstance(verdict.exact, str) else None,
            arithmetic_id=record.arithmetic_id if record and verdict.target else None,
        )
        click.echo(f"Wrote kernels.verifiedBackends.{slot} in {bundle.file}.", err=True)
