"""Running a notebook through papermill, and knowing whether it really reached its end."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from dwtools.core import journal
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError
from dwtools.core.files import open_private
from dwtools.execution import kernel
from dwtools.execution.temporary_folder import scratch_folder
from dwtools.plans import table_logs
from dwtools.plans.parameters import cite, given_at

UNREPORTED = "not-in-report"  # a cell tag
INTERRUPTED = "The run was interrupted, by hand or by its scheduler."
_COLOUR_CODE = re.compile(r"\x1b\[[\d;]*m")
_LAST_CELL = """# Added by dwtools run, to record that every cell above has run.
__import__("dwtools.core.journal").core.journal.write("end")"""


class _ThisInterpreter(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        argv = [sys.executable, "-P", kernel.__file__, str(os.getpid()), "-f", "{connection_file}"]
        return KernelSpec(
            argv=argv, display_name="dwtools", language="python", metadata={"supported_encryption": "curve"}
        )


def keys_log(report: Path) -> Path:
    return report.with_suffix(".keys.log")


def execute(notebook: Any, output: Path, folder: Path, run_id: str) -> tuple[str, list[journal.Event]]:
    """Run `notebook`, saving it as `output`. Return why it stopped early, if it did, and the journal's events."""
    notebook.cells.append(nbformat.v4.new_code_cell(_LAST_CELL, metadata={"tags": [UNREPORTED]}))
    open_private(output).close()  # writing it again keeps its mode
    nbformat.write(notebook, output)
    with scratch_folder() as scratch:
        journal_file = Path(scratch) / f"{run_id}.jsonl"
        journal_file.touch()
        variables = {
            journal.VARIABLE: str(journal_file),
            journal.KEYS_VARIABLE: str(keys_log(output)),
            "TMPDIR": scratch,  # what a killed kernel leaves among its temporary files goes with this folder
            table_logs.VARIABLE: str(table_logs.logs_of(output)),
        }
        problem = _run_papermill(output, folder, variables, journal_file)
        events = journal.read(journal_file)
    if not problem and not any(event["event"] == "end" for event in events):
        problem = "The notebook exited before its last cell."
    return _COLOUR_CODE.sub("", problem), events


def _run_papermill(notebook_file: Path, folder: Path, variables: dict[str, str], journal_file: Path) -> str:
    """Execute a notebook in place, with more environment variables. Return why it stopped early, if it did."""
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # what it would say is in the report
    path = str(notebook_file).replace("{", "{{").replace("}", "}}")  # papermill formats it
    try:
        papermill.execute_notebook(
            path,
            path,
            kernel_name="python3",
            language="python",
            cwd=folder,
            progress_bar=False,
            stdout_file=sys.stdout,
            stderr_file=sys.stderr,
            kernel_manager_class=_kernel_manager(variables),
        )
    except papermill.PapermillExecutionError as error:
        message = hide_passwords(error.evalue)
        if error.ename == ConfigError.__name__:
            message = _cited(message, journal.read(journal_file))
        return f"Cell {error.exec_count} failed with {error.ename}: {message}"
    except DeadKernelError:
        return "The kernel died. It may have run out of memory, or been killed."
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        return f"The notebook was stopped by {type(error).__name__}."
    return ""


def _kernel_manager(variables: dict[str, str]) -> type[AsyncKernelManager]:
    """Return a class of manager whose kernel is this interpreter, with more environment variables."""

    class Manager(AsyncKernelManager):
        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            self.kernel_spec_manager = _ThisInterpreter()
            self.transport_encryption = "auto"
            await super().start_kernel(**options | {"env": os.environ | variables})

    return Manager


def _cited(message: str, events: list[journal.Event]) -> str:
    """Return the message of the kernel's last `ConfigError`, with the line of the parameter that it is about."""
    for event in reversed(events):
        if event["event"] == "config error":
            error = ConfigError(message, option=event["options"], value=event["value"])
            error.cites_line = event["cites_line"]
            return str(cite(given_at(), error))
    return message
