"""Columns that only some of a table's files have."""

from collections.abc import Sequence

from dwtools.core.errors import DataError, HaltError
from dwtools.core.names import find, plural
from dwtools.tables.known_fields import KnownFields


def stored_names(names: Sequence[str], known: KnownFields) -> list[str]:
    """Return one file's names as a load stores them, so that a renamed column stays one column."""
    new = {find(old, names): name for old, name in known.renamed.items() if not find(name, names)}
    return [new.get(name, name) for name in names]


class ColumnsSoFar:
    """The columns of a table's files, which are added in order."""

    def __init__(self, label: str, known: KnownFields) -> None:
        self._label = label
        self._known = known
        self._first_in: dict[str, tuple[str, str]] = {}  # by a name in lower case: its spelling, and its first file

    def add(self, file: str, names: Sequence[str], are_records: bool = False) -> None:
        """Refuse a file that is of another table than the earlier ones or, in a load, may have a renamed column.

        Records name only the fields that they have, so among them only a hashed or sensitive one is missed.
        """
        own = {name.lower(): (name, file) for name in names}
        lacked = dict(found for folded, found in self._first_in.items() if folded not in own)
        new = [name for name in names if name.lower() not in self._first_in]
        if self._first_in:
            self._check(file, lacked, new, are_records)
        self._first_in = own | self._first_in

    def _check(self, file: str, lacked: dict[str, str], new: list[str], are_records: bool) -> None:
        known = self._known
        _, first = next(iter(self._first_in.values()))
        if len(lacked) == len(self._first_in):
            raise DataError(f"{first} and {file} have no column in common, so {self._label} is not one table.")
        for name in known.key:
            if find(name, [*lacked, *new]):
                raise DataError(f"Only one of {first} and {file} has the key {name!r}. Correct the other.")
        if known.may_vanish is None or not new:
            return
        for name, earlier in lacked.items():
            if not find(name, known.may_vanish) and (not are_records or find(name, known.protected)):
                raise HaltError(
                    f"{file} lacks the column {name!r} of {earlier}, and has {plural(len(new), 'new column')}. If it "
                    f"was renamed, set rename={{'NEW NAME': {name!r}}}. If it is gone for good, set gone={name!r}.",
                    option=("rename", "gone"),
                )
