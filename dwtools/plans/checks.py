"""What a plan may not say, beyond the checks of each entry's own options."""

from collections.abc import Iterable, Sequence

from dwtools.core.errors import ConfigError
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.plans.databases import PlanDatabase
from dwtools.plans.expanding import WrittenEntry
from dwtools.plans.locations import refuse_login
from dwtools.plans.parameters import refuse_passwords
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import Database, File


def raise_as_one(problems: Sequence[ConfigError]) -> None:
    """Raise one error that lists all the problems, if there are any. It has the fields of the first."""
    if problems:
        messages = dict.fromkeys(map(str, problems))
        raise problems[0].reword("\n".join(messages))


def refuse_secrets(entry: WrittenEntry) -> None:
    """Refuse an entry that holds a password or a login, since a plan is kept in the ledger and in backups."""
    with entry.location.blamed():
        refuse_login(entry.name)
        refuse_passwords({"from=": entry.fields.get("from")})
        if isinstance(entry.fields.get("connector"), dict):
            raise ConfigError(
                "A connector's settings hold passwords. Set connector= to the path of their file.", option="connector"
            )


def refuse_dry_runs(tables: Iterable[PlanTable]) -> None:
    for table in tables:
        if table.options.dry_run:
            raise table.location.at("dry_run").error("a plan cannot hold dry_run. Use dwtools load --dry-run.")


def duplicate_tables(tables: Iterable[PlanTable]) -> list[ConfigError]:
    """Return an error for each entry whose target an earlier entry loads too."""
    errors = []
    by_identity: dict[tuple[str, str, str], PlanTable] = {}
    for table in tables:
        first = by_identity.setdefault(table.identity, table)
        if first is not table:
            how = "counting those that marts asks for" if first.name == table.name else f"also as {table.name}"
            errors.append(table.location.error(f"the plan has the table {first.name} twice, {how}. Keep one."))
    return errors


def shared_drop_folders(tables: Sequence[PlanTable]) -> list[ConfigError]:
    """Return an error for each table that reads from another's drop folder, whose files get archived."""
    drop_folders = {
        table.name: table.source.path
        for table in tables
        if isinstance(table.source, DropFolder) and table.source.moves_files
    }
    file_folders = {
        table.name: table.source.path.parent.resolve() for table in tables if isinstance(table.source, File)
    }
    first_owners = {path: name for name, path in reversed(drop_folders.items())}
    locations = {table.name: table.location.at("from") for table in tables}
    errors = []
    for name, path in (drop_folders | file_folders).items():
        owner = first_owners.get(path, name)
        if owner != name:
            problem = (
                f"{owner} archives the files of its drop folder, so {name} cannot read them too. "
                f"Give {name} a folder of its own, or load it from the table {owner}."
            )
            errors.append(locations[name].error(problem))
    return errors


def refuse_unusable_snapshots(
    snapshots: Iterable[Database], databases: Iterable[PlanDatabase], tables: Sequence[PlanTable]
) -> None:
    """Refuse a snapshot of a database that the plan loads into, or that no table reads."""
    loaded_places = {each.database.address.place for each in databases}
    problems = []
    for source in snapshots:
        if source.address.place in loaded_places:
            problems.append(ConfigError("snapshot cannot name the warehouse or a mart."))
        elif not any(table.database is source for table in tables):
            problems.append(ConfigError(f"snapshot names {source.label}, from which no table is loaded. Leave it out."))
    raise_as_one(problems)
