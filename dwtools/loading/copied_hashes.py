"""Which of a source's columns another load has hashed already."""

from collections.abc import Iterable, Mapping

from dwtools.core.names import find
from dwtools.dialects import TableName
from dwtools.hashing.copies import declared_in, tally
from dwtools.tables.table import Reading


def hashed_at_source(
    reading: Reading, asked: Iterable[str], expected: Mapping[str, str | None]
) -> dict[str, str | None]:
    """Return the columns that are hashes already, in lower case, each with the fingerprint of its secret.

    A loaded table has them on record. Elsewhere the values decide, of the columns that have a hashed one's name and, in
    a query or a view, of those that are `asked` to be hashed or `expected` to have a fingerprint.
    """
    if not reading.remote:
        return {}
    session, relation = reading.remote
    columns = {name.casefold() for name in reading.names}
    found = declared_in(session)
    own = [each for each in found if each.table_name == str(relation)]
    hashes = {each.column_name.casefold(): each.key_fingerprint for each in own or found if each.stored_as != "clear"}
    if own or not hashes:
        return {name: fingerprint for name, fingerprint in hashes.items() if name in columns}
    fingerprints = [each.key_fingerprint for each in found if each.stored_as == "hashed"]
    usual = next(iter(fingerprints or hashes.values()))
    return _by_values(reading, hashes, usual, {name.casefold() for name in asked}, expected)


def _by_values(
    reading: Reading,
    hashes: Mapping[str, str | None],
    usual: str | None,
    asked: set[str],
    expected: Mapping[str, str | None],
) -> dict[str, str | None]:
    """Return the columns whose values are hashes. `hashes` are the database's hashed columns, in any table."""
    assert reading.remote
    session, relation = reading.remote
    columns = {column.name.casefold(): column for column in reading.columns}
    if isinstance(relation, TableName) and find(relation.name, session.tables(relation.schema, views=False)):
        suspects = hashes.keys() - asked
    else:
        suspects = {*hashes, *asked, *(name for name, fingerprint in expected.items() if fingerprint)}
    names = sorted(suspects & columns.keys())
    rows = session.clause(relation, reading.columns)
    counts = tally(session, rows, ((rows.c[columns[name].name], columns[name].type) for name in names))
    copied = {}
    for name, (values, hashed) in zip(names, counts, strict=True):
        if hashed and (hashed == values or name in asked):
            copied[name] = hashes.get(name, usual)
        elif not values and name not in asked and (fingerprint := expected.get(name, hashes.get(name))):
            copied[name] = fingerprint
    return copied
