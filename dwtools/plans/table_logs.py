"""Each table's log file."""

import hashlib
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dwtools.config.project import project_root
from dwtools.core.errors import Error
from dwtools.core.files import private_folder
from dwtools.core.task import task_with

VARIABLE = "DWTOOLS_LOGS"  # the folder, under `dwtools run`


def logs_of(report: Path) -> Path:
    return report.with_suffix(".logs")


def log_name(table: str) -> str:
    """Return the name of a table's log file. One that had to be changed gains a digest, so that no two are alike."""
    safe = re.sub(r"(?i)[^\w.-]|^[.-]|^(?=(con|prn|aux|nul|com\d|lpt\d)\b)", "_", table[:50])
    if safe == table:
        return f"{safe}.log"
    digest = hashlib.sha256(table.encode()).hexdigest()[:8]
    return f"{safe}~{digest}.log"


@contextmanager
def logging_for(table: str, run_id: str) -> Iterator[None]:
    """Within this block, what is said also goes to the table's file, if the project has a reports/ folder."""
    folder = Path(os.environ.get(VARIABLE) or project_root() / "reports" / f"run-{run_id}.logs")
    log = None
    with suppress(OSError):
        if folder.parent.is_dir():
            if not folder.is_dir():
                folder = private_folder(folder)
            log = folder / log_name(table)
    with task_with(log=log):
        yield


def error_for_log(error: Exception) -> str:
    """Return an error's text for a log. Of an unforeseen error it has just the place, as that may quote a secret."""
    if isinstance(error, Error):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}, line {frame.lineno}. Load it by hand to see more."
