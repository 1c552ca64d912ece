"""Which of a load's columns are masked and which are hashed, settled and recorded before a row is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from dwtools.config.sensitive import declared_for_all
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import find, plural, resolve
from dwtools.core.sensitive import Anywhere, Sensitive
from dwtools.dialects import Session
from dwtools.hashing.keyed import VARIABLE, Secret
from dwtools.ledger.sensitive import write_declarations
from dwtools.loading.copied_hashes import hashed_at_source
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.options import LoadOptions
from dwtools.loading.planner import Planner
from dwtools.loading.target import Target
from dwtools.tables import File
from dwtools.tables.database import locate, table_name
from dwtools.tables.sensitive import Declaration, declarations, is_behind, sensitive_at, sensitive_of
from dwtools.tables.table import Reading

_READ_AS_VALUES = ("effective", "at", "deleted", "reason")  # the roles that a hash cannot play
_Link = tuple[str, tuple[str, str]]  # a column, and the table and column whose values it holds


@dataclass(frozen=True)
class Protection:
    sensitive: Sensitive
    hashed: tuple[str, ...]  # the columns that this load must hash, as the target spells them
    secret: Secret | None


def protect(planner: Planner, target: Target, extract: ExtractPlan, reading: Reading, held: set[str]) -> Protection:
    """`held` are the columns of the table's held rows."""
    options, turn, table = planner.options, planner.turn, planner.turn.entry.table_name
    known = declarations(target.session)
    before = {each.column_name.casefold(): each for each in known if each.table_name == table}
    columns = list(dict.fromkeys([*extract.source_types, *target.kept]))
    asked = _named(planner, extract, reading, "hashed", options.hashed, columns)
    if planner.verification and not asked:
        asked = [each.column_name for each in before.values() if each.stored_as == "hashed"]
    _halt_if_renamed(planner, target, extract, asked)
    _halt_if_repeated(planner, extract, asked)
    _refuse_clear_copies(table, extract, asked)
    links, references = planner.links(extract), _references(planner, target)
    keys = {(each.table_name, each.column_name.casefold()): each.key_fingerprint for each in known}
    expected = {name: each.key_fingerprint for name, each in before.items()}
    expected |= {c.casefold(): keys.get((t, leader.casefold())) for c, (t, leader) in (*references, *links.items())}
    copied = _copied_hashes(reading, options, extract, asked, expected)
    if twice := [name for name in asked if name.casefold() in copied]:
        raise ConfigError(
            f"{planner.source.label} has {twice[0]!r} as hashes already. Take it out of hashed=.",
            option="hashed",
            value=twice[0],
        )
    hashed = tuple(asked)
    secret = Secret.read(f"hashed= of {table}") if hashed else None

    sensitive = sensitive_of(planner.source, reading, sensitive_at(target.session) | options.sensitive | asked)
    common = declared_for_all()
    own = [name for name in options.sensitive if not isinstance(name, Anywhere) and name not in common]
    made = [name for given in options.lasting.values() if isinstance(given, dict) for name in given]
    behind = [name for name in own if not find(name, [*columns, *made]) and is_behind(name, reading)]
    named = _named(planner, extract, reading, "sensitive", own, [*columns, *made, *behind])

    leaders = {column: (leader,) for column, (_, leader) in links.items()} | planner.made_from
    leaders |= {new: (old,) for old, new in options.rename.items()}
    leaders |= {copy: (original,) for copy, original in extract.copies.items()}
    followers = [column for column, read in leaders.items() if any(name in Sensitive(sensitive.names) for name in read)]
    sensitive |= followers

    now = {name.casefold(): Declaration(table, name) for name in columns if name.casefold() in sensitive.names}
    now |= {name.casefold(): Declaration(table, name) for name in (*named, *followers)}
    now |= {name: Declaration(table, name, "copied hash", fingerprint) for name, fingerprint in copied.items()}
    now |= {n.casefold(): Declaration(table, n, "hashed", secret.fingerprint) for n in hashed if secret}
    read = {name.casefold() for name in (*extract.source_types, *hashed)}
    now |= {name: each for name, each in before.items() if name not in read}

    _refuse_roles(table, extract, hashed, options.codes)
    stored = {name.casefold() for name in (*(target.kept if target.rows else ()), *held)}
    _refuse_changes(table, before, now, stored)
    others = [each for each in known if each.table_name != table]
    if secret:
        _refuse_other_secret(target.session, table, secret, others)
    pairs = [pair for pair in (*links.items(), *references) if pair[0].casefold() in read]
    _refuse_mismatches(table, pairs, [*others, *now.values()])
    if now != before and turn.locks is not None:
        write_declarations(turn.ledger, table, now.values())
    return Protection(sensitive, hashed, secret)


def _copied_hashes(
    reading: Reading, options: LoadOptions, extract: ExtractPlan, asked: list[str], expected: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Return the columns that the source has as hashes already, by their stored names in lower case."""
    expected_there = {options.source_name(name).casefold(): fingerprint for name, fingerprint in expected.items()}
    found = hashed_at_source(reading, map(options.source_name, asked), expected_there)
    stored = {old.casefold(): new.casefold() for old, new in options.rename.items()}
    copied = {stored.get(name, name): fingerprint for name, fingerprint in found.items()}
    return copied | {name.casefold(): found[name.casefold()] for name in extract.copies if name.casefold() in found}


def _named(
    planner: Planner, extract: ExtractPlan, reading: Reading, option: str, given: Iterable[str], columns: list[str]
) -> list[str]:
    """The columns that an option names. A source that has sent nothing, or only keys, shows too few to tell a typo."""
    is_bare = planner.options.capture and not reading.remote and len(extract.source_types) <= len(extract.key)
    if is_bare or not planner.source.is_whole:
        return [find(name, columns) or name for name in given]
    return [resolve(name, columns, option, planner.source.label) for name in given]


def _halt_if_renamed(planner: Planner, target: Target, extract: ExtractPlan, hashed: list[str]) -> None:
    """The new columns are not named: a file that has lost its header has values for names."""
    had = [*target.kept, *(extract.last.columns if extract.last else ())]
    gone = [name for name in hashed if find(name, had) and not find(name, extract.source_types)]
    if gone and (new := [name for name in extract.source_types if not find(name, {*had, *hashed})]):
        raise HaltError(
            f"{target.name} was not changed: {planner.source.label} lacks the hashed column {gone[0]!r} and has "
            f"{plural(len(new), 'new column')}, which may hold its values in the clear. Check the header. If it was "
            f"renamed, set rename={{'NEW NAME': {gone[0]!r}}}. If it is gone for good, move it from hashed= to gone=.",
            option=("rename", "hashed", "gone"),
            value=gone[0],
        )


def _halt_if_repeated(planner: Planner, extract: ExtractPlan, hashed: list[str]) -> None:
    """A file's second column of one name is read as name_2."""
    for name in hashed if isinstance(planner.source, File) else ():
        if (twin := find(f"{name}_2", extract.source_types)) and not find(twin, hashed):
            raise HaltError(
                f"{planner.source.label} has the hashed column {name!r} again, as {twin!r}, which would be stored in "
                "the clear. Add that to hashed=, or rename it.",
                option="hashed",
                value=name,
            )


def _refuse_clear_copies(table: str, extract: ExtractPlan, hashed: list[str]) -> None:
    for copy, original in extract.copies.items():
        if find(original, hashed) and not find(copy, hashed):
            raise ConfigError(
                f"{table}.{copy} has the values of the hashed column {original!r} in the clear. Drop it.",
                value=original,
            )


def _references(planner: Planner, target: Target) -> list[_Link]:
    """The columns that a screen looks for in a table of the warehouse."""
    found: list[_Link] = []
    for screen in planner.options.screens:
        if screen.type == "reference" and screen.enabled and screen.parent is None:
            parent, exists = locate(target.session, table_name(screen.arguments["to"]))
            if exists or parent == target.name:
                theirs = ((str(parent), name) for name in screen.arguments["columns"])
                found += zip(screen.columns, theirs, strict=False)
    return found


def _refuse_roles(table: str, extract: ExtractPlan, hashed: Iterable[str], codes: Iterable[str]) -> None:
    roles = [(option.split()[0], name) for option, name in extract.roles.items()]
    needed = [("cursor", extract.cursor), *(role for role in roles if role[0] in _READ_AS_VALUES)]
    for option, name in (*needed, *(("codes", name) for name in codes)):
        if name and find(name, hashed):
            raise ConfigError(
                f"{table}: {option}= needs the values of {name!r}, so that cannot be hashed. Declare it sensitive.",
                option=option,
                value=name,
            )


def _refuse_changes(
    table: str, before: Mapping[str, Declaration], now: Mapping[str, Declaration], stored: set[str]
) -> None:
    """Every stored value would differ from the one read, and every key would seem to be new."""
    for name in sorted(stored & now.keys()):
        was, column = before.get(name, Declaration(table, name)), now[name].column_name
        if (was.stored_as, now[name].stored_as) == ("hashed", "clear"):
            raise ConfigError(
                f"{table} has {column!r} as hashes. Name it in hashed=, or load into a new table.",
                option="hashed",
                value=column,
            )
        if was.stored_as == "clear" and now[name].stored_as == "hashed":
            raise ConfigError(
                f"{table} has rows, or held rows, with {column!r} in the clear, so that cannot be hashed now. "
                "Load into a new table, or declare it sensitive instead.",
                value=column,
            )
        if was.key_fingerprint and now[name].stored_as == "hashed" and was.key_fingerprint != now[name].key_fingerprint:
            raise _wrong_secret(table, table)


def _refuse_other_secret(session: Session, table: str, secret: Secret, others: Iterable[Declaration]) -> None:
    for each in others:
        is_other = each.stored_as == "hashed" and each.key_fingerprint != secret.fingerprint
        if is_other and locate(session, table_name(each.table_name))[1]:
            raise _wrong_secret(table, each.table_name)


def _wrong_secret(table: str, hashed: str) -> ConfigError:
    return ConfigError(
        f"{table} was not changed: {VARIABLE} is not the secret that {hashed} was hashed with, so no hash would match. "
        "Set it to that secret. A new secret needs a new warehouse."
    )


def _refuse_mismatches(table: str, links: Iterable[_Link], known: Iterable[Declaration]) -> None:
    """A hash never equals a clear value, so each would be stored as a member that the other table lacks."""
    keys = {(each.table_name, each.column_name.casefold()): each.key_fingerprint for each in known}
    for column, (other, leader) in links:
        ours, theirs = keys.get((table, column.casefold())), keys.get((other, leader.casefold()))
        if ours != theirs:
            how = "hashed with another secret" if ours and theirs else "hashed" if theirs else "not hashed"
            step = "Use one secret" if ours and theirs else f"{'Add it to' if theirs else 'Take it out of'} hashed="
            raise ConfigError(f"{table}.{column} would match nothing in {other}.{leader}, which is {how}. {step}.")
