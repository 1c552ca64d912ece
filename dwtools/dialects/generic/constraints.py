"""Reading the errors with which a row is refused by an engine that follows the SQL standard, as PostgreSQL does."""

from collections.abc import Collection

from dwtools.dialects.refusal import Refusal, Rule, bad_value, first_group

_SQLSTATES: dict[str, Rule] = {
    "23001": "FOREIGN KEY",  # ON DELETE RESTRICT
    "23502": "NOT NULL",
    "23503": "FOREIGN KEY",
    "23505": "UNIQUE",
    "23514": "CHECK",
    "54000": "type",  # a value is too long for an index
}
_SQLSTATE_CLASSES: dict[str, Rule] = {"22": "type", "23": "other", "45": "trigger", "P0": "trigger"}


def parse_refusal(error: BaseException, columns: Collection[str]) -> Refusal | None:
    """Return the refusal that an error's SQLSTATE shows, or else its class in Python's database API.

    Only PostgreSQL gives the names of constraints and columns.
    """
    details = getattr(error, "diag", None)
    if getattr(details, "source_function", None) == "exec_stmt_raise":  # which may give any state
        return Refusal("trigger")
    state = str(getattr(error, "sqlstate", None) or "")
    rule = _SQLSTATES.get(state) or _SQLSTATE_CLASSES.get(state[:2])
    if rule is None:
        classes = {kind.__name__ for kind in type(error).__mro__}
        if "IntegrityError" in classes:
            return Refusal("other")
        return Refusal("type") if "DataError" in classes else None
    if rule == "trigger":
        return Refusal(rule)
    if rule == "type":
        return bad_value(first_group(r", line \d+, column ([^:]*):", getattr(details, "context", None) or ""), columns)
    return Refusal(rule, getattr(details, "column_name" if rule == "NOT NULL" else "constraint_name", None))
