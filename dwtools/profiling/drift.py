"""How a table has changed between two profiles."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result

_ROWS, _SHARE = 0.2, 0.05  # changes beyond a fifth of the rows, or five points of a share, are drift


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
    shifts = []
    if abs(new["rows"] - old["rows"]) > old["rows"] * _ROWS:
        shifts.append(Shift(None, f"Rows went from {old['rows']:,} to {new['rows']:,}."))
    if new["duplicate_rows"] and not old["duplicate_rows"]:
        shifts.append(Shift(None, f"There are now {plural(new['duplicate_rows'], 'duplicate row')}."))
    before, after = ({name.lower(): column for name, column in side["columns"].items()} for side in (old, new))
    for name in dict.fromkeys([*before, *after]):
        if name not in before or name not in after:
            shifts.append(Shift((before | after)[name]["name"], "is new." if name in after else "is gone."))
        elif old["rows"] and new["rows"]:
            shifts += _column(before[name], after[name], old["rows"], new["rows"])
    return Drift(old["table"], new["table"], tuple(shifts))


def _column(old: Mapping[str, Any], new: Mapping[str, Any], old_rows: int, new_rows: int) -> Iterator[Shift]:
    name = new["name"]
    kinds = [column["type"].split("(")[0] for column in (old, new)]
    if kinds[0] != kinds[1] and "unknown" not in kinds:
        yield Shift(name, f"was {old['type']} and is {new['type']}.")
    for count, what in (("nulls", "NULL"), ("blanks", "blank")):
        was = old[count] / old_rows
        now = new[count] / new_rows
        if abs(now - was) > _SHARE or (now and not was):
            yield Shift(name, f"is {what} in {plural(new[count], 'row')} ({now:.1%}), against {was:.1%} before.")
    if old["distinct"] == old_rows > 1 and new["distinct"] + new["nulls"] < new_rows:
        yield Shift(name, "was unique, and now has repeated values.")
    if old.get("sensitive") or new.get("sensitive"):  # the other may have been saved before it was declared
        return
    if (old["mean"] is not None and new["mean"] is not None and old["distinct"] < old_rows) or "decimal" in kinds[
        0
    ] == kinds[1]:
        low, high, middle = (
            float(side["quantiles"].get(q, 0)) for side, q in ((old, "0.25"), (old, "0.75"), (new, "0.5"))
        )
        if old["quantiles"] and new["quantiles"] and not low <= middle <= high:
            yield Shift(
                name,
                "has a median outside the old middle half of its values.",
                f"{old['quantiles']['0.5']} to {new['quantiles']['0.5']}",
            )
    if (
        kinds[0] == kinds[1]
        and kinds[0] in ("text", "boolean", "integer")
        and all(c["distinct"] == len(c["top"]) for c in (old, new))
        and old["distinct"] * 2 <= old_rows
    ):
        shares = [
            {value: n / rows for value, n in column["top"]} for column, rows in ((old, old_rows), (new, new_rows))
        ]
        for verb, values in (
            ("gained", shares[1].keys() - shares[0].keys()),
            ("lost", shares[0].keys() - shares[1].keys()),
        ):
            if values:
                yield Shift(name, f"has {verb} {plural(len(values), 'value')}.", ", ".join(sorted(map(str, values))))
        if moved := [v for v in shares[0].keys() & shares[1].keys() if abs(shares[1][v] - shares[0][v]) > 2 * _SHARE]:
            yield Shift(
                name,
                "has another mix of values.",
                ", ".join(f"{v}: {shares[0][v]:.0%} to {shares[1][v]:.0%}" for v in sorted(moved)),
            )
    if old["patterns"] and new["patterns"] and old["patterns"][0][1] >= 0.9:
        (shape, was) = old["patterns"][0]
        now = dict(map(tuple, new["patterns"])).get(old["patterns"][0][0], 0)
        if was - now > _SHARE:
            yield Shift(name, f"follows the pattern {shape} in {now:.0%} of its values, against {was:.0%} before.")
