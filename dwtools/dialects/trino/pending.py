"""A table's changes within an open transaction: the table as it will be, and the one statement that makes it so.

Each edit is a query over the state before it. A state has the table's columns as they are by then, and some marks.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from dwtools.dialects.sql import quote

# The marks of a row in a state.
_STORED = '"dw$stored"'  # it was in the table before the transaction
_ALIVE = '"dw$alive"'  # no edit has deleted it
_TOUCHED = '"dw$touched"'  # an edit has inserted, updated or deleted it
_HIT = '"dw$hit"'  # the latest edit found it
_ZEROS = {
    "bigint": "0",
    "integer": "0",
    "decimal": "0",
    "boolean": "FALSE",
    "varchar": "''",
    "varbinary": "X''",
    "date": "DATE '2000-01-01'",
}


@dataclass(frozen=True)
class Insert:
    """An insert of a query's rows. Column names are in lower case, here and in `Alter`."""

    source: str  # a query
    names: tuple[str, ...]


@dataclass(frozen=True)
class Alter:
    """An update, or without `values` a delete. With a `source`, its SQL calls the two rows `stored` and `given`."""

    values: Mapping[str, str] | None
    condition: str
    reads: tuple[str, ...]  # the table's columns in the condition
    source: str | None = None


@dataclass(frozen=True)
class Pending:
    table: str  # in full, and quoted
    types: Mapping[str, str]  # of its columns, as Trino spells them
    is_new: bool = False
    edits: tuple[Insert | Alter, ...] = ()
    written: int = 0  # how many rows the statement will write: those inserted, and those updated

    def then(self, edit: Insert | Alter, written: int) -> "Pending":
        return replace(self, edits=(*self.edits, edit), written=written)

    def equal(self, name: str) -> str:
        """Return the test that the stored and the given row have one value, which is not NULL."""
        given = self._cast(f"given.{quote(name)}", name)
        return f"{self._comparable(f'stored.{quote(name)}', name)} = {self._comparable(given, name)}"

    def as_it_will_be(self) -> str:
        """Return a query for the table's rows after the edits."""
        return f"SELECT {_listed(self.types)} FROM ({self._state(self.edits)}) WHERE {_ALIVE}"

    def outcome(self) -> str:
        """Return the same query as `as_it_will_be`, but starting from the table or query `dw_before`."""
        return replace(self, table="dw_before").as_it_will_be()

    def tally(self, edit: Alter) -> str:
        """Return a query for how many rows an edit would find, and for `written` after it."""
        if not self.edits and not self.is_new and not edit.source:
            return f"SELECT count(*), {'count(*)' if edit.values else 0} FROM {self.table} WHERE {edit.condition}"
        counts = f"count_if({_HIT}), count_if({_ALIVE} AND {_TOUCHED})"
        return f"SELECT {counts} FROM ({self._state((*self.edits, edit))})"

    def statement(self) -> str:
        """Return the one statement that makes all the edits: the simplest that can."""
        if self.is_new:
            return f"CREATE TABLE {self.table} AS {self.as_it_will_be()}"
        inserts = [edit for edit in self.edits if isinstance(edit, Insert)]
        if len(inserts) == len(self.edits):
            return f"INSERT INTO {self.table} ({_listed(self.types)}) {' UNION ALL '.join(map(self._given, inserts))}"
        first, *others = self.edits
        if others or isinstance(first, Insert) or first.source:
            return self._merge()
        if first.values is None:
            return f"DELETE FROM {self.table} WHERE {first.condition}"
        values = ", ".join(f"{quote(name)} = {self._cast(value, name)}" for name, value in first.values.items())
        return f"UPDATE {self.table} SET {values} WHERE {first.condition}"

    def _merge(self) -> str:
        """Return a MERGE for any mix of edits.

        Iceberg's rows have no number, but those alike in every column that a condition reads share one fate.
        """
        alters = [edit for edit in self.edits if isinstance(edit, Alter)]
        deciding = [name for name in self.types if any(name in edit.reads for edit in alters)]
        on = " AND ".join([f"fate.{_STORED}", *map(self._same_as_before, deciding)])
        values = {name: f"fate.{quote(name)}" for edit in alters for name in edit.values or ()}
        for name in _partly_updated(alters):
            values[name] = f"IF(fate.{_is_set(name)}, {values[name]}, stored.{quote(name)})"
        changed = ", ".join(f"{quote(name)} = {value}" for name, value in values.items())
        new = ", ".join(f"fate.{quote(name)}" for name in self.types)
        return (
            f"MERGE INTO {self.table} AS stored USING (SELECT * FROM ({self._state(self.edits, deciding)}) "
            f"WHERE {_TOUCHED} AND ({_STORED} OR {_ALIVE})) AS fate ON {on} "
            f"WHEN MATCHED AND NOT fate.{_ALIVE} THEN DELETE "
            f"{f'WHEN MATCHED THEN UPDATE SET {changed} ' if changed else ''}"
            f"WHEN NOT MATCHED AND NOT fate.{_STORED} THEN INSERT ({_listed(self.types)}) VALUES ({new})"
        )

    def _state(self, edits: tuple[Insert | Alter, ...], deciding: list[str] | None = None) -> str:
        """Return a query for the rows after some edits, with their marks.

        With `deciding`, one row stands for all the stored rows that are alike in those columns.
        """
        known = list(self.types) if deciding is None else deciding
        is_set = [_is_set(name) for name in ([] if deciding is None else _partly_updated(edits))]
        own = {quote(n): quote(n) if n in known and not self.is_new else self._cast("NULL", n) for n in self.types}
        marks = {_before(name): quote(name) for name in deciding or ()} | dict.fromkeys(is_set, "FALSE")
        first = own | marks | {_STORED: "TRUE", _ALIVE: "TRUE", _TOUCHED: "FALSE", _HIT: "FALSE"}
        rows = self.table
        if deciding is not None:
            rows = f"(SELECT DISTINCT {_listed(deciding) or '1'} FROM {rows})"
        state = f"SELECT {_named(first)} {'WHERE FALSE' if self.is_new else f'FROM {rows}'}"
        for edit in edits:
            if isinstance(edit, Insert):
                new = {name: name for name in own} | marks | {_STORED: "FALSE", _ALIVE: "TRUE", _TOUCHED: "TRUE"}
                state += f" UNION ALL SELECT {', '.join(new.values())}, FALSE FROM ({self._given(edit)})"
            else:
                state = self._altered(state, list(first), edit)
        return state

    def _altered(self, state: str, names: list[str], edit: Alter) -> str:
        """Return a query for a state after one more update or delete."""
        hit = f"coalesce(stored.{_ALIVE} AND ({edit.condition}), FALSE)"
        rows = f"({state}) AS stored"
        if edit.source:
            rows += f" LEFT JOIN (SELECT DISTINCT *, TRUE AS {_HIT} FROM ({edit.source})) AS given ON {edit.condition}"
            hit = f"(stored.{_ALIVE} AND given.{_HIT} IS NOT NULL)"
        after = {name: f"stored.{name}" for name in names} | {_TOUCHED: f"stored.{_TOUCHED} OR {hit}", _HIT: hit}
        if edit.values is None:
            after[_ALIVE] = f"stored.{_ALIVE} AND NOT {hit}"
        for name, value in (edit.values or {}).items():
            after[quote(name)] = f"IF({hit}, {self._cast(value, name)}, stored.{quote(name)})"
            if _is_set(name) in after:
                after[_is_set(name)] += f" OR {hit}"
        return f"SELECT {_named(after)} FROM {rows}"

    def _given(self, edit: Insert) -> str:
        values = {quote(n): self._cast(quote(n) if n in edit.names else "NULL", n) for n in self.types}
        return f"SELECT {_named(values)} FROM ({edit.source})"

    def _cast(self, value: str, name: str) -> str:
        return f"CAST({value} AS {self.types[name]})"

    def _comparable(self, value: str, name: str) -> str:
        """Return a value in a form for `=`. As text, NaN equals itself. Adding zero makes -0 equal 0."""
        return f"CAST({value} + DOUBLE '0' AS varchar)" if self.types[name] in ("real", "double") else value

    def _same_as_before(self, name: str) -> str:
        """Return the test that a stored value is the one that its fate was worked out from.

        Trino cannot hash IS NOT DISTINCT FROM, so NULL is matched by two equalities.
        """
        sides = [self._comparable(side, name) for side in (f"stored.{quote(name)}", f"fate.{_before(name)}")]
        zero = _ZEROS.get(self.types[name].partition("(")[0])
        filled = [f"coalesce({side}, {zero})" if zero else f"coalesce(CAST({side} AS varchar), '')" for side in sides]
        return f"{' = '.join(filled)} AND {' = '.join(f'({side} IS NULL)' for side in sides)}"


def _partly_updated(edits: Iterable[Insert | Alter]) -> list[str]:
    """Return the columns that some updates set and others do not.

    Only these get a mark for whether they were set, since Trino compiles only so much of a MERGE.
    """
    updates = [edit.values for edit in edits if isinstance(edit, Alter) and edit.values]
    return sorted({name for own in updates for name in own if not all(name in other for other in updates)})


def _before(name: str) -> str:
    return quote(f"dw$before${name}")


def _is_set(name: str) -> str:
    return quote(f"dw$set${name}")


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def _named(values: Mapping[str, str]) -> str:
    return ", ".join(f"{value} AS {name}" for name, value in values.items())
