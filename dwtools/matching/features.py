"""Each record's values in the forms in which they are compared. Anything that says nothing is NULL."""

from collections.abc import Iterator, Mapping

import sqlalchemy as sa

from dwtools.dialects import Workspace
from dwtools.matching.exact import normalized
from dwtools.matching.names import with_names
from dwtools.matching.normalization import Sql, joined, plain, spaced, with_columns, words
from dwtools.matching.options import Role
from dwtools.matching.records import N, Records
from dwtools.matching.vocabulary import LEGAL_FORMS, SEXES, STREET_WORDS

ID = "unique_id"
_DAY_FIRST = "'%d-%m-%Y'"
_MONTH_FIRST = "'%m-%d-%Y'"
_WORDED = "'%d-%b-%Y', '%d-%B-%Y', '%b-%d-%Y', '%B-%d-%Y'"


def build_features(workspace: Workspace, records: Records, roles: Mapping[str, Role]) -> sa.TableClause:
    """Return a table in `workspace`, with ID and the fields for which the records have columns."""
    by_name = {column.name: column for column in records.columns}
    texts = (normalized(records.text(by_name[name])).label(f"c{i}") for i, name in enumerate(roles))
    select = sa.select(records.rows.c[N].label(ID), *texts)
    rows = workspace.receive(records.workspace.schema(select), records.workspace.batches(select))
    columns: dict[str, list[str]] = {}
    for i, role in enumerate(roles.values()):
        columns.setdefault(role, []).append(f"c{i}")
    steps = [step for make in (_sex, _birth, _age, _places, _contacts, _company) for step in make(columns)]
    rows = with_columns(workspace, rows, *steps)
    return with_names(workspace, rows, columns) if columns.keys() & {"name", "given_name", "surname"} else rows


def _sex(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """Yield `sex`, from its own column or else from a title."""
    sexes = {"m": r"m|male|man|h|homme|mannlich|masculin\w*|1", "f": r"f|female|woman|w|femme|weiblich|fem[ei]n\w*|2"}
    cases = [
        f"WHEN regexp_full_match({plain(column)}, '({spelled}|{SEXES[sex]})\\.?') THEN '{sex}'"
        for column in columns.get("sex", [])
        for sex, spelled in sexes.items()
    ]
    cases += [
        rf"WHEN regexp_matches({column}, '(^|, ?)({titles})[. ]') THEN '{sex}'"
        for column in (*columns.get("name", []), *columns.get("given_name", []))
        for sex, titles in SEXES.items()
    ]
    if cases:
        yield {"sex": f"CASE {' '.join(cases)} END"}


def _birth(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """Yield `born`, which is the date, and `birth`, which is eight digits even where a typo makes them no date."""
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
    is_iso = r"regexp_matches(day, '^\d{4}')"
    yield {"born": f"CAST(CASE WHEN {is_iso} THEN {iso} ELSE coalesce({usual}, {others}) END AS DATE)"}
    digits = r"nullif(regexp_replace(regexp_replace(day, '^(\w\w)-(\w\w)-(\w{4})$', '\3\2\1'), '-', '', 'g'), '')"
    yield {
        "birth": f"coalesce(strftime(born, '%Y%m%d'), CASE WHEN length({digits}) > 5 THEN {digits} END)",
        "born": "CASE WHEN year(born) BETWEEN 1850 AND 2100 THEN born END",
    }


def _age(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """Yield `age`, which may be a year of birth, since only the gap between two counts."""
    if "age" in columns:
        yield {"age": f"TRY_CAST({columns['age'][0]} AS DOUBLE)"}
    elif "birth_date" in columns:  # which may hold bare years
        yield {"age": r"CASE WHEN regexp_full_match(day, '\d{4}') THEN CAST(day AS INTEGER) ELSE year(born) END"}


def _places(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    if "address" in columns:
        yield {"lines": words(f"replace({spaced(columns['address'])}, 'straße', 'str')", STREET_WORDS)}
        is_number = r"regexp_matches(w, '\d') OR length(w) = 1"
        yield {
            "address": joined("lines"),
            "house": f"nullif(array_to_string(list_filter(lines, lambda w: {is_number}), ' '), '')",
            "street": joined(f"list_filter(lines, lambda w: NOT ({is_number}))"),
            "street_words": f"list_filter(lines, lambda w: length(w) > 4 AND NOT ({is_number}))",
        }
    if {"city", "postcode"} & columns.keys():
        city, postcode = (joined(words(spaced(columns.get(role, [])))) for role in ("city", "postcode"))
        yield {"city": city, "postcode": f"ltrim({postcode}, '0')"}  # a column of numbers has lost its zeros


def _contacts(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    """Yield the fields of emails, phones and identifiers.

    Of several columns with one role, the first that is filled is compared closely, and all are compared exactly.
    """
    number = r"regexp_replace(regexp_replace({}, '(x|ext)\.? ?\d+$', ''), '\D', '', 'g')"
    cleaned = {
        "email": "CASE WHEN length({0}) > 4 THEN replace({0}, ' ', '') END",
        "phone": f"CASE WHEN length({number.format('{0}')}) > 6 THEN right({number.format('{0}')}, 9) END",
        "identifier": r"nullif(ltrim(regexp_replace({0}, '[^\pL\pN]', '', 'g'), '0'), '')",
    }
    for role, clean in cleaned.items():
        if values := [clean.replace("{0}", column) for column in columns.get(role, [])]:
            yield {role: f"coalesce({', '.join(values)})"}
            tagged = [f"'{i}:' || {value}" for i, value in enumerate(values)] if role == "identifier" else values
            if len(values) > 1:
                yield {f"{role}_list": f"[{', '.join(tagged)}]"}
    if "email" in columns:
        yield {"mailbox": "split_part(email, '@', 1)", "domain": "nullif(split_part(email, '@', 2), '')"}
        yield {"email_digits": r"regexp_replace(email, '\D', '', 'g')"}
    if "identifier" in columns:
        yield {"serial": r"TRY_CAST(regexp_replace(identifier, '\D', '', 'g') AS HUGEINT)"}


def _company(columns: Mapping[str, list[str]]) -> Iterator[Sql]:
    if "company" in columns:
        undotted = f"replace({columns['company'][0]}, '.', '')"
        yield {"title": words(undotted, f"{LEGAL_FORMS}|the|and|und|et")}
        marks = r"list_filter(title, lambda w: length(w) < 5 OR regexp_matches(w, '\d'))"  # as in "Store 12"
        yield {"company": joined("title"), "marks": f"array_to_string({marks}, '')"}
        yield {"form": rf"nullif(regexp_extract({undotted}, '\b({LEGAL_FORMS})$', 1), '')"}
        spellings = "WHEN form LIKE 'co%' THEN NULL WHEN form = 'limited' THEN 'ltd'"
        yield {"form": f"CASE {spellings} ELSE left(form, 3) END"}
