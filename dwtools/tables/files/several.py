"""Several files as one table: those of a pattern, of a list, or of a zip archive."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import DataError, HaltError
from dwtools.core.names import find, plural
from dwtools.dialects import Workspace
from dwtools.tables.files.documents.objects import NoRecordsError
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import FILE, Staged
from dwtools.tables.table import check_names
from dwtools.tables.union import union

_RECORD_FORMATS = ("JSON", "JSON Lines", "XML")  # whose files name only the fields that their records have


def stage_together(
    workspace: Workspace, label: str, files: Iterable[Callable[[], Staged]], known: KnownFields
) -> Staged:
    """Stage each file, and return all their rows. Types are then inferred from all, as if they were one file."""
    seen: list[Staged] = []

    def pieces() -> Iterator[Staged]:
        for stage in files:
            try:
                staged = _renamed(stage(), known)
            except NoRecordsError:  # an empty list among others
                continue
            check_names(staged.label, staged.names)
            if seen:
                _check_alike(label, seen[-1], staged, known)
            seen.append(staged)
            yield _with_file(staged)

    staged = union(workspace, label, pieces())
    if staged is None:
        raise NoRecordsError(label)
    facts = {"format": seen[0].facts.get("format", ""), "files": plural(len(seen), "file")}
    if left_out := [f"{each.facts['not data']} in {each.label}" for each in seen if "not data" in each.facts]:
        facts["not data"] = "; ".join(left_out[:3]) + (", and more" if len(left_out) > 3 else "")
    if lacked := [name for name in staged.names if not all(find(name, each.names) for each in seen)]:
        facts["NULL in some files"] = plural(len(lacked), "column")
    unsent = [name for name in lacked if find(name, known.earlier) and not _has_values(staged, name)]
    return replace(staged.only({name: name for name in staged.names if name not in unsent}), facts=facts)


def _has_values(staged: Staged, name: str) -> bool:
    return staged.workspace.any(staged.raw.table, staged.text(staged.names.index(name)).is_not(None))


def _renamed(staged: Staged, known: KnownFields) -> Staged:
    """Return a file under the names that a load stores, so that a renamed column stays one column."""
    new = {find(old, staged.names): name for old, name in known.renamed.items() if not find(name, staged.names)}
    return staged.only({name: new.get(name, name) for name in staged.names})


def _with_file(staged: Staged) -> Staged:
    table = staged.raw.table
    if FILE in table.c:
        return staged
    named = staged.workspace.view(sa.select(table, sa.literal(staged.label).label(FILE)))
    return replace(staged, raw=replace(staged.raw, table=named))


def _check_alike(label: str, before: Staged, file: Staged, known: KnownFields) -> None:
    """Refuse a file that is of another table than the one before it or, in a load, may have a renamed column."""
    format = file.facts.get("format")
    are_records = format in _RECORD_FORMATS and before.facts.get("format") in _RECORD_FORMATS
    if not are_records and format != before.facts.get("format"):
        raise DataError(f"{before.label} and {file.label} are of different formats, so {label} is not one table.")
    lacked = [name for name in before.names if not find(name, file.names)]
    new = [name for name in file.names if not find(name, before.names)]
    if len(lacked) == len(before.names):
        raise DataError(f"{before.label} and {file.label} have no column in common, so {label} is not one table.")
    for name in known.key:
        if find(name, [*lacked, *new]):
            raise DataError(f"Only one of {before.label} and {file.label} has the key {name!r}. Correct the other.")
    unexplained = [name for name in lacked if known.may_vanish is not None and not find(name, known.may_vanish)]
    if unexplained and new and not are_records:
        raise HaltError(
            f"{file.label} lacks the column {unexplained[0]!r} of {before.label}, and has "
            f"{plural(len(new), 'new column')}. If it was renamed, set rename={{'NEW NAME': {unexplained[0]!r}}}. "
            f"If it is gone for good, set gone={unexplained[0]!r}.",
            option=("rename", "gone"),
        )
