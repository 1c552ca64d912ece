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


def execute(notebook: Any, output: Path, folder: Path, run_id: str) -> tuple[str, list[dict[str, Any]]]:
    """Run `notebook`, saving it as `output`. Returns why it stopped early, if it did, and the journal's events."""
    last = nbformat.v4.new_code_cell(_LAST_CELL, metadata={"tags": [UNREPORTED]})
    notebook.cells.append(last)
    open_private(output).close()  # writing it again keeps its mode
    nbformat.write(notebook, output)
    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # what it would say is in the report
    with scratch_folder() as private:
        record = Path(private) / f"{run_id}.jsonl"
        record.touch()

        class Manager(AsyncKernelManager):
            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                self.kernel_spec_manager = _ThisInterpreter()
                self.transport_encryption = "auto"
                # What a killed kernel leaves among its temporary files goes with this folder.
                own = {journal.VARIABLE: str(record), journal.KEYS_VARIABLE: str(keys_log(output)), "TMPDIR": private}
                own |= {table_logs.VARIABLE: str(table_logs.logs_of(output))}
                await super().start_kernel(**options | {"env": os.environ | own})

        path = str(output).replace("{", "{{").replace("}", "}}")  # papermill formats it
        problem = ""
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
                kernel_manager_class=Manager,
            )
        except papermill.PapermillExecutionError as error:
            said = hide_passwords(error.evalue)
            if error.ename == ConfigError.__name__:
                said = _cited(said, journal.read(record))
            problem = f"Cell {error.exec_count} failed with {error.ename}: {said}"
        except DeadKernelError:
            problem = "The kernel died. It may have run out of memory, or been killed."
        except KeyboardInterrupt:
            problem = INTERRUPTED
        except Exception as error:
            problem = f"The notebook was stopped by {type(error).__name__}."
        events = journal.read(record)
    if not problem and not any(event["event"] == "end" for event in events):
        problem = "The notebook exited before its last cell."
    return re.sub(r"\x1b\[[\d;]*m", "", problem), events


def _cited(message: str, events: list[dict[str, Any]]) -> str:
    """Return the message of the kernel's last `ConfigError`, with the line of the parameter that it is about."""
    for event in reversed(events):
        if event["event"] == "config error":
            error = ConfigError(message, option=event["options"], value=event["value"])
            error.cites_line = event["cites_line"]
            return str(cite(given_at(), error))
    return message
