"""The journal: a file of JSON lines, in which a notebook's kernel reports to the `dwtools run` that started it.

`verdict.from_journal` reads its events. Outside `dwtools run` there is no journal, and writing does nothing.
"""

import json
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from dwtools.core.files import open_private

VARIABLE = "DWTOOLS_JOURNAL"  # a file named after the run
KEYS_VARIABLE = "DWTOOLS_KEYS_LOG"

Event = dict[str, Any]  # its kind is under "event"


def run_id() -> str | None:
    """Return the id of the `dwtools run` that this process is part of."""
    path = os.environ.get(VARIABLE)
    return Path(path).stem if path else None


def write(event: str, **facts: Any) -> None:
    if path := os.environ.get(VARIABLE):
        with open_private(Path(path)) as file:
            file.write(json.dumps({"event": event, **facts}, default=str) + "\n")


def log_keys(table: str, rows: Iterable[dict[str, Any]]) -> None:
    """Add any rows that differed to the log beside the run's report, as a line of JSON each."""
    path = os.environ.get(KEYS_VARIABLE)
    if not path:
        return
    rest = iter(rows)
    first = next(rest, None)
    if not first:  # the file is made only if there is something to log
        return
    with open_private(Path(path)) as file:
        for row in chain([first], rest):
            file.write(json.dumps({"table": table, **row}, ensure_ascii=False) + "\n")


def read(path: Path) -> list[Event]:
    """Return the events written so far. A last line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
