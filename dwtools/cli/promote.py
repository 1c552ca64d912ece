"""`dwtools --env` and `dwtools promote`."""

import os
from pathlib import Path

import click

from dwtools.cli.shared import ENVIRONMENT, outputs, plan_option, show


def _set_environment(context: click.Context, option: click.Parameter, name: str | None) -> None:
    """Put the value of `--env` into the environment variable, which a notebook's kernel inherits."""
    if name is not None:
        from dwtools.config.connections import ENVIRONMENT_VARIABLE

        context.meta[ENVIRONMENT] = name
        os.environ[ENVIRONMENT_VARIABLE] = name


environment_option = click.option(
    "--env",
    metavar="NAME",
    callback=_set_environment,
    expose_value=False,
    help="Use params/connections.NAME.yml. By default the variable DWTOOLS_ENV names it.",
)


@click.command()
@click.option("--to", required=True, metavar="NAME", help="The environment, such as production.")
@plan_option
@outputs
def promote(to: str, plan: str, html: Path | None, as_json: bool) -> None:
    """Show what the plan would change in another environment. It writes nothing there."""
    from dwtools.environments.promotion import promotion

    found = promotion(plan, to=to)
    show(found, found.lines(), as_json, html)
