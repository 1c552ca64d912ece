import logging

import pytest
from jupyter_client.manager import run_kernel

from dwtools.core import progress

BATCHES = [range(1000), range(500)]


def test_long_work_writes_log_lines_when_unattended(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    assert (list(progress.track(BATCHES, "Reading")), caplog.messages) == (BATCHES, [])
    monkeypatch.setattr(progress, "_LINE_EVERY", 0)
    list(progress.track(BATCHES, "Reading"))
    assert caplog.messages == ["Reading: 1,000 rows so far", "Reading: 1,500 rows so far"]


def test_long_work_shows_a_bar_when_watched(monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr(progress, "_BAR_AFTER", 0)
    assert list(progress.track(BATCHES, "Reading")) == BATCHES
    assert " rows/s" in capsys.readouterr().err


@pytest.mark.parametrize("live", [True, False])
def test_a_live_notebook_is_told_from_a_runner(live):
    """JupyterLab can answer input(), and says so with each cell that it sends."""
    code = f"from dwtools.core.progress import *\nassert (watched(), in_unattended_notebook()) == ({live}, {not live})"
    with run_kernel() as kernel:
        assert kernel.execute_interactive(code, allow_stdin=live)["content"]["status"] == "ok"
