"""A person's name in its parts, whether it came in one column or in several, and in whichever order."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Expression, Workspace
from dwtools.matching.normalization import Sql, joined, plain, spaced, with_columns, words
from dwtools.matching.vocabulary import SAYABLE, SUFFIXES, TITLES, listed, nicknames

_LISTED = 5  # the records that a name's being listed is worth, as a sign of which part it is
_SURER = 4  # how many times likelier the other order must be


def with_names(workspace: Workspace, rows: sa.FromClause, columns: Mapping[str, list[str]]) -> sa.TableClause:
    """Return the rows with the fields of a name. A given name and a surname that seem swapped are turned back."""
    rows = with_columns(workspace, rows, *_parts(columns))
    known = _known(workspace)
    uses = _uses(workspace, rows, known)
    first = uses.alias("first")
    last = uses.alias("last")

    def odds(name: sa.FromClause) -> Expression:
        """Return the odds that a name is a given name."""
        return func.coalesce((name.c.given + 1.0) / (name.c.surname + 1.0), 1.0)

    judged = sa.select(rows, (odds(last) > _SURER * odds(first)).label("is_turned")).select_from(
        rows.outerjoin(first, first.c.name == rows.c.given).outerjoin(last, last.c.name == rows.c.surname)
    )
    turned = {
        "given": "CASE WHEN is_turned THEN surname ELSE given END",
        "surname": "CASE WHEN is_turned THEN given ELSE surname END",
        "first_given": "CASE WHEN NOT is_turned THEN first_given END",
        "surnames": "CASE WHEN NOT is_turned THEN list_filter(surnames, lambda w: length(w) > 3) END",
    }
    whole = {"whole": f"CASE WHEN len(parts) > 2 THEN {joined('parts')} ELSE given || surname END"}
    sayable = {"is_sayable": f"regexp_full_match(given, '{SAYABLE}')"}
    rows = with_columns(workspace, judged.subquery(), turned, whole, sayable)
    select = sa.select(rows, known.c.stands_for, func.coalesce(known.c.is_given, False).label("is_listed"))
    return workspace.keep(select.outerjoin_from(rows, known, known.c.name == rows.c.given))


def _parts(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    roles = ("name", "given_name", "middle_name", "surname", "suffix")
    full, given, middle, family, suffix = (spaced(columns.get(role, [])) for role in roles)
    bare = rf"regexp_replace(replace({full}, '-', ''), ',\s*({SUFFIXES})\.?$', '')"
    every = f"concat_ws(' ', {full}, {given}, {family}, ' ' || {suffix})"
    yield {
        "parts": words(rf"regexp_replace({bare}, '^([^,]+),(.+)$', '\2 \1')", f"{TITLES}|{SUFFIXES}"),
        "givens": words(given, f"{TITLES}|{SUFFIXES}"),
        "families": words(family, SUFFIXES),
        "suffix": rf"regexp_extract({every}, '[ ,]({SUFFIXES})\b', 1)",
    }
    leading = "CASE WHEN len(parts) > 1 THEN parts[1] END"
    # A second word is a middle name if it is set apart from the first by more than a stray space.
    second = "CASE WHEN len(parts) > 2 THEN parts[2] WHEN length(givens[1]) > 2 THEN givens[2] END"
    yield {
        "given": f"coalesce({joined('givens')}, {leading})",
        "first_given": f"coalesce(givens[1], {leading})",
        "middle": f"left(coalesce({plain(middle)}, {second}), 1)",
        "surname": f"coalesce({joined('families')}, parts[-1])",
        "surnames": "coalesce(families, parts[2:])",
        "suffix": "CASE WHEN suffix IN ('jr', 'jnr', 'junior', 'ii') THEN 'jr' WHEN suffix LIKE 's%' THEN 'sr' "
        "ELSE nullif(suffix, '') END",
    }


def _known(workspace: Workspace) -> sa.FromClause:
    """Return the names in the word lists, with what each can be, and what it may be short for."""
    given = listed("given_names")
    family = listed("surnames")
    forms = nicknames()
    names = sorted({*given, *family, *forms})
    known = pa.table(
        {
            "name": names,
            "is_given": [name in given for name in names],
            "is_surname": [name in family for name in names],
            "stands_for": [forms.get(name) for name in names],
        }
    )
    return workspace.receive(known.schema, known.to_batches())


def _uses(workspace: Workspace, rows: sa.FromClause, known: sa.FromClause) -> sa.FromClause:
    """Return how often each name is a given name, and how often a surname."""
    one = sa.literal(1)
    none = sa.literal(0)
    is_whole = [rows.c.given.is_not(None), rows.c.surname.is_not(None)]
    each = sa.union_all(
        sa.select(rows.c.given.label("name"), one.label("given"), none.label("surname")).where(*is_whole),
        sa.select(rows.c.surname, none, one).where(*is_whole),
        sa.select(known.c.name, *(sa.case((known.c[n], _LISTED), else_=0) for n in ("is_given", "is_surname"))),
    ).subquery()
    counts = (func.sum(each.c[part]).label(part) for part in ("given", "surname"))
    return workspace.keep(sa.select(each.c.name, *counts).group_by(each.c.name))
