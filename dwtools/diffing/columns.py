"""Which columns a diff compares, under what names, and which of them are its key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, resolve
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import UNKNOWN
from dwtools.diffing.options import DiffOptions
from dwtools.diffing.result import SchemaDiff
from dwtools.hashing.rows import HASH
from dwtools.tables import Table
from dwtools.tables.sensitive import refuse_unknown, sensitive_of
from dwtools.tables.table import Reading, check_names

NameMap = Mapping[str, str]  # one side's own column names to those that the diff uses


@dataclass(frozen=True)
class DiffColumns:
    """The columns of a diff, by the names that it uses, which are the old side's."""

    names: Sequence[NameMap]  # of the old side, and of the new
    key: list[str]
    others: list[str]  # that are compared
    one_sided: list[SchemaDiff]  # that would be compared, if both sides had them
    sensitive: Sensitive

    def is_compared(self, name: str) -> bool:
        return name in self.key or name in self.others

    def left_out(self) -> list[str]:
        """Return the columns that both sides have, but that the options keep from being compared."""
        old, new = self.names
        shared = [name for name in old.values() if name in new.values() and not is_ours(name)]
        return [name for name in shared if not self.is_compared(name)]


def choose_columns(tables: Sequence[Table], readings: Sequence[Reading], options: DiffOptions) -> DiffColumns:
    """Pair the two sides' columns, and choose the key and those to compare."""
    names = _shared_names(tables, readings, options)
    sensitive = _sensitive(tables, readings, names, options)
    key = _usual_key(readings, names) if options.key is None else _on_both_sides(tables, names, options.key, "key")
    wanted = [name for name in _wanted(tables, names, options) if name not in key]
    others = [name for name in wanted if all(name in side.values() for side in names)]
    if not key and not others:
        raise ConfigError(
            f"{tables[0].label} and {tables[1].label} share no column to compare. Pair them with rename=.",
            option="rename",
        )
    if not key and options.tolerance != {}:
        raise ConfigError(
            "A tolerance needs a key, to tell which rows should be close. Name one with key=.", option="key"
        )
    old_types = _declared_types(readings[0], names[0])
    new_types = _declared_types(readings[1], names[1])
    one_sided = [SchemaDiff(name, old_types.get(name), new_types.get(name)) for name in wanted if name not in others]
    return DiffColumns(names, key, others, one_sided, sensitive)


def _shared_names(tables: Sequence[Table], readings: Sequence[Reading], options: DiffOptions) -> list[NameMap]:
    """Return each side's map of names. A new column is paired by `rename`, or else by its name in any letter case."""
    for table, reading in zip(tables, readings, strict=True):
        check_names(table.label, reading.names)
    old = readings[0].names
    new = readings[1].names
    renamed = {
        resolve(after, new, "rename", tables[1].label): resolve(before, old, "rename", tables[0].label)
        for before, after in options.rename.items()
    }
    free = [name for name in old if name not in renamed.values()]
    taken = {name.lower() for name in renamed.values()}
    mapped = {}
    for name in new:
        if paired := renamed.get(name) or find(name, free):
            mapped[name] = paired
        else:
            mapped[name] = f"{name} (new)" if name.lower() in taken else name
    return [{name: name for name in old}, mapped]


def _sensitive(
    tables: Sequence[Table], readings: Sequence[Reading], names: Sequence[NameMap], options: DiffOptions
) -> Sensitive:
    """Return the columns to mask. One that is renamed is sensitive if it is so under either name."""
    columns = list({name.casefold(): name for side in names for name in side}.values())
    refuse_unknown(options.sensitive, readings, columns, "The diff")
    found = Sensitive()
    for table, reading in zip(tables, readings, strict=True):
        found |= sensitive_of(table, reading, options.sensitive)
    return found | [shared for side in names for own, shared in side.items() if own in found]


def _usual_key(readings: Sequence[Reading], names: Sequence[NameMap]) -> list[str]:
    """Return the old side's own key, or else the new side's, if both sides have all its columns."""
    shared = set(names[0].values()) & set(names[1].values())
    for side, reading in zip(names, readings, strict=True):
        key = [side[name] for name in reading.usual_key]
        if key and shared.issuperset(key):
            return key
    return []


def _on_both_sides(tables: Sequence[Table], names: Sequence[NameMap], given: Sequence[str], option: str) -> list[str]:
    """Return the columns that an option names. Refuse one that either side lacks."""
    in_old = [resolve(name, list(names[0].values()), option, tables[0].label) for name in given]
    in_both = [resolve(name, list(names[1].values()), option, tables[1].label) for name in in_old]
    return list(dict.fromkeys(in_both))


def _wanted(tables: Sequence[Table], names: Sequence[NameMap], options: DiffOptions) -> list[str]:
    """Return the columns that `columns` names, or else those of either side, less any that `exclude` names.

    Those that dwtools added are left out unless they are named, but for the hash, which stands for a row's values.
    """
    old = list(names[0].values())
    new = list(names[1].values())
    either = dict.fromkeys([*old, *new])
    excluded = {resolve(name, either, "exclude", "The diff") for name in options.exclude}
    if options.columns is not None:
        wanted = _on_both_sides(tables, names, options.columns, "columns")
    else:
        wanted = [name for name in either if not is_ours(name)]
        wanted += [name for name in old if name.lower() == HASH and name in new]
    return [name for name in wanted if name not in excluded]


def _declared_types(reading: Reading, names: NameMap) -> dict[str, str]:
    return {names[column.name]: "text" if column.type == UNKNOWN else str(column.type) for column in reading.columns}
