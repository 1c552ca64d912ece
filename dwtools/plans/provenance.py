"""What a run records of where it came from: its plan, its environment and the project's commit."""

import hashlib
import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dwtools.config.project import DEFAULT_PLAN, project_root
from dwtools.ledger.runs import FILE
from dwtools.plans.entries import Document


def as_data(document: Document) -> dict[str, Any]:
    """Return what a plan says, as JSON data. Rows that are written in it are cell values, so a digest replaces them."""
    given = {name: getattr(document, name) for name in Document.model_fields if name in document.model_fields_set}
    data: dict[str, Any] = _plain(given)
    for fields in data["tables"].values():
        if "rows" in fields:
            fields["rows"] = "sha256:" + hashlib.sha256(json.dumps(fields["rows"]).encode()).hexdigest()
    return data


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if value is None or type(value) in (str, int, float, bool) else str(value)


def origin_of(document: Mapping[str, Any], file: str) -> dict[str, str | None]:
    """Return the columns of `dw_runs` that say where a run came from."""
    environment = os.environ.get("DWTOOLS_ENV") or None
    plan = dict(document)
    if file != DEFAULT_PLAN:
        plan[FILE] = file
    return {"plan": json.dumps(plan), "environment": environment, "git_commit": git_commit(project_root())}


def git_commit(folder: Path) -> str | None:
    """Return the project's commit, if any. It ends in "+" if params/ or notebooks/ have uncommitted changes."""

    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=30).stdout.decode("latin1")

    try:
        commit = git("rev-parse", "--verify", "HEAD").strip()
        changes = git("status", "--porcelain", "--untracked-files=all", "--", "params", "notebooks")
    except (OSError, subprocess.SubprocessError):
        return None
    return f"{commit}+" if changes else commit
