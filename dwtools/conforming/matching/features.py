"""Each record's values in the forms in which they are compared. Anything that says nothing is NULL."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
import sqlalchemy as sa

from dwtools.conforming.matching.exact import folded
from dwtools.conforming.matching.options import Role
from dwtools.conforming.matching.records import N, Records
from dwtools.conforming.matching.vocabulary import LEGAL_FORMS, STREET_WORDS, SUFFIXES, TITLES, listed, nicknames
from dwtools.dialects import Workspace

ID = "unique_id"
Sql = dict[str, str]  # expressions by name, in DuckDB's SQL
_NOTHING = "CAST(NULL AS VARCHAR)"
_DAY_FIRST, _MONTH_FIRST = "'%d-%m-%Y'", "'%m-%d-%Y'"
_WORDED = "'%d-%b-%Y', '%d-%B-%Y', '%b-%d-%Y', '%B-%d-%Y'"


def adding(workspace: Workspace, rows: sa.FromClause, *steps: Sql) -> sa.TableClause:
    """The rows with more columns, or with some replaced. Each step can use those of the last."""
    for step in steps:
        kept = (column for column in rows.c if column.name not in (*step, "rowid"))
        select = sa.select(*kept, *(sa.literal_column(sql).label(name) for name, sql in step.items())).select_from(rows)
        rows = select.subquery()
    return workspace.keep(sa.select(rows))


def features(workspace: Workspace, records: Records, roles: Mapping[str, Role]) -> sa.TableClause:
    """A table in `workspace`, with ID and the fields for which there are columns."""
    by_name = {column.name: column for column in records.columns}
    texts = (folded(records.text(by_name[name])).label(f"c{i}") for i, name in enumerate(roles))
    select = sa.select(records.rows.c[N].label(ID), *texts)
    rows = workspace.receive(records.workspace.schema(select), records.workspace.batches(select))
    columns: dict[str, list[str]] = {}
    for i, role in enumerate(roles.values()):
        columns.setdefault(role, []).append(f"c{i}")
    steps = [*_names(columns), *_birth(columns), *_places(columns), *_contacts(columns), *_company(columns)]
    rows = adding(workspace, rows, *steps)
    return _with_nicknames(workspace, rows) if "given" in rows.c else rows


def _plain(text: str) -> str:
    for letter, spelled in {"ß": "ss", "ø": "o", "æ": "ae", "ł": "l", "đ": "d", "ı": "i"}.items():
        text = f"replace({text}, '{letter}', '{spelled}')"
    return f"strip_accents({text})"


def _words(text: str, without: str = "") -> str:
    found = rf"regexp_extract_all(regexp_replace({_plain(text)}, '[''’]', '', 'g'), '[\pL\pM\pN]+')"
    return f"list_filter({found}, lambda w: NOT regexp_full_match(w, '{without}'))" if without else found


def _joined(words: str) -> str:
    return f"nullif(array_to_string({words}, ''), '')"


def _all(columns: list[str]) -> str:
    return f"nullif(concat_ws(' ', {', '.join(columns)}), '')" if columns else _NOTHING


def _names(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    full, given, middle, family, suffix = (
        _all(columns.get(role, [])) for role in ("name", "given_name", "middle_name", "surname", "suffix")
    )
    if "sex" in columns:
        sexes = {"m": "m|male|man|h|homme|mannlich|masculin\\w*|1", "f": "f|female|woman|w|femme|weiblich|femen\\w*|2"}
        cases = (f"WHEN regexp_full_match({_plain(columns['sex'][0])}, '{p}') THEN '{s}'" for s, p in sexes.items())
        yield {"sex": f"CASE {' '.join(cases)} END"}
    if full == given == family:
        return
    extras, common = f"{TITLES}|{SUFFIXES}", sorted(listed("given_names"))
    turned = rf"regexp_replace(regexp_replace({full}, ',\s*({SUFFIXES})\.?$', ''), '^([^,]+),(.+)$', '\2 \1')"
    unhyphenated = f"replace({turned}, '-', '')"
    yield {
        "parts": _words(unhyphenated, extras),
        "givens": _words(given, extras),
        "suffix": rf"regexp_extract(concat_ws(' ', {full}, {given}, {family}, {suffix}), ' ({SUFFIXES})\b', 1)",
    }
    is_turned = f"len(parts) = 2 AND parts[2] IN {tuple(common)} AND parts[1] NOT IN {tuple(common)}"
    yield {"parts": f"CASE WHEN {is_turned} THEN list_reverse(parts) ELSE parts END"} if "name" in columns else {}
    yield {
        "given": f"coalesce({_joined('givens')}, CASE WHEN len(parts) > 1 THEN parts[1] END)",
        "first_given": "coalesce(givens[1], CASE WHEN len(parts) > 1 THEN parts[1] END)",
        "middle": f"left(coalesce({_plain(middle)}, CASE WHEN len(parts) > 2 THEN parts[2] END), 1)",
        "surname": f"coalesce({_joined(_words(family, SUFFIXES))}, parts[-1])",
        "surnames": f"coalesce(parts[2:], {_words(family, SUFFIXES)})",
        "suffix": "CASE WHEN suffix IN ('jr', 'jnr', 'junior', 'ii') THEN 'jr' WHEN suffix LIKE 's%' THEN 'sr' "
        "ELSE nullif(suffix, '') END",
    }
    yield {
        "whole": f"coalesce({_joined('parts')}, given || surname)",
        "surnames": "list_filter(surnames, lambda w: length(w) > 3)",
        "is_listed": f"coalesce(given IN {tuple(common)}, false)",
    }


def _with_nicknames(workspace: Workspace, rows: sa.FromClause) -> sa.TableClause:
    known = pa.table({"form": list(nicknames()), "stands_for": list(nicknames().values())})
    forms = workspace.receive(known.schema, known.to_batches())
    return workspace.keep(sa.select(rows, forms.c.stands_for).outerjoin_from(rows, forms, forms.c.form == rows.c.given))


def _birth(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """`birth` is eight digits even where a typo makes them no date, and `born` is the date."""
    if "birth_date" not in columns:
        return
    day = rf"regexp_replace({columns['birth_date'][0]}, '[ t]\d\d?:\d\d.*|(\d)(st|nd|rd|th)\b', '\1', 'g')"
    yield {"day": rf"regexp_replace({day}, '[-/., ]+', '-', 'g')"}
    is_packed = r"regexp_full_match(day, '\d{4}(19|20)\d\d') AND try_strptime(day, '%Y%m%d') IS NULL"
    yield {"day": f"CASE WHEN {is_packed} THEN concat_ws('-', day[1:2], day[3:4], day[5:]) ELSE day END"}
    # A two-digit year has no century, so it is put in the last.
    yield {"day": r"regexp_replace(day, '^(\d\d?-\w+-)(\d\d)$', '\119\2')"}
    fits = [f"count(try_strptime(day, {order})) OVER ()" for order in (_MONTH_FIRST, _DAY_FIRST)]
    usual = f"CASE WHEN {fits[0]} > {fits[1]} THEN try_strptime(day, {_MONTH_FIRST}) END"
    others = f"try_strptime(day, [{_DAY_FIRST}, {_MONTH_FIRST}, {_WORDED}])"
    iso = "try_strptime(day, ['%Y-%m-%d', '%Y%m%d'])"
    yield {
        "born": rf"CAST(CASE WHEN regexp_matches(day, '^\d{{4}}') THEN {iso} ELSE coalesce({usual}, {others}) END AS DATE)"
    }
    digits = r"nullif(regexp_replace(regexp_replace(day, '^(\w\w)-(\w\w)-(\w{4})$', '\3\2\1'), '-', '', 'g'), '')"
    yield {
        "birth": f"coalesce(strftime(born, '%Y%m%d'), CASE WHEN length({digits}) > 5 THEN {digits} END)",
        "born": "CASE WHEN year(born) BETWEEN 1850 AND 2100 THEN born END",
    }


def _places(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    if "address" in columns:
        yield {"lines": _words(f"replace({_all(columns['address'])}, 'straße', 'str')", STREET_WORDS)}
        is_number = r"regexp_matches(w, '\d') OR length(w) = 1"
        yield {
            "address": _joined("lines"),
            "house": f"nullif(array_to_string(list_filter(lines, lambda w: {is_number}), ' '), '')",
            "street": _joined(f"list_filter(lines, lambda w: NOT ({is_number}))"),
            "street_words": f"list_filter(lines, lambda w: length(w) > 4 AND NOT ({is_number}))",
        }
    if {"city", "postcode"} & columns.keys():
        city, postcode = (_joined(_words(_all(columns.get(role, [])))) for role in ("city", "postcode"))
        yield {"city": city, "postcode": f"ltrim({postcode}, '0')"}  # a column of numbers has lost its zeros


def _contacts(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """Of several columns with one role, the first that is filled is compared closely, and all are compared exactly."""
    number = r"regexp_replace(regexp_replace({}, '(x|ext)\.? ?\d+$', ''), '\D', '', 'g')"
    cleaned = {
        "email": "CASE WHEN length({0}) > 4 THEN replace({0}, ' ', '') END",
        "phone": f"CASE WHEN length({number.format('{0}')}) > 6 THEN right({number.format('{0}')}, 9) END",
        "identifier": rf"nullif(ltrim(regexp_replace({{0}}, '[^\pL\pN]', '', 'g'), '0'), '')",
    }
    for role, clean in cleaned.items():
        if values := [clean.replace("{0}", column) for column in columns.get(role, [])]:
            yield {role: f"coalesce({', '.join(values)})"}
            tagged = [f"'{i}:' || {value}" for i, value in enumerate(values)] if role == "identifier" else values
            yield {f"{role}_list": f"[{', '.join(tagged)}]"} if len(values) > 1 else {}
    if "email" in columns:
        yield {"mailbox": "split_part(email, '@', 1)", "domain": "nullif(split_part(email, '@', 2), '')"}
        yield {"email_digits": r"regexp_replace(email, '\D', '', 'g')"}
    if "identifier" in columns:
        yield {"serial": r"TRY_CAST(regexp_replace(identifier, '\D', '', 'g') AS HUGEINT)"}


def _company(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    if "company" in columns:
        undotted = f"replace({columns['company'][0]}, '.', '')"
        yield {"title": _words(undotted, f"{LEGAL_FORMS}|the|and|und|et")}
        marks = r"list_filter(title, lambda w: length(w) < 4 OR regexp_matches(w, '\d'))"  # as in "Store 12"
        yield {"company": _joined("title"), "marks": f"array_to_string({marks}, '')"}
