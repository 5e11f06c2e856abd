"""Arguments in, exit code out: 2 for a bad config or bad arguments, 1 for a failure at run time.

Commands import what they need when they run, so that each starts quickly.
"""

import logging
import sys
from typing import Annotated

import typer

from mstar import __version__
from mstar.cli import batch, catalog, check, generate, plan, serve, suggest
from mstar.cluster.errors import Fatal
from mstar.config import ConfigError
from mstar.logs import logs_json, printable

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    serve.serve,
    plan.plan,
    suggest.suggest,
    check.check,
    generate.generate,
    batch.batch,
    catalog.configs,
    catalog.schema,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"mstar {__version__}")
        raise typer.Exit


@app.callback()
def _mstar(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An inference server for models that span several devices."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="mstar")
    except (ConfigError, Fatal) as error:
        if logs_json():
            logging.getLogger("mstar").critical("error: %s", error)
        else:
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, Fatal) else 2)


def serve_main() -> None:
    """M*'s `mstar-serve`, on every interface unless a later --host says otherwise: so it needs a key."""
    main(["serve", "--host", "0.0.0.0", *sys.argv[1:]])
