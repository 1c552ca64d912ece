"""Pieces of DuckDB's SQL that bring text into the forms in which it is compared."""

import sqlalchemy as sa

from dwtools.dialects import Expression, Workspace

Sql = dict[str, str]  # expressions by name
_LETTERS = {"ß": "ss", "ø": "o", "æ": "ae", "ł": "l", "đ": "d", "ı": "i"}  # which have no accent to strip


def raw_sql(sql: str) -> Expression:
    return sa.literal_column(sql)


def with_columns(workspace: Workspace, rows: sa.FromClause, *steps: Sql) -> sa.TableClause:
    """Return the rows with more columns, or with some replaced. Each step can use those of the one before."""
    for step in filter(None, steps):
        kept = (column for column in rows.c if column.name not in (*step, "rowid"))
        select = sa.select(*kept, *(raw_sql(sql).label(name) for name, sql in step.items())).select_from(rows)
        rows = select.subquery()
    return workspace.keep(sa.select(rows))


def plain(text: str) -> str:
    for letter, spelled in _LETTERS.items():
        text = f"replace({text}, '{letter}', '{spelled}')"
    return f"strip_accents({text})"


def words(text: str, without: str = "") -> str:
    """Return a text's words as a list, but for those that fit the pattern `without`."""
    found = rf"regexp_extract_all(regexp_replace({plain(text)}, '[''’]', '', 'g'), '[\pL\pM\pN]+')"
    return f"list_filter({found}, lambda w: NOT regexp_full_match(w, '{without}'))" if without else found


def joined(parts: str) -> str:
    return f"nullif(array_to_string({parts}, ''), '')"


def spaced(columns: list[str]) -> str:
    return f"nullif(concat_ws(' ', {', '.join(columns)}), '')" if columns else "CAST(NULL AS VARCHAR)"
