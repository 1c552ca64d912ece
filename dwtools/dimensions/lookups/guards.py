"""Stopping a load that would take facts away from the history that they point to."""

from collections.abc import Sequence

from dwtools.core.errors import HaltError, OwnershipError
from dwtools.ledger.dimensions import Dimension, read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import Reference
from dwtools.loading.target import Target
from dwtools.tables.database import locate, table_name

_WITHOUT_PAST = ("type0", "type1", "passive")


def has_history(dimension: Dimension) -> bool:
    """Return whether a dimension keeps past values, which its source may not be able to give again."""
    types = dimension.design.get("types", {})
    return any(types.get(column) not in _WITHOUT_PAST for column in dimension.design.get("columns", ()))


def refuse_moved_lookup(ledger: Ledger, reference: Reference, new: str) -> None:
    """Stop a load whose lookup names another dimension than the one that its stored keys point to."""
    old = reference.dimension
    dimension = read_dimension(ledger, old)
    found = f"{reference.table_name} was not changed: its {reference.column_name} points to {old}, not to {new}."
    move = f"To re-key its rows to {new} on purpose, load it once with adopt=True."
    if not has_history(dimension):
        raise OwnershipError(f"{found} {move}", option="adopt")
    if dimension.is_copy:
        raise HaltError(
            f"{found} If their original is being renamed, first give that the option renamed_from, so that it keeps "
            f"its history, and replicate it. {move}",
            option="adopt",
        )
    raise HaltError(
        f"{found} To rename the dimension and keep its history, drop the table {new}, give that dimension the option "
        f"renamed_from with the value {old}, and run again. Put back any files that {new} took from a drop folder. "
        f"{move}",
        option="adopt",
    )


def refuse_new_history(ledger: Ledger, name: str, references: Sequence[Reference], cause: str) -> None:
    """Stop a load that starts a dimension's history afresh, if some table has keys to the history that is lost."""
    session = ledger.session
    for reference in references:
        table = Target.open(session, *locate(session, table_name(reference.table_name)))
        if reference.column_name in table.columns and table.has_values(reference.column_name):
            raise HaltError(
                f"{name} was not changed: {cause}, and {table.name} points to its old versions. Restore it from a "
                "backup. To give up that history and re-key the facts, load it once with adopt=True.",
                option="adopt",
            )
