"""How work done in a notebook's kernel is made known to the `dwtools run` that started it."""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "DWTOOLS_JOURNAL"  # a file named after the run


def run_id() -> str | None:
    """The id of the `dwtools run` that this process is part of."""
    path = os.environ.get(VARIABLE)
    return Path(path).stem if path else None


def write(event: str, **facts: Any) -> None:
    if path := os.environ.get(VARIABLE):
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, **facts}, default=str) + "\n")


def read(path: Path) -> list[dict[str, Any]]:
    """The events written so far. A last line that a kill cut short is left out."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
