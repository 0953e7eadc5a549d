"""The `runtime-host` command. Commands import what they need when they run, so that `--help` is instant."""

from typing import Any

import click

from .bench import bench
from .bundle import bundle
from .calibrate import calibrate
from .lock import lock
from .plugins import plugins
from .receipt import receipt
from .route import route
from .run import run
from .serve import serve
from .verify import verify


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """Report a failure that names its cause as one line."""
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from error
        except (click.exceptions.Exit, click.ClickException):
            raise
        except Exception as error:
            from runtime_host.spec import HostError

            if isinstance(error, HostError):
                raise click.ClickException(str(error)) from error
            raise


@click.group(cls=Commands, commands=[serve, run, bench, bundle, calibrate, lock, plugins, receipt, route, verify])
@click.version_option(package_name="runtime-host")
def main() -> None:
    """Serve local models."""
