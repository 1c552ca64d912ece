"""Several files as one table: those of a pattern, of a list, or of a zip archive."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import DataError
from dwtools.core.names import find, plural
from dwtools.dialects import Workspace
from dwtools.tables.conversion.text import matches
from dwtools.tables.files.column_changes import ColumnsSoFar, stored_names
from dwtools.tables.files.documents.objects import NoRecordsError
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import FILE, Staged
from dwtools.tables.union import union

_RECORDS = "records"


def stage_together(
    workspace: Workspace, label: str, files: Iterable[Callable[[], Staged]], known: KnownFields
) -> Staged:
    """Stage each file, and return all their rows. Types are then inferred from all, as if they were one file."""
    seen: list[Staged] = []
    columns = ColumnsSoFar(label, known)

    def pieces() -> Iterator[Staged]:
        for stage in files:
            try:
                staged = stage()
            except NoRecordsError:  # an empty list among others
                continue
            staged = staged.only(dict(zip(staged.names, stored_names(staged.names, known), strict=True)))
            if seen and _family(staged) != _family(seen[0]):
                raise DataError(f"{seen[0].label} and {staged.label} are of different formats, so {label} is no table.")
            columns.add(staged.label, staged.names, are_records=_family(staged) == _RECORDS)
            seen.append(staged)
            yield _with_file(staged)

    staged = union(workspace, label, pieces())
    if staged is None:
        raise NoRecordsError(label)
    if len({each.spelling.delimiter for each in seen}) > 1 and not staged.spelling.given.decimal:
        _refuse_ambiguous_numbers(staged)
    facts = {"format": seen[0].facts.get("format", ""), "files": plural(len(seen), "file")}
    if left_out := [f"{each.facts['not data']} in {each.label}" for each in seen if "not data" in each.facts]:
        facts["not data"] = "; ".join(left_out[:3]) + (", and more" if len(left_out) > 3 else "")
    if lacked := [name for name in staged.names if not all(find(name, each.names) for each in seen)]:
        facts["NULL in some files"] = plural(len(lacked), "column")
    unsent = [name for name in lacked if find(name, known.earlier) and not _has_values(staged, name)]
    return replace(staged.only({name: name for name in staged.names if name not in unsent}), facts=facts)


def _has_values(staged: Staged, name: str) -> bool:
    return staged.workspace.any(staged.raw.table, staged.text(staged.names.index(name)).is_not(None))


def _family(staged: Staged) -> str:
    format = staged.facts.get("format", "")
    return _RECORDS if format in ("JSON", "JSON Lines", "XML") else format


def _refuse_ambiguous_numbers(staged: Staged) -> None:
    """Refuse a number such as 1.234, since a file with another separator does not show what its mark means."""
    tests = (matches(staged.text(i), r"\s*[-+(]?[1-9]\d{0,2}[.,]\d{3}[-)]?\s*") for i in range(len(staged.names)))
    if staged.workspace.any(staged.raw.table, sa.or_(*tests)):
        raise DataError(
            f"The files of {staged.label} have different separators, and a number such as 1.234 that could mean two "
            "things. If all have one decimal mark, set decimal=. If not, load them one by one.",
            option="decimal",
        )


def _with_file(staged: Staged) -> Staged:
    table = staged.raw.table
    if FILE in table.c:
        return staged
    named = staged.workspace.view(sa.select(table, sa.literal(staged.label).label(FILE)))
    return replace(staged, raw=replace(staged.raw, table=named))
