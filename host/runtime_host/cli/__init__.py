"""The `runtime-host` command. Commands import what they need when they run, so that `--help` is instant."""

import click

from .bench import bench
from .bundle import bundle
from .calibrate import calibrate
from .console import console
from .group import Commands
from .lock import lock
from .options import SMALL_MODEL, examples
from .plugins import plugins
from .ps import ps
from .pull import pull
from .receipt import receipt
from .route import route
from .run import run
from .serve import serve
from .storage import storage
from .transcribe import transcribe
from .verify import verify

SECTIONS: dict[str, list[click.Command]] = {
    "Models": [run, transcribe, pull, bench, calibrate, storage],
    "Serving": [serve, ps, console],
    "Backends": [plugins, route, verify],
    "Documents": [bundle, lock, receipt],
}


@click.group(
    cls=Commands,
    sections=SECTIONS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    epilog=examples(f"run {SMALL_MODEL}", f"serve {SMALL_MODEL}", "run --help"),
)
@click.option("--traceback", is_flag=True, help="If the command fails, show where.")
@click.version_option(package_name="runtime-host")
def main(traceback: bool) -> None:
    """Run and serve local models. A MODEL is a Hugging Face id, a folder, a file or a bundle's manifest."""
