"""How work done in a notebook's kernel is made known to the `dwtools run` that started it."""

import json
import os
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from dwtools.core.files import open_private

VARIABLE = "DWTOOLS_JOURNAL"  # a file named after the run
KEYS_VARIABLE = "DWTOOLS_KEYS_LOG"


def run_id() -> str | None:
    """The id of the `dwtools run` that this process is part of."""
    path = os.environ.get(VARIABLE)
    return Path(path).stem if path else None


def write(event: str, **facts: Any) -> None:
    if path := os.environ.get(VARIABLE):
        with open_private(Path(path)) as file:
            file.write(json.dumps({"event": event, **facts}, default=str) + "\n")


def log_keys(table: str, rows: Iterable[dict[str, Any]]) -> None:
    """Add any rows that differed to the log beside the run's report, as a line of JSON each."""
    if (path := os.environ.get(KEYS_VARIABLE)) and (first := next(rows := iter(rows), None)):
        with open_private(Path(path)) as file:
            file.writelines(
                json.dumps({"table": table, **row}, ensure_ascii=False) + "\n" for row in chain([first], rows)
            )


def read(path: Path) -> list[dict[str, Any]]:
    """The events written so far. A last line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
