"""Which of a plan's tables a run leaves out."""

from collections.abc import Iterable, Sequence

from dwtools.config.scalars import names_in
from dwtools.config.source_location import SourceLocation
from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.ledger.parts import DISABLED, UNSELECTED
from dwtools.plans.locations import refuse_login
from dwtools.plans.plan_table import PlanTable

Given = str | Sequence[str] | None


def disabled_in(location: SourceLocation, tables: Sequence[PlanTable], disabled: Given) -> dict[str, str]:
    """Return the tables that the plan's `disabled`, or their own `enabled`, switches off, each with that reason."""
    _refuse_groups_named_like_tables(tables)
    names = [*_listed(disabled), *(table.name for table in tables if not table.options.enabled)]
    with location.blamed():
        return dict.fromkeys(_named("disabled=", tables, names), DISABLED)


def _refuse_groups_named_like_tables(tables: Sequence[PlanTable]) -> None:
    names = {table.name.casefold() for table in tables}
    for table in tables:
        for group in table.options.group:
            if group.casefold() in names:
                raise table.location.at("group").error(f"{group} is both a table and a group. Rename the group.")


def left_out(tables: Sequence[PlanTable], disabled: dict[str, str], select: Given, skip: Given) -> dict[str, str]:
    """Return the tables that a run with this `select` and `skip` does not load, each with the reason."""
    selected = _listed(select)
    chosen = _named("select", tables, selected) if selected else [table.name for table in tables]
    for name in selected:
        if disabled.keys() >= set(_named("select", tables, [name])):
            raise ConfigError(
                f"{name} is disabled in the plan. Enable it, or load a table alone with: dwtools load TABLE"
            )
    running = set(chosen) - set(_named("skip", tables, _listed(skip))) - disabled.keys()
    if not running:
        raise ConfigError("No table is left to load. Enable or select one.")
    return {table.name: disabled.get(table.name, UNSELECTED) for table in tables if table.name not in running}


def _listed(given: Given) -> list[str]:
    return list(map(str, names_in(given)))


def _named(option: str, tables: Sequence[PlanTable], names: Iterable[str]) -> list[str]:
    """Return the tables that have these names or groups. A dimension's copies in marts go with it."""
    own = {table.name: (table.name, *table.options.group) for table in tables}
    labels = {}
    for table in tables:
        of_master = own.get(table.master or "", ())
        labels[table.name] = {label.casefold() for label in (*own[table.name], *of_master)}
    for name in names:
        if not any(name.casefold() in known for known in labels.values()):
            refuse_login(name)
            known = dict.fromkeys(label for each in own.values() for label in each)
            raise ConfigError(
                f"{option} names {name!r}, which is no table or group of the plan. {suggest(name, known)}", value=name
            )
    wanted = {name.casefold() for name in names}
    return [name for name, known in labels.items() if known & wanted]
