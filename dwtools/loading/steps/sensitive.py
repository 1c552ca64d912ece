"""Step 2: settle which columns are masked and which are hashed, and record that, before a row is read."""

from collections.abc import Iterable, Mapping

from dwtools.config.sensitive import declared_for_all
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import find, plural, resolve
from dwtools.core.sensitive import Anywhere, Sensitive, overlap
from dwtools.dialects import Session
from dwtools.hashing.keyed import VARIABLE, Secret
from dwtools.ledger.sensitive import write_declarations
from dwtools.loading.context import LoadContext
from dwtools.loading.copied_hashes import hashed_at_source
from dwtools.loading.extract_plan import ExtractPlan, Protection
from dwtools.loading.options import LoadOptions
from dwtools.loading.planner import Planner
from dwtools.loading.target import Target
from dwtools.tables import File
from dwtools.tables.database import locate, table_name
from dwtools.tables.nested_fields import columns_holding
from dwtools.tables.sensitive import Declaration, declarations, is_behind, sensitive_at, sensitive_of
from dwtools.tables.table import Reading

_READ_AS_VALUES = ("effective", "at", "deleted", "reason")  # the roles that a hash cannot play
_Link = tuple[str, tuple[str, str]]  # a column, and the table and column whose values it holds


def protect(load: LoadContext, reading: Reading, extract: ExtractPlan) -> Protection:
    """Return the columns to mask and to hash. It raises an error if a clear value could be stored or shown."""
    planner = load.planner
    target = load.target
    table = load.name
    known = declarations(target.session)
    before = {each.column_name.casefold(): each for each in known if each.table_name == table}
    others = [each for each in known if each.table_name != table]

    hashed = _columns_to_hash(load, reading, extract, before)
    links = planner.links(extract)
    references = _references(planner, target)
    expected = _expected_fingerprints(known, before, [*references, *links.items()])
    copied = _copied_hashes(reading, load.options, extract, hashed, expected)
    _refuse_hashing_twice(planner, hashed, copied)
    secret = Secret.read(f"hashed= of {table}") if hashed else None
    sensitive, masked = _columns_to_mask(load, reading, extract, hashed, links)
    _halt_if_sensitive_renamed(load, extract, sensitive)

    read = {name.casefold() for name in (*extract.source_types, *hashed)}
    now = _declarations(table, masked, copied, hashed, secret)
    now |= {name: each for name, each in before.items() if name not in read}

    _refuse_roles(table, extract, hashed, load.options.codes)
    stored = [*(target.kept if target.rows else ()), *load.suspense.columns]
    _refuse_changes(table, before, now, {name.casefold() for name in stored})
    if secret:
        _refuse_other_secret(target.session, table, secret, others)
    pairs = [pair for pair in (*links.items(), *references) if pair[0].casefold() in read]
    _refuse_mismatches(table, pairs, [*others, *now.values()])
    if now != before and load.attempt.locks is not None:
        write_declarations(load.attempt.ledger, table, now.values())
    return Protection(sensitive, tuple(hashed), secret)


def _all_columns(load: LoadContext, extract: ExtractPlan) -> list[str]:
    return list(dict.fromkeys([*extract.source_types, *load.target.kept]))


def _columns_to_hash(
    load: LoadContext, reading: Reading, extract: ExtractPlan, before: Mapping[str, Declaration]
) -> list[str]:
    """Return those that `hashed` names. A verification that names none hashes what the table's loads did."""
    hashed = _named(load.planner, extract, reading, "hashed", load.options.hashed, _all_columns(load, extract))
    hashed_before = [each.column_name for each in before.values() if each.stored_as == "hashed"]
    if load.verification and not hashed:
        hashed = hashed_before
    still_expected = [name for name in hashed_before if not _is_gone_for_good(load, extract, name)]
    _halt_if_renamed(load.planner, load.target, extract, [*hashed, *still_expected])
    _halt_if_repeated(load.planner, reading, extract, hashed)
    _refuse_clear_copies(load.name, extract, hashed)
    return hashed


def _is_gone_for_good(load: LoadContext, extract: ExtractPlan, name: str) -> bool:
    """Tell whether `gone` names a column, in this load or in an earlier one."""
    vanished = extract.last.vanished if extract.last else {}
    gone_before = [column for column, state in vanished.items() if state == "gone"]
    return find(name, [*load.options.gone, *gone_before]) is not None


def _expected_fingerprints(
    known: Iterable[Declaration], before: Mapping[str, Declaration], links: Iterable[_Link]
) -> dict[str, str | None]:
    """Return the fingerprint of the secret that each column was hashed with, here or in the table that it points to."""
    fingerprints = {(each.table_name, each.column_name.casefold()): each.key_fingerprint for each in known}
    expected = {name: each.key_fingerprint for name, each in before.items()}
    for column, (table, leader) in links:
        expected[column.casefold()] = fingerprints.get((table, leader.casefold()))
    return expected


def _refuse_hashing_twice(planner: Planner, hashed: Iterable[str], copied: Mapping[str, str | None]) -> None:
    for name in hashed:
        if name.casefold() in copied:
            raise ConfigError(
                f"{planner.source.label} has {name!r} as hashes already. Take it out of hashed=.",
                option="hashed",
                value=name,
            )


def _columns_to_mask(
    load: LoadContext, reading: Reading, extract: ExtractPlan, hashed: list[str], links: Mapping[str, tuple[str, str]]
) -> tuple[Sensitive, list[str]]:
    """Return all that is sensitive in this load, and the columns that are to be recorded so for its table."""
    options = load.options
    columns = _all_columns(load, extract)
    sensitive = sensitive_of(load.source, reading, sensitive_at(load.target.session) | options.sensitive | hashed)

    common = declared_for_all()
    own = [name for name in options.sensitive if not isinstance(name, Anywhere) and name not in common]
    made = [name for given in options.lasting.values() if isinstance(given, dict) for name in given]
    behind = [name for name in own if not find(name, [*columns, *made]) and is_behind(name, reading)]
    named = _named(load.planner, extract, reading, "sensitive", own, [*columns, *made, *behind])

    followers = _followers(load, extract, links, Sensitive(sensitive.names))
    sensitive |= followers
    return sensitive, [*(name for name in columns if name.casefold() in sensitive.names), *named, *followers]


def _followers(
    load: LoadContext, extract: ExtractPlan, links: Mapping[str, tuple[str, str]], sensitive: Sensitive
) -> list[str]:
    """Return the columns that hold, or give away, the values of a sensitive one."""
    leaders = {column: (leader,) for column, (_, leader) in links.items()} | load.planner.made_from
    leaders |= {new: (old,) for old, new in load.options.rename.items()}
    leaders |= {copy: (original,) for copy, original in extract.copies.items()}
    return [column for column, read in leaders.items() if any(name in sensitive for name in read)]


def _declarations(
    table: str, masked: Iterable[str], copied: Mapping[str, str | None], hashed: Iterable[str], secret: Secret | None
) -> dict[str, Declaration]:
    """Return what `dw_sensitive` is to say of each column, by its name in lower case."""
    found = {name.casefold(): Declaration(table, name) for name in masked}
    found |= {name: Declaration(table, name, "copied hash", fingerprint) for name, fingerprint in copied.items()}
    if secret:
        found |= {name.casefold(): Declaration(table, name, "hashed", secret.fingerprint) for name in hashed}
    return found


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
    """Return the columns that an option names.

    A name is not checked against a source that has sent nothing, or only keys: it shows too few to tell a typo.
    """
    is_bare = planner.options.capture and not reading.remote and len(extract.source_types) <= len(extract.key)
    if is_bare or not planner.source.is_whole:
        return [find(name, columns) or name for name in given]
    return [resolve(name, columns, option, planner.source.label) for name in given]


def _halt_if_renamed(planner: Planner, target: Target, extract: ExtractPlan, hashed: list[str]) -> None:
    """Halt if a hashed column has gone and a new one has come, which may have its values in the clear.

    The error does not name the new columns, since a file that has lost its header has values for names.
    """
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


def _halt_if_sensitive_renamed(load: LoadContext, extract: ExtractPlan, sensitive: Sensitive) -> None:
    """Halt if a sensitive column has gone and a new one has come, which may have its values unmasked."""
    can_rename = "rename" in load.options.accepted()
    if load.position is None or not can_rename or load.planner.capabilities.is_partial:
        return
    had = [*load.position.state.columns, *load.position.state.vanished]
    lacked = [name for name in had if name in sensitive and not find(name, extract.source_types)]
    gone = [name for name in lacked if not _is_gone_for_good(load, extract, name)]
    new = [name for name in extract.source_types if not find(name, [*had, *load.target.kept]) and name not in sensitive]
    if gone and new:
        raise HaltError(
            f"{load.name} was not changed: {load.source.label} lacks the sensitive column {gone[0]!r} and has "
            f"{plural(len(new), 'new column')}, which may hold its values unmasked. If it was renamed, set "
            f"rename={{'NEW NAME': {gone[0]!r}}}. If it is gone for good, set gone={gone[0]!r}.",
            option=("rename", "gone"),
            value=gone[0],
        )


def _halt_if_repeated(planner: Planner, reading: Reading, extract: ExtractPlan, hashed: list[str]) -> None:
    """Halt if a file has a hashed column's values in another too, which would not be hashed.

    A second column of one name is read as name_2. A nested field may also be in the JSON text of a list or an object.
    """
    if not hashed or reading.staged is None:
        return
    clear = [other for other in extract.source_types if not find(other, hashed)]
    for name in hashed:
        holders = [
            extract.names.get(own) for own in columns_holding(reading.staged, [planner.options.source_name(name)])
        ]
        twins = [other for other in clear if overlap(name, other) or other in holders]
        second = find(f"{name}_2", clear) if isinstance(planner.source, File) else None
        if twin := second or next(iter(twins), None):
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
    """Return the columns that a screen looks for in a table of the warehouse."""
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
    """Refuse to start or stop hashing a stored column, or to change its secret.

    Every stored value would differ from the one read, and every key would seem to be new.
    """
    for name in sorted(stored & now.keys()):
        was = before.get(name, Declaration(table, name))
        column = now[name].column_name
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
    """Refuse a column that is hashed otherwise than the one it points to, since no value would match."""
    keys = {(each.table_name, each.column_name.casefold()): each.key_fingerprint for each in known}
    for column, (other, leader) in links:
        ours = keys.get((table, column.casefold()))
        theirs = keys.get((other, leader.casefold()))
        if ours == theirs:
            continue
        if ours and theirs:
            problem = "hashed with another secret. Use one secret."
        elif theirs:
            problem = "hashed. Add it to hashed=."
        else:
            problem = "not hashed. Take it out of hashed=."
        raise ConfigError(
            f"{table}.{column} would match nothing in {other}.{leader}, which is {problem}", option="hashed"
        )
