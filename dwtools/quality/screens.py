"""Screens, and reading them from a GX suite, its JSON file or a plan."""

import copy
import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import Field

from dwtools.config.options import Options
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.quality.arguments import as_spelled, check_arguments, plain
from dwtools.quality.catalog import FORMS, Form, default_message, form_of
from dwtools.quality.conditions import leaves, read_condition
from dwtools.quality.suites import FIELDS, entries
from dwtools.tables import Table

Severity = Literal["critical", "warning", "info"]
Action = Literal["tag", "suspend", "halt"]


@dataclass(frozen=True)
class Screen:
    id: str
    type: str
    message: str
    severity: Severity
    enabled: bool
    action: Action
    retries: int | None  # with "suspend": on how many later loads a held row is tried again
    columns: tuple[str, ...]  # of the screened rows, as the screen spells them
    arguments: dict[str, Any] = field(hash=False, repr=False)
    form: Form = field(repr=False)
    parent: Table | None = field(default=None, compare=False, repr=False)  # of a reference, if given as an object

    @property
    def is_per_row(self) -> bool:
        return self.form.is_per_row

    @property
    def optional(self) -> bool:
        """Whether it is a reference that may stay unresolved."""
        return self.type == "reference" and bool(self.arguments.get("optional"))

    @property
    def spec(self) -> dict[str, Any]:
        """The screen as a plan would have it, fit for JSON."""
        fields = {name: getattr(self, name) for name in FIELDS if getattr(self, name) is not None}
        return {"type": self.type, **copy.deepcopy(self.arguments), **fields}


class _Fields(Options):
    id: str = ""
    message: str = ""
    severity: Severity = "critical"
    enabled: bool = True
    action: Action = "tag"
    retries: int | None = Field(default=None, ge=0, strict=True)


def read_screens(given: Any) -> tuple[Screen, ...]:
    """Return the screens in a GX suite, its JSON file, a dict, or a list of any of those and of screens."""
    screens = [each if isinstance(each, Screen) else _read(each, n) for n, each in enumerate(entries(given), 1)]
    taken: set[str] = set()
    for screen in screens:
        if screen.id in taken:
            raise ConfigError(f"Two screens have the id {screen.id!r}. Give one of them another.", value=screen.id)
        if screen.id:
            taken.add(screen.id)
    for i, screen in enumerate(screens):
        if not screen.id:
            screens[i] = replace(screen, id=_default_id(screen, taken))
            taken.add(screens[i].id)
    return tuple(screens)


def _default_id(screen: Screen, taken: set[str]) -> str:
    """Return an id made of the screen's columns and its type, with a number if that is taken."""
    named = screen.columns if len(screen.columns) <= 4 else screen.columns[:1]
    base = re.sub(r"\W+", "_", "_".join([*named, screen.form.name]).lower()).strip("_")
    ids = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(2)))
    return next(id for id in ids if id not in taken)


def _read(entry: Any, number: int) -> Screen:
    """Read one of a list of screens. An error is given the path to it, in a list or in a suite."""
    try:
        return _read_screen(entry, number)
    except ConfigError as error:
        error.options = ("screens", "suite", number - 1, *error.options)
        raise


def _read_screen(entry: Any, number: int) -> Screen:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise ConfigError(
            f"Screen {number} has no type. Give a GX suite, the path of its JSON file, or entries such as "
            "{type: expect_column_values_to_not_be_null, column: id}."
        )
    type = entry.pop("type")
    form = form_of(type)
    if form is None:
        raise ConfigError(f"Screen {number}: there is no type {type!r}. {suggest(type, FORMS)}", value=type)
    subject = f"Screen {number} ({entry.get('id') or type})"
    given = {name: entry.pop(name) for name in FIELDS if name in entry}
    fields = _Fields.check(subject, given | {"severity": str(plain(given.get("severity", "critical"))).lower()})
    try:
        parent = _normalise_reference(entry) if type == "reference" else None
        arguments = _read_arguments(type, form, entry)
        _check_action(type, form, fields, arguments)
    except ConfigError as error:
        raise error.reword(f"{subject}: {error}") from None
    columns = _screened_columns(form, arguments)
    fields = fields.model_copy(update={"message": fields.message or default_message(form, columns, arguments)})
    return Screen(**fields.model_dump(), type=type, columns=columns, arguments=arguments, form=form, parent=parent)


def _read_arguments(type: str, form: Form, entry: dict[str, Any]) -> dict[str, Any]:
    """Return a screen's arguments as plain data, checked, and with any row condition in its saved form."""
    entry = entry | {name: as_spelled(entry[name]) for name in ("value_set", "value_pairs_set") if name in entry}
    arguments = {name: value for name, value in plain(entry).items() if value is not None}
    if form.is_compiled:
        check_arguments(type, form, arguments, FIELDS)
    parser = arguments.pop("condition_parser", None)
    if condition := arguments.pop("row_condition", None):
        arguments["row_condition"] = read_condition(condition, parser)
        is_for_pandas = any("column" not in part for part in leaves(arguments["row_condition"]))
        if is_for_pandas and not type.startswith("expect_"):
            raise ConfigError(
                """row_condition= is wrong: here it should be like col("age") > 18.""", option="row_condition"
            )
    return arguments


def _check_action(type: str, form: Form, fields: _Fields, arguments: dict[str, Any]) -> None:
    if fields.action == "suspend" and not form.is_per_row:
        raise ConfigError("it judges the whole table, so it has no rows to suspend. Use the action tag or halt.")
    if fields.retries is not None and fields.action != "suspend":
        raise ConfigError(
            "retries= applies to rows that are held. Add action: suspend, or leave it out.", option="retries"
        )
    if type == "freshness" and "column" not in arguments and fields.action == "halt":
        raise ConfigError("it would halt the very load that ends the wait. Name a column, or use the action tag.")


def _screened_columns(form: Form, arguments: dict[str, Any]) -> tuple[str, ...]:
    if form.name == "column_order":
        return ()
    given = (arguments.get(name, []) for name in ("column", "column_A", "column_B", "column_list"))
    return tuple(str(name) for each in given for name in (each if isinstance(each, list) else [each]))


def _normalise_reference(entry: dict[str, Any]) -> Table | None:
    """Make `to` a table's name, and `column` and the parent's `columns` lists. Returns a parent given as an object."""
    if isinstance(entry.get("to"), dict):
        to = dict(entry["to"])
        entry["to"] = to.pop("table", None)
        entry |= {"columns" if name == "column" else name: value for name, value in to.items()}
    if "column" not in entry and "columns" in entry:
        entry["column"] = entry["columns"]
    parent = entry["to"] if isinstance(entry.get("to"), Table) else None
    if parent is not None:
        entry["to"] = parent.label
    elif "columns" not in entry and isinstance(entry.get("to"), str) and "." in entry["to"]:
        entry["to"], entry["columns"] = entry["to"].rsplit(".", 1)
    if "column" in entry:
        ours = _as_list(entry["column"])
        theirs = _as_list(entry.get("columns", entry["column"]))
        if len(ours) != len(theirs):
            raise ConfigError("column and the parent's columns differ in number. Name one for each.")
        entry |= {"column": ours, "columns": theirs}
    return parent


def _as_list(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple) else [names]
