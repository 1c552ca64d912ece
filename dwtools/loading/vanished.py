"""Stored columns that their source has stopped sending, and whose values are therefore stale."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from dwtools.core.errors import HaltError
from dwtools.core.names import find, is_ours
from dwtools.core.notes import Note, attention_note
from dwtools.core.text import ONCE_WITH
from dwtools.ledger import old_messages
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import Position, Staleness
from dwtools.loading.options import LoadOptions


@dataclass(frozen=True)
class SourceColumns:
    """The columns that a table's source has ever filled, spelled as the table has them."""

    filled: list[str] = field(default_factory=list)
    vanished: dict[str, Staleness] = field(default_factory=dict)
    unmissed: list[str] = field(default_factory=list)  # vanished, but no row has changed or been held since


def read_source_columns(ledger: Ledger, table: str, position: Position | None) -> SourceColumns:
    """Return what the table's last load recorded of its source's columns."""
    if position is None:
        return SourceColumns()
    state = position.state
    if state.filled is not None:
        return SourceColumns(state.filled, state.vanished, state.unmissed)
    return SourceColumns([*state.columns, *old_messages.vanished_columns(ledger, table)])


def track_source_columns(
    before: SourceColumns,
    stored: Collection[str],
    sent: Collection[str],
    gone: Iterable[str],
    refilled: Collection[str],
) -> SourceColumns:
    """Return the record after a load whose source `sent` these columns.

    A column that has come back is fixed if it is among those that the load has `refilled` in all rows.
    """
    filled = [name for name in before.filled if name in stored]
    declared_gone = list(gone)
    vanished: dict[str, Staleness] = {}
    for name in filled:
        if is_ours(name):
            continue
        was = before.vanished.get(name)
        is_explained = was == "gone" or find(name, declared_gone) is not None
        if name not in sent:
            vanished[name] = "gone" if is_explained else "missing"
        elif was and not is_explained and name not in refilled:
            vanished[name] = "incomplete"
    return SourceColumns(list(dict.fromkeys([*filled, *sent])), vanished)


def with_unmissed(before: SourceColumns, after: SourceColumns, changes_rows: bool) -> SourceColumns:
    """Add the vanished columns that no load has needed yet. Reading all rows again fixes even a dimension then."""
    if changes_rows:
        return after
    unmissed = [name for name in after.vanished if name in before.unmissed or name not in before.vanished]
    return replace(after, unmissed=unmissed)


def vanished_notes(vanished: Mapping[str, Staleness], source: str, options: LoadOptions) -> list[Note]:
    """Return a note that needs attention for each column that nobody has dealt with."""
    notes = []
    for name, state in vanished.items():
        if state == "missing":
            found = f"{source} has no column {name!r} any more, so the table's values there are stale."
            notes.append(attention_note(f"{found} {_next_step(name, options)}"))
        elif state == "incomplete":
            notes.append(
                attention_note(
                    f"Column {name!r} is back in {source}, but some rows were loaded without it, and may be stale "
                    f"there. Correct or accept them, and then load {ONCE_WITH} gone={name!r}."
                )
            )
    return notes


def renaming_halt(table: str, source: str, lacked: str, options: LoadOptions) -> HaltError:
    """Return the halt of a dimension whose source has gained a column, and lacks another.

    If the two are one column, the load would write versions that pair its old value with its new one, for good.
    """
    return HaltError(
        f"{table} was not changed: {source} has lost the column {lacked!r} and gained another, and a guess "
        f"could make its history false. {_next_step(lacked, options)}",
        option=("rename", "gone"),
    )


def _next_step(name: str, options: LoadOptions) -> str:
    if_gone = f"If it is gone for good, set gone={name!r}."
    if find(name, options.gone):
        if_gone = (
            "It was declared gone before this happened. If it is gone for good, correct any held rows, which would be "
            "released, and then load once with full=True."
        )
    if "rename" not in options.accepted():
        return if_gone
    return f"If it was renamed, set rename={{'NEW NAME': {name!r}}}. {if_gone}"
