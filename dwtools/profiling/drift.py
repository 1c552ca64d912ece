"""How a table has changed between two profiles."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result

_ROWS = 0.2  # a greater change in the number of rows is drift
_SHARE = 0.05  # and so is a greater change in a share of them

_Column = Mapping[str, Any]  # a column's profile, as `to_dict` gives it


@dataclass(frozen=True)
class Shift:
    column: str | None
    text: str  # holds no values
    values: str = ""


@dataclass(frozen=True, repr=False)
class Drift(Result):
    template = "drift"

    old: str
    new: str
    shifts: tuple[Shift, ...]

    @property
    def ok(self) -> bool:
        return not self.shifts

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"ok": self.ok}

    def __str__(self) -> str:
        return f"{self.old} to {self.new}: {plural(len(self.shifts), 'sign')} of drift"


def drift(old: Mapping[str, Any], new: Mapping[str, Any]) -> Drift:
    """Return the drift between two profiles, each as its `to_dict` gives it."""
    shifts = []
    if abs(new["rows"] - old["rows"]) > old["rows"] * _ROWS:
        shifts.append(Shift(None, f"Rows went from {old['rows']:,} to {new['rows']:,}."))
    if new["duplicate_rows"] and not old["duplicate_rows"]:
        shifts.append(Shift(None, f"There are now {plural(new['duplicate_rows'], 'duplicate row')}."))
    before = {name.lower(): column for name, column in old["columns"].items()}
    after = {name.lower(): column for name, column in new["columns"].items()}
    for name in dict.fromkeys([*before, *after]):
        if name not in before:
            shifts.append(Shift(after[name]["name"], "is new."))
        elif name not in after:
            shifts.append(Shift(before[name]["name"], "is gone."))
        elif old["rows"] and new["rows"]:
            shifts += _column_shifts(before[name], after[name], old["rows"], new["rows"])
    return Drift(old["table"], new["table"], tuple(shifts))


def _column_shifts(old: _Column, new: _Column, old_rows: int, new_rows: int) -> Iterator[Shift]:
    name = new["name"]
    if _kind(old) != _kind(new) and "unknown" not in (_kind(old), _kind(new)):
        yield Shift(name, f"was {old['type']} and is {new['type']}.")
    for count, what in (("nulls", "NULL"), ("blanks", "blank")):
        was = old[count] / old_rows
        now = new[count] / new_rows
        if abs(now - was) > _SHARE or (now and not was):
            yield Shift(name, f"is {what} in {plural(new[count], 'row')} ({now:.1%}), against {was:.1%} before.")
    was_unique = old_rows > 1 and old["distinct"] == old_rows
    if was_unique and new["distinct"] + new["nulls"] < new_rows:
        yield Shift(name, "was unique, and now has repeated values.")
    if old.get("sensitive") or new.get("sensitive"):  # the other may have been saved before it was declared
        return
    if _is_measure(old, new, old_rows):
        yield from _median_shift(old, new)
    if _is_category(old, new, old_rows):
        yield from _category_shifts(old, new, old_rows, new_rows)
    yield from _pattern_shift(old, new)


def _kind(column: _Column) -> str:
    """Return a column's type without its size."""
    return str(column["type"].split("(")[0])


def _is_measure(old: _Column, new: _Column, old_rows: int) -> bool:
    """Return whether a column holds decimals, or other numbers that repeat. Unique ones are ids, which always grow."""
    if old["mean"] is not None and new["mean"] is not None and old["distinct"] < old_rows:
        return True
    return "decimal" in _kind(old) and _kind(old) == _kind(new)


def _median_shift(old: _Column, new: _Column) -> Iterator[Shift]:
    before = old["quantiles"]
    after = new["quantiles"]
    if not before or not after:
        return
    low = float(before.get("0.25", 0))
    high = float(before.get("0.75", 0))
    if not low <= float(after.get("0.5", 0)) <= high:
        medians = f"{before['0.5']} to {after['0.5']}"
        yield Shift(new["name"], "has a median outside the old middle half of its values.", medians)


def _is_category(old: _Column, new: _Column, old_rows: int) -> bool:
    """Return whether a column has a few values that repeat, all of which both profiles list."""
    if _kind(old) != _kind(new) or _kind(old) not in ("text", "boolean", "integer"):
        return False
    are_all_listed = old["distinct"] == len(old["top"]) and new["distinct"] == len(new["top"])
    return bool(are_all_listed and old["distinct"] * 2 <= old_rows)


def _category_shifts(old: _Column, new: _Column, old_rows: int, new_rows: int) -> Iterator[Shift]:
    """Yield the values that were gained or lost, and those whose share of the rows has moved."""
    name = new["name"]
    before = {value: count / old_rows for value, count in old["top"]}
    after = {value: count / new_rows for value, count in new["top"]}
    for verb, values in (("gained", after.keys() - before.keys()), ("lost", before.keys() - after.keys())):
        if values:
            yield Shift(name, f"has {verb} {plural(len(values), 'value')}.", ", ".join(sorted(map(str, values))))
    moved = [value for value in before.keys() & after.keys() if abs(after[value] - before[value]) > 2 * _SHARE]
    if moved:
        shares = ", ".join(f"{value}: {before[value]:.0%} to {after[value]:.0%}" for value in sorted(moved))
        yield Shift(name, "has another mix of values.", shares)


def _pattern_shift(old: _Column, new: _Column) -> Iterator[Shift]:
    """Yield a shift if a pattern that nearly all values followed has become less common."""
    if not old["patterns"] or not new["patterns"]:
        return
    shape, was = old["patterns"][0]
    now = dict(new["patterns"]).get(shape, 0)
    if was >= 0.9 and was - now > _SHARE:
        yield Shift(new["name"], f"follows the pattern {shape} in {now:.0%} of its values, against {was:.0%} before.")
