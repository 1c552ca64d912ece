"""Exact rules, and the values that only stand in for a missing one and so prove nothing."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.names import plural
from dwtools.dialects import Expression
from dwtools.matching.records import N, Records

_WORDS = (
    r"unknown|unk|unbekannt|inconnu|desconocido|onbekend|none|null|nil|nan|n/?a|n\.a\.?|tb[acd]|missing|anonymous|"
    r"not (known|given|available|provided|stated|applicable)|no ?(name|address|phone|e?-?mail)|no fixed abode|"
    r"undisclosed|declined|refused|redacted|withheld|dummy|test|(john|jane) doe"
)
_MAILBOXES = r"unknown|none|null|n/?a|no|nobody|no[-_.]?(reply|e?mail)|do[-_.]?not[-_.]?reply|test|dummy|refused|x+"
_DATES = (
    r"(0000|0001|1753|1800|1900|1901|1970)-?01-?01|1899-?12-?3[01]|9999-?\d\d-?\d\d|"
    r"0?1[-/.]0?1[-/.](0001|1800|1900|1901|1970)"
)
_PLACEHOLDER = rf"{_WORDS}|({_MAILBOXES})@.*|({_DATES})([ t]00:00:00)?"
_REPEATS = "|".join(f"1?{digit}{{5,}}" for digit in range(10))
_FILLER = rf"0*|x{{2,}}|{_REPEATS}|0?12345678?9?0?|9876543210?"  # once its punctuation is gone
_CROWD = 20  # rows with one value. More are worth a note.


def normalized(text: Expression) -> Expression:
    """Return a text in lower case and without needless spaces, or NULL for a placeholder."""
    plain = func.lower(func.trim(func.regexp_replace(func.nfc_normalize(text), r"[\s\pZ]+", " ", "g")))
    bare = func.regexp_replace(plain, r"[^\pL\pN]", "", "g")
    return sa.case((~func.regexp_full_match(plain, _PLACEHOLDER) & ~func.regexp_full_match(bare, _FILLER), plain))


def exact_links(records: Records, rule: Sequence[str]) -> tuple[list[tuple[int, int]], list[str]]:
    """Return the links that an exact rule makes, and notes.

    A record that agrees with earlier ones in all of the rule's columns is linked to the first and the last of those.
    The notes say what might surprise the rule's author.
    """
    workspace = records.workspace
    texts = [records.text(records.column(name, "exact")) for name in rule]
    values = (normalized(text).label(f"v{i}") for i, text in enumerate(texts))
    rows = workspace.keep(sa.select(records.rows.c[N], *values).where(*(func.trim(text) != "" for text in texts)))
    number, *parts = rows.c
    is_real = sa.and_(*(part.is_not(None) for part in parts))
    first = func.first_value(number).over(partition_by=parts, order_by=number)
    last = func.lag(number).over(partition_by=parts, order_by=number)
    found = sa.select(func.unnest(func.list_value(first, last)).label("l"), number.label("r")).where(is_real)
    pairs = found.subquery("pairs")
    links = workspace.fetch(sa.select(pairs).where(pairs.c.l < pairs.c.r).distinct().order_by(*pairs.c))

    sizes = sa.select(func.count().label("rows")).where(is_real).group_by(*parts).subquery("sizes")
    most = workspace.scalar(sa.select(func.max(sizes.c.rows))) or 0
    passed = workspace.count(rows, ~is_real)
    named = f"The exact rule on {', '.join(rule)}"
    notes = []
    if passed:
        notes.append(f"{named} passed over {plural(passed, 'row')} with a placeholder.")
    if most > _CROWD:
        notes.append(f"{named} joins {most:,} rows by one value. If that is a placeholder, clear it in a query.")
    return links, notes
