"""The command line. Exit status: 0 clean, 1 the data needs attention, 2 it could not run or a table failed."""

import atexit
import gc
import sys
import traceback

import click

from dwtools import __version__
from dwtools.cli.access import access
from dwtools.cli.audit import audit
from dwtools.cli.backup import backup, restore, trail, verify_backup
from dwtools.cli.inspect import diff, profile, status
from dwtools.cli.lineage import lineage, trace
from dwtools.cli.mail import mail, watch
from dwtools.cli.project import demo, init, schema
from dwtools.cli.promote import environment_option, promote
from dwtools.cli.run import load, retire, run, schedule
from dwtools.cli.shared import check_environment
from dwtools.core.errors import Error
from dwtools.core.text import printable

_COULD_NOT_RUN = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="dwtools")
@environment_option
@click.pass_context
def commands(context: click.Context) -> None:
    """Keep a data warehouse provably equal to its sources.

    Exit status: 0 clean, 1 the data needs attention, 2 it could not run or a table failed.
    """
    command = commands.commands[str(context.invoked_subcommand)]
    has_plan = any(parameter.name in ("plan", "given") for parameter in command.params)
    if not has_plan:  # a command that has one checks the environment in the plan's project
        check_environment()


_RUNNING = (init, schema, demo, run, load, retire, schedule, mail, watch, promote)
_INSPECTING = (profile, diff, status, lineage, trace)
_GOVERNING = (audit, access, trail, backup, verify_backup, restore)
for _command in (*_RUNNING, *_INSPECTING, *_GOVERNING):
    commands.add_command(_command)


def main() -> None:
    gc.set_threshold(50_000)  # with Python's 700, imports keep stopping for collections
    atexit.register(gc.freeze)  # or the last collection would walk through all that was imported
    # jsonschema imports this if it can, which takes over a second, for a format that no notebook has.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    try:
        commands(standalone_mode=False, prog_name="dwtools")
        return
    except click.ClickException as error:
        from dwtools.core.address import hide_passwords

        click.echo(hide_passwords(f"{error.format_message()}\nFor help: dwtools --help"), err=True)
    except (Error, OSError) as error:
        click.echo(printable(f"Error: {error}", keep="\n"), err=True)
    except click.Abort:
        click.echo("Stopped.", err=True)
    except Exception as error:  # Python would exit with 1, which means something milder here
        from dwtools.core.progress import watched
        from dwtools.core.tracebacks import safe_traceback

        click.echo(traceback.format_exc() if watched() else "\n".join(safe_traceback(error)), err=True)
    sys.exit(_COULD_NOT_RUN)
