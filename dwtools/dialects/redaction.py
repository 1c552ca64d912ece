"""Removing values from an engine's error, which can quote a cell.

An error is shown whole only if it is known to quote no value. Each dialect lists such errors, in `_quotes_values`. Any
other, whatever its driver, is cut where a value may start.
"""

import re

from dwtools.core.redaction import CUT, safe_start

_CLASS = re.compile(r"([A-Z][A-Za-z]*( [A-Za-z]+){0,2} Error|Error \d+|[A-Z]{3}-\d+): ")
_ENDING = re.compile(
    r" (for (column|key) ['`][\w.`']+( at row \d+)?|which is attached in read-only mode!|in a read-only transaction)$"
)
_QUOTED = re.compile(r"""(?<![A-Za-z])['"].*['"]|(?<![A-Za-z])['"].*""")
# DuckDB's error() has the class of many of its own errors, so those are known by how they start.
_UNKNOWN_INPUT = re.compile(r"Invalid Input Error: (?!(?i:could not|can ?not|can't|failed to|malformed|attempting) )")
_NAMES_ONLY = "Constraint Error: CHECK constraint failed on table "  # DuckDB goes on to quote its definition
_SIGNAL = 1644  # MySQL's code for a message that a user wrote
_TRIGGER = 1811  # and SQLite's
_THROWN = re.compile(r"(ORA-20\d{3}|Error ([5-9]\d{4}|\d{6,})):")  # Oracle's and SQL Server's
# The standard's classes for connections, transactions, logins, catalogs, schemas and names. Of the last class, ODBC
# gives 42000 to any error at all, and 42601 is also the state of a value that is parsed as a search query.
_STATES_WITHOUT_VALUES = re.compile(r"(08|25|28|3D|3F|40)...|42(?!000|601)...")


def sqlstate_of(error: BaseException | None) -> str:
    """Return an error's SQLSTATE, or "" if its driver gives none. ODBC gives it as the first of two arguments."""
    state = getattr(error, "sqlstate", None)
    if not state and error is not None and len(error.args) == 2:
        state = error.args[0]
    return state if isinstance(state, str) and re.fullmatch("[0-9A-Z]{5}", state) else ""


def has_harmless_state(error: BaseException) -> bool:
    """Return whether an error's SQLSTATE shows, on any engine, that it is about names and not about values."""
    return bool(_STATES_WITHOUT_VALUES.fullmatch(sqlstate_of(error)))


def redacted_message(message: str, error: BaseException | None, quotes_values: bool, is_transient: bool) -> str:
    """Return a message's first line or, if that may hold a value, as much of it as is known to be safe."""
    line = message.strip().split("\n")[0]
    cause = getattr(error, "orig", None) or error
    if code := _code_if_user_raised(message, cause):
        return f"A trigger or function raised an error ({code}). Its text may hold a value, so it is left out."
    if not quotes_values or line.startswith(_NAMES_ONLY):
        return line
    if is_transient:  # it is about a connection or a disk
        return _QUOTED.sub(CUT, line)
    kept = _safe_part(line)
    if kept == line:
        return line
    found = _ENDING.search(line, len(kept))
    ending = found[0] if found else ""
    if not ending and "constraint" in line[len(kept) :] and "constraint" not in kept.lower():
        ending = " breaks a constraint"
    if state := sqlstate_of(cause):
        ending += f", SQLSTATE {state}"
    return f"{kept.rstrip()} {CUT}{ending}".lstrip()


def _safe_part(line: str) -> str:
    """Return the error's class or number, and the words after it that are surely the engine's own."""
    found = _CLASS.match(line)
    heading = found[0] if found else ""
    if _UNKNOWN_INPUT.match(line):
        return heading
    return heading + safe_start(line.removeprefix(heading))


def _code_if_user_raised(message: str, cause: BaseException | None) -> str | None:
    """Return the code of an error whose text a user wrote, as in a trigger. Return None for any other."""
    state = sqlstate_of(cause)
    is_raised = getattr(getattr(cause, "diag", None), "source_function", None) == "exec_stmt_raise"  # in any language
    if is_raised or state.startswith("P0") or re.search(r"PL/pgSQL function .* at (RAISE|ASSERT)", message):
        return f"SQLSTATE {state or 'unknown'}"
    if thrown := _THROWN.match(message):
        return thrown[1]
    if cause and cause.args[:1] == (_SIGNAL,):
        return f"SQLSTATE {state}" if state else f"error {_SIGNAL}"
    return f"error {_TRIGGER}" if getattr(cause, "sqlite_errorcode", None) == _TRIGGER else None
