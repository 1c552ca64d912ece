"""The embedded workspace's casts, as Trino SQL that gives the same values and the same text."""

from collections.abc import Sequence

from dwtools.core import types
from dwtools.core.types import DATES, NUMBERS, Kind, Type
from dwtools.dialects.trino.floats import float_text
from dwtools.dialects.trino.terms import Term, TermType, common, let, type_sql
from dwtools.dialects.workspace import NotPortableError

# Where only a value shows that the engines might differ, the statement fails, and the job is planned locally.
GIVE_UP = "fail('dwtools cannot read a value here exactly')"

_ENDS = {"-infinity": "0000", "infinity": "10000"}  # years beyond those of any value
_DAY = r"(?!0000)[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,6})?"
_MOMENT = rf"{_DAY}([ T]{_CLOCK}(Z|\+00(:00)?)?)?"
_ANY_NUMBER = r"(?i)\s*[-+]?([0-9_]*\.?[0-9_]*(e[-+]?[0-9_.]*)?|0[xb]\w*|nan.*|inf|infinity)\s*"
_ANY_TIME = r"(?is).*([0-9]|epoch|inf).*"
# The spellings that both engines read alike, and those that either might read at all.
_READ = {
    **dict.fromkeys((Kind.INTEGER, Kind.DECIMAL), (r"-?[0-9]+(\.[0-9]+)?", _ANY_NUMBER)),
    Kind.FLOAT: (r"-?[0-9]+(\.[0-9]+)?(e[-+]?[0-9]{1,3})?|nan|-?inf", _ANY_NUMBER),
    Kind.BOOLEAN: ("true|false", "(?s).*"),
    Kind.TIME: (_CLOCK, _ANY_TIME),
    **dict.fromkeys(DATES, (_MOMENT, _ANY_TIME)),
}


def mixed(terms: Sequence[Term]) -> list[Term]:
    """Return the terms in their common type. A constant of text takes the type of the others."""
    typed = [term.type for term in terms if not isinstance(term.constant, str) and term.type != types.UNKNOWN]
    type = common(typed or [term.type for term in terms])
    return [cast(term, type) for term in terms]


def cast(term: Term, to: TermType, tries: bool = False) -> Term:
    """Return a term in another type. If it `tries`, a value that cannot be cast is NULL, as with TRY_CAST."""
    if term.type == to:
        return term
    if term.type == types.UNKNOWN:
        return Term(f"CAST(NULL AS {type_sql(to)})", to)
    if to == types.TIMESTAMP and term.constant in _ENDS:
        return Term(f"TIMESTAMP '{_ENDS[term.constant]}-01-01 00:00:00.000000'", to)
    if isinstance(term.type, Type) and isinstance(to, Type):
        if to == types.TEXT:
            return Term(_text(term.sql, term.type), to)
        if term.type == types.TEXT and to.kind in _READ:
            return Term(let(term, lambda text: _read(text, to, tries)), to)
        kinds = {term.type.kind, to.kind}
        sql = f"{'TRY_CAST' if tries else 'CAST'}({term} AS {type_sql(to)})"
        if term.type.kind is Kind.FLOAT and to == types.INTEGER:  # they round halves differently
            return Term(let(term, lambda x: f"IF({x} <> truncate({x}), {GIVE_UP}, CAST({x} AS bigint))"), to)
        is_inexact = term.type.kind is Kind.FLOAT and to not in (types.FLOAT, types.REAL)
        if kinds <= DATES or (kinds <= NUMBERS and not is_inexact):
            return Term(sql, to)
        if term.type == types.BOOLEAN and to.kind in NUMBERS:
            return Term(sql, to)
    raise NotPortableError(f"it has no exact cast from {type_sql(term.type)} to {type_sql(to)}")


def _read(text: str, to: Type, tries: bool) -> str:
    """Return SQL that parses text, and gives up on any that the two engines might read differently."""
    plain, possible = (rf"regexp_like({text}, '\A(?:{pattern})\z')" for pattern in _READ[to.kind])
    value = f"TRY_CAST({text} AS {type_sql(to)})"
    if to == types.INTEGER:
        value = f"TRY_CAST(TRY_CAST({text} AS decimal(38, 0)) AS bigint)"
    if to.kind in DATES:
        bare = rf"regexp_replace(replace({text}, 'T', ' '), '(Z|\+00(:00)?)\z')"
        value = f"CAST(TRY_CAST({bare} AS timestamp(6)) AS {type_sql(to)})"
    if to.kind is Kind.FLOAT:
        words = f"CASE {text} WHEN 'nan' THEN 'NaN' WHEN 'inf' THEN 'Infinity' WHEN '-inf' THEN '-Infinity' END"
        value = f"coalesce(CAST({words} AS {type_sql(to)}), IF(is_finite({value}), {value}, {GIVE_UP}))"
    if tries:
        return f"CASE WHEN {plain} THEN {value} WHEN {text} <> '' AND {possible} THEN {GIVE_UP} END"
    return f"IF({text} IS NOT NULL, coalesce(IF({plain}, {value}), {GIVE_UP}))"


def _text(value: str, type: Type) -> str:
    """Return SQL for a value's text, as DuckDB's cast gives it."""
    plain = f"CAST({value} AS varchar)"
    if type.kind is Kind.FLOAT:
        return float_text(value, type)
    if type.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        short = f"rtrim(rtrim({plain}, '0'), '.')"
        return f"({short} || '+00')" if type.kind is Kind.TIMESTAMPTZ else short
    if type.kind is Kind.DECIMAL and type.precision == type.scale:
        return f"replace({plain}, '0.', '.')"
    if type.kind is Kind.BINARY:
        raise NotPortableError("it has no exact cast from varbinary to varchar")
    return plain
