"""Telling a person or a log how long work is going."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, TypeVar

from dwtools.core import journal
from dwtools.core.files import open_private
from dwtools.core.task import Task, task
from dwtools.core.text import printable

Batch = TypeVar("Batch", bound=Sized)

_BAR_AFTER = 1.0
_LINE_EVERY = 10.0
_log = logging.getLogger("dwtools")


def ipython() -> Any:
    """Return the IPython shell that this code runs in, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_unattended_notebook() -> bool:
    """Whether what is displayed goes into a report, where it must hold no values unless they were asked for."""
    return journal.run_id() is not None or (hasattr(ipython(), "kernel") and not watched())


def watched() -> bool:
    """Whether a person is at the other end: a terminal or a live notebook, but not papermill or cron."""
    kernel = getattr(ipython(), "kernel", None)
    if kernel is None:
        return sys.stderr is not None and sys.stderr.isatty()
    # A front end that can answer input() has a user. Notebook runners all say that they cannot.
    return bool(kernel.get_parent("shell").get("content", {}).get("allow_stdin"))


def say(message: str) -> None:
    """Write a log line: through `logging` if the program has set that up, else to standard error."""
    _say(message, task())


def record(message: str, during: Task | None = None) -> None:
    """Write a line only to the log file of the table that is being worked on."""
    if path := (during or task()).log:
        with suppress(OSError), open_private(path) as file:  # a full disk must not hide the error that it caused
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S %z')} {printable(message)}\n")


def _say(message: str, during: Task) -> None:
    record(message, during)
    message = printable(message)
    if _log.hasHandlers():
        _log.info(message)
    else:
        with suppress(OSError):
            print(f"{time.strftime('%H:%M:%S')} {message}\n", end="", file=sys.stderr, flush=True)


def track(batches: Iterable[Batch], doing: str) -> Iterator[Batch]:
    """Pass batches of rows through. If that takes long, show a bar when watched and log lines when not."""
    # An engine may pull them on a thread of its own, which knows no task.
    return (_with_bar if watched() else _with_lines)(batches, doing, task())


def _with_bar(batches: Iterable[Batch], doing: str, during: Task) -> Iterator[Batch]:
    from tqdm import tqdm

    file = sys.stdout if hasattr(ipython(), "kernel") else sys.stderr  # a notebook shows the other as an error
    with tqdm(desc=printable(doing), file=file, unit=" rows", unit_scale=True, delay=_BAR_AFTER, leave=False) as bar:
        for batch in batches:
            during.heed()
            bar.update(len(batch))
            yield batch


def _with_lines(batches: Iterable[Batch], doing: str, during: Task) -> Iterator[Batch]:
    rows = 0
    last = time.monotonic()
    for batch in batches:
        during.heed()
        rows += len(batch)
        if time.monotonic() - last >= _LINE_EVERY:
            _say(f"{doing}: {rows:,} rows so far", during)
            last = time.monotonic()
        yield batch
