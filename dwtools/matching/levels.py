"""The parts of a Fellegi-Sunter comparison: the ways in which a field can agree, and what each is worth.

`m` is how often copies agree in that way. It is fixed, since training cannot find it in a table with few copies or
none. `u` is how often different entities do: for a level that is `by` a field, as a multiple of the frequency of the
value in the table.
"""

from dataclasses import dataclass
from enum import IntEnum


class Grade(IntEnum):
    """How well a field agrees, as the veto rules see it. Of two clusters, the highest among their pairs counts."""

    SILENT = -1
    UNLIKE = 0
    APART = 1
    ALIKE = 2  # as different entities often are
    SHARED = 3  # the same, but a household's or an office's
    NEAR = 4  # a typo, or a short form
    RIVAL = 5  # two values in their own right, which no third that is near both can reconcile
    SAME = 6


@dataclass(frozen=True)
class Level:
    grade: Grade
    sql: str
    m: float
    u: float = 1.0
    by: str | None = None

    @property
    def is_null(self) -> bool:
        return self.m == self.u == 1


@dataclass(frozen=True)
class Comparison:
    has: str  # whether a record has the field
    levels: list[Level]


SILENT, UNLIKE, APART, ALIKE, SHARED, NEAR, RIVAL, SAME = Grade


def same(field: str) -> str:
    return f"{field}_l = {field}_r"


def either(sql: str) -> str:
    """Return a test that holds either way round. `sql` has {a} and {b} for the two sides."""
    return f"(({sql.format(a='l', b='r')}) OR ({sql.format(a='r', b='l')}))"


def edits(one: str, other: str, most: int | str) -> str:
    """Return a test that two texts are at `most` so many edits apart. Cheap tests spare most pairs the dear one."""
    cheap = f"abs(length({one}) - length({other})) <= {most} AND jaccard({one}, {other}) >= 0.5"
    return f"(CASE WHEN {cheap} THEN damerau_levenshtein({one}, {other}) <= {most} ELSE false END)"


def typo_of(one: str, other: str) -> str:
    return edits(one, other, f"(CASE WHEN greatest(length({one}), length({other})) > 6 THEN 2 ELSE 1 END)")


def garbled(one: str, other: str) -> str:
    """Return a test for much the same letters, in any order. Long texts, such as hashes, all have those, and fail."""
    lengths = f"least(length({one}), length({other})) BETWEEN 3 AND 24 AND abs(length({one}) - length({other})) <= 2"
    return f"({lengths} AND (jaccard({one}, {other}) >= 0.7 OR jaro_winkler_similarity({one}, {other}) >= 0.86))"


def close(one: str, other: str) -> str:
    return f"({garbled(one, other)} OR {typo_of(one, other)})"


def established(field: str) -> str:
    """Return a test that a field's two values are both real ones.

    Several entities have each of them, and neither is so much rarer as to be the other's usual typo.
    """
    fewer, more = (f"{pick}({field}_owners_l, {field}_owners_r)" for pick in ("least", "greatest"))
    return f"({fewer} >= 3 AND {more} < 6 * {fewer})"


def simple(field: str, *levels: Level) -> Comparison:
    """Return the comparison of a field that says nothing if either record lacks it."""
    silent = Level(SILENT, f"{field}_l IS NULL OR {field}_r IS NULL", 1)
    return Comparison(f"{field} IS NOT NULL", [silent, *levels])
