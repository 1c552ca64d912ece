"""Small helpers that many tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, Phase, settings

IS_CI = os.environ.get("CI") == "true"
ROOT = Path(__file__).parents[2]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 50)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# For tests in which one example is many loads. Shrinking one would take minutes. It inherits the profile.
UNSHRUNK = settings(phases=[Phase.explicit, Phase.generate])


def lacking(reason):
    (pytest.fail if IS_CI else pytest.skip)(reason)


def counts(result):
    """A load's counts that are not zero, checked to add up."""
    names = ("inserted", "updated", "unchanged", "superseded", "suspended")
    assert 0 <= result.read - sum(getattr(result, name) for name in names) <= result.deleted  # rows can ask for deletes
    return {name: getattr(result, name) for name in (*names, "deleted") if getattr(result, name)}


def notes(result):
    """A load's notes, but for the one that says where a cluster's rows were worked on."""
    return tuple(note for note in result.notes if not note.startswith("Rows were fetched from the cluster"))


def frame(*rows, names="id v"):
    return pa.table({name: [row[i] for row in rows] for i, name in enumerate(names.split())})


def dwtools(*arguments, **how):
    """Run the command line as a user would."""
    return subprocess.run(
        [sys.executable, "-m", "dwtools", *map(str, arguments)], capture_output=True, text=True, **how
    )


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def flag(db):
    return db.value("SELECT dss_status FROM dss_completion_flag")
