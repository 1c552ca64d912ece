"""What unattended output shows of an exception that is not dwtools' own, whose message may quote a value.

This is also the IPython extension that the runner's kernel loads.
"""

import dis
import sysconfig
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any

from dwtools.core import journal
from dwtools.core.errors import ConfigError, Error
from dwtools.core.passwords import hide_passwords
from dwtools.core.progress import in_unattended_notebook, ipython
from dwtools.core.redaction import redacted

# Their messages are about code.
_WITHOUT_VALUES = (NameError, ImportError, SyntaxError, AttributeError, ZeroDivisionError, RecursionError, MemoryError)
_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def safe_message(error: BaseException) -> str:
    """Return an exception's message, or as much of it as is known to hold no value and no password."""
    is_the_systems = isinstance(error, OSError) and error.errno is not None
    if is_the_systems or isinstance(error, (Error, *_WITHOUT_VALUES)) or _is_users_own(error):
        return hide_passwords(str(error))
    message = redacted(str(error))
    return f"{message}. Run it by hand to see more." if message != str(error) else message


def safe_traceback(error: BaseException) -> list[str]:
    """Return the lines of a traceback with a safe message. The exceptions that led to this one are left out."""
    frames = [hide_passwords(frame.rstrip()) for frame in traceback.format_tb(error.__traceback__)]
    return ["Traceback (most recent call last):", *frames, f"{type(error).__name__}: {safe_message(error)}"]


def _is_users_own(error: BaseException) -> bool:
    """Whether a `raise` or an `assert` in the user's own code made it, who thereby asked for its message."""
    last = error.__traceback__
    if last is None:
        return False
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    if not code.co_code or code.co_code[last.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return False
    return _is_users_file(code.co_filename)


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Return the frames of a traceback that are in the user's own code."""
    return [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users_file(frame.filename)]


def _is_users_file(name: str) -> bool:
    file = Path(name)
    is_installed = any(folder in file.parts for folder in _LIBRARY_FOLDERS)
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib")) or name.startswith("<frozen")
    return not (is_installed or is_standard or file.is_relative_to(Path(__file__).parents[1]))


def redact_if_unattended() -> None:
    """Do under any notebook runner, such as plain papermill, what our own runner's kernel does from its start."""
    if hasattr(ipython(), "kernel") and in_unattended_notebook():
        load_ipython_extension(ipython())


def load_ipython_extension(shell: Any) -> None:
    """Have a kernel show only the safe part of an exception, so that the notebook, report and mail get no more."""
    shell.set_custom_exc((Exception,), _show)


def _show(shell: Any, kind: type[Exception], error: Exception, trace: TracebackType, tb_offset: Any = None) -> None:
    if isinstance(error, ConfigError):  # the runner gets only its message from papermill
        journal.write("config error", options=error.options, value=error.value, cites_line=error.cites_line)
    if isinstance(error, Error):
        shell.showtraceback((kind, error, trace))
        return
    lines = safe_traceback(error.with_traceback(trace.tb_next or trace))  # the first frame is IPython's
    stand_in = type(kind.__name__, (Exception,), {"_render_traceback_": lambda _: lines})
    shell.showtraceback((stand_in, stand_in(safe_message(error)), trace))
