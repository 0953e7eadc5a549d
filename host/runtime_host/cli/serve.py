"""`runtime-host serve`. Its flags come in groups, each kept beside the code that reads it."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from .config import CONFIG_FLAGS
from .console import invite
from .group import Sectioned
from .options import SMALL_MODEL, examples, model_flags, stay_light
from .serve_access import ACCESS_FLAGS, access, base_url, listen
from .serve_admission import ADMISSION_FLAGS, open_admission
from .serve_limits import LIMIT_FLAGS
from .serve_models import CATALOGUE_FLAGS, open_catalogue

if TYPE_CHECKING:
    from runtime_host.api import Clerk
    from runtime_host.chat import Catalogue

RECEIPT_FLAGS: dict[str, dict[str, Any]] = {
    "--receipts": {
        "type": click.IntRange(0, 10**12),
        "metavar": "N",
        "default": 100_000,
        "help": "Keep the receipts of this many replies. 0 makes none.",
    },
    "--receipt-days": {
        "type": click.IntRange(1, 36_500),
        "metavar": "N",
        "default": 30,
        "help": "Keep each receipt for this long.",
    },
}
GROUPS = {
    "Options": CONFIG_FLAGS,
    "Address and access": ACCESS_FLAGS,
    "Models": CATALOGUE_FLAGS,
    "Limits": LIMIT_FLAGS,
    "Receipts": RECEIPT_FLAGS,
    "Admission service": ADMISSION_FLAGS,
}
"""Each flag becomes an attribute of the `flags` that `serve` hands round."""


def serve_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag, settings in reversed([each for group in GROUPS.values() for each in group.items()]):
        command = click.option(flag, **{"show_default": True, "show_envvar": True, **settings})(command)
    return command


@click.command(
    cls=Sectioned,
    sections=GROUPS,
    epilog=examples(
        f"serve {SMALL_MODEL}", "serve ./model openai/whisper-base --quantize q8_0", "serve --config host.toml"
    ),
)
@click.argument("models", metavar="[MODEL]...", nargs=-1)
@serve_flags
@model_flags
def serve(**given: Any) -> None:
    """Serve models over OpenAI's and Anthropic's APIs.

    MODEL is a Hugging Face id, a folder, a file or a bundle's manifest. Models that have been pulled are served
    too, and load when they are asked for.
    """
    flags = SimpleNamespace(**given)
    stay_light()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        listener = stack.enter_context(listen(flags))
        admit = open_admission(stack, flags)
        catalogue, prepare = open_catalogue(stack, flags)

        from runtime_host import api
        from runtime_host.serving.keys import make_admin_key

        def announce() -> None:
            click.echo(f"Admin key: {make_admin_key()}", err=True)
            invite(flags.host, listener.getsockname()[1], app.state.passes)
            click.echo(f"Serving on {base_url(flags, listener)}/v1", err=True)
            api.start_logs(flags.log_level)

        app = api.create_app(catalogue, access(flags), open_clerk(stack, flags, catalogue))
        app.state.drain.seconds = flags.drain_timeout
        api.serve(app, listener, prepare, announce, *admit(app))


def open_clerk(stack: ExitStack, flags: SimpleNamespace, catalogue: "Catalogue") -> "Clerk":
    from runtime_host.api import Archivist, Clerk

    if not flags.receipts:
        return Clerk()
    files = flags.chat_template, flags.lock
    return stack.enter_context(
        closing(Archivist(catalogue.loaded().values(), flags.receipts, flags.receipt_days, *files))
    )
