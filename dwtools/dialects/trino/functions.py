"""The embedded workspace's functions that Trino can work out with the same meaning. Any other is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dwtools.core import types
from dwtools.core.types import BINARY, BOOLEAN, DATE, FLOAT, INTEGER, NUMBERS, TEXT, TIMESTAMP, Kind
from dwtools.dialects.trino.casts import GIVE_UP, cast, mixed
from dwtools.dialects.trino.documents import DOCUMENTS, array
from dwtools.dialects.trino.patterns import translated
from dwtools.dialects.trino.terms import HUGE, MAP, TEXTS, Nested, Term, TermType, let, type_sql
from dwtools.dialects.trino.types import literal
from dwtools.dialects.workspace import NotPortableError

_SPACES = "'" + "".join(map(chr, (0x20, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000))) + "'"
# By name and number of arguments: their types, the SQL, and its type.
_TEMPLATES: dict[tuple[str, int], tuple[Sequence[TermType], str, TermType]] = {
    (name, len(given)): (given, sql, result)
    for name, given, sql, result in list[tuple[str, Sequence[TermType], str, TermType]](
        [
            ("length", [TEXT], "length({0})", INTEGER),
            ("char_length", [TEXT], "length({0})", INTEGER),
            ("octet_length", [BINARY], "length({0})", INTEGER),
            ("lower", [TEXT], "lower({0})", TEXT),
            ("trim", [TEXT], f"ltrim(rtrim({{0}}, {_SPACES}), {_SPACES})", TEXT),
            ("trim", [TEXT, TEXT], "ltrim(rtrim({0}, {1}), {1})", TEXT),
            ("ltrim", [TEXT, TEXT], "ltrim({0}, {1})", TEXT),
            ("rtrim", [TEXT, TEXT], "rtrim({0}, {1})", TEXT),
            ("replace", [TEXT, TEXT, TEXT], "IF({1} = '', {0}, replace({0}, {1}, {2}))", TEXT),
            ("contains", [TEXT, TEXT], "(strpos({0}, {1}) > 0)", BOOLEAN),
            ("starts_with", [TEXT, TEXT], "starts_with({0}, {1})", BOOLEAN),
            ("ends_with", [TEXT, TEXT], "starts_with(reverse({0}), reverse({1}))", BOOLEAN),
            ("left", [TEXT, INTEGER], "substr({0}, 1, IF({1} < 0, length({0}) + {1}, {1}))", TEXT),
            ("repeat", [TEXT, INTEGER], "array_join(repeat({0}, CAST(greatest({1}, 0) AS integer)), '')", TEXT),
            ("substr", [TEXT, INTEGER], "substr({0}, IF({1} = 0, 1, {1}))", TEXT),
            ("hex", [BINARY], "to_hex({0})", TEXT),
            ("unhex", [TEXT], "from_hex({0})", BINARY),
            ("md5", [TEXT], "lower(to_hex(md5(to_utf8({0}))))", TEXT),
            ("sha1", [TEXT], "lower(to_hex(sha1(to_utf8({0}))))", TEXT),
            # Another hash than the embedded workspace's: it serves only to pick a sample.
            ("hash", [TEXT], "bitwise_right_shift(from_big_endian_64(xxhash64(to_utf8({0}))), 1)", INTEGER),
            # Java has only a float's first digits. The algorithms ask for more only where those were not enough.
            ("printf", [TEXT, FLOAT], f"CAST(IF({{1}} IS NOT NULL, {GIVE_UP}) AS varchar)", TEXT),
            ("isnan", [FLOAT], "is_nan({0})", BOOLEAN),
            ("isinf", [FLOAT], "is_infinite({0})", BOOLEAN),
            ("isfinite", [FLOAT], "is_finite({0})", BOOLEAN),
            ("floor", [FLOAT], "floor({0})", FLOAT),
            ("trunc", [FLOAT], "truncate({0})", FLOAT),
            ("map_keys", [MAP], "array_sort(map_keys({0}))", TEXTS),
            ("map_contains", [MAP, TEXT], "contains(map_keys({0}), {1})", BOOLEAN),
            ("map_extract_value", [MAP, TEXT], "element_at({0}, {1})", TEXT),
            ("list_contains", [TEXTS, TEXT], "contains(filter({0}, item -> item IS NOT NULL), {1})", BOOLEAN),
            ("list_intersect", [TEXTS, TEXTS], "filter(array_intersect({0}, {1}), item -> item IS NOT NULL)", TEXTS),
            ("array_to_string", [TEXTS, TEXT], "array_join({0}, {1})", TEXT),
        ]
    )
}


def call(name: str, arguments: Sequence[Term]) -> Term:
    if template := _TEMPLATES.get((name, len(arguments))):
        given, sql, result = template
        if all(_suits(term.type, type) for term, type in zip(arguments, given, strict=True)):
            return Term(sql.format(*map(cast, arguments, given)), result)
    elif function := _FUNCTIONS.get(name):
        return function(*arguments)
    raise NotPortableError(f"it has no exact form of {name}()")


def _suits(given: TermType, wanted: TermType) -> bool:
    return given in (wanted, types.UNKNOWN) or (given, wanted) == (types.REAL, FLOAT)


def number(term: Term) -> Term:
    if term.type.kind not in NUMBERS:
        raise NotPortableError(f"{type_sql(term.type)} is no number")
    return term


def _positive(term: Term) -> int:
    if not isinstance(term.constant, int) or term.constant < 1:
        raise NotPortableError("it counts places in text differently below 1")
    return term.constant


def _coalesce(*terms: Term) -> Term:
    first, *others = mixed(terms)
    return Term(f"coalesce({', '.join(map(str, (first, *others)))})", first.type) if others else first


def _nullif(*terms: Term) -> Term:
    value, other = mixed(terms)
    return Term(f"nullif({value}, {other})", value.type)


def _concat_ws(separator: Term, *terms: Term) -> Term:
    """Join texts, leaving out those that are NULL."""
    return Term(f"array_join({array([cast(term, TEXT) for term in terms])}, {separator})", TEXT)


def _extreme(function: str, terms: Sequence[Term]) -> Term:
    """Return the least or the greatest of some integers, passing over NULL."""
    values = mixed(terms)
    if values[0].type != INTEGER:
        raise NotPortableError("it takes the least and greatest only of integers")
    return Term(f"{function}(filter({array(values)}, item -> item IS NOT NULL))", INTEGER)


def _pattern(term: Term, whole: bool = False) -> str:
    if not isinstance(term.constant, str):
        raise NotPortableError("a regular expression is no constant")
    return literal(translated(term.constant, whole))


def _regexp_replace(text: Term, pattern: Term, new: Term, flags: Term | None = None) -> Term:
    """Replace matches. Trino replaces every one, so the first alone is replaced only where there can be no other."""
    is_all = flags.constant == "g" if flags else pattern.constant.startswith("^") and "|" not in pattern.constant
    if not is_all or not isinstance(new.constant, str):
        raise NotPortableError("it cannot replace just the first match of a regular expression")
    first, *rest = new.constant.split("\\")
    if not all(part[:1].isdigit() for part in rest):
        raise NotPortableError("a replacement may mean something else there")
    groups = (f"coalesce(groups[{part[0]}], '') || {literal(part[1:])}" for part in rest)
    replacement = " || ".join([literal(first), *groups])
    return Term(f"regexp_replace({cast(text, TEXT)}, {_pattern(pattern)}, groups -> {replacement})", TEXT)


def _split_part(text: Term, separator: Term, place: Term) -> Term:
    return Term(
        let(text, lambda t: f"coalesce(split_part({t}, {separator}, {_positive(place)}), substr({t}, 1, 0))"), TEXT
    )


def _epoch_us(term: Term) -> Term:
    """Return the microseconds since 1970, or since midnight. Trino's own differences stop at milliseconds."""
    is_time = term.type == types.TIME
    start = "TIME '00:00:00'" if is_time else "TIMESTAMP '1970-01-01 00:00:00'"

    def since(x: str) -> str:
        seconds = f"date_diff('second', {start}, date_trunc('second', {x}))"
        return f"({seconds} * 1000000 + CAST(substr(CAST({x} AS varchar), -6) AS bigint))"

    return Term(let(term if is_time else cast(term, TIMESTAMP), since), INTEGER)


_FUNCTIONS: dict[str, Callable[..., Term]] = {
    **DOCUMENTS,
    "coalesce": _coalesce,
    "nullif": _nullif,
    "concat": lambda *terms: _concat_ws(Term("''", TEXT), *terms),
    "concat_ws": _concat_ws,
    "least": lambda *terms: _extreme("array_min", terms),
    "greatest": lambda *terms: _extreme("array_max", terms),
    "abs": lambda term: Term(f"abs({number(term)})", term.type),
    "try": lambda term: Term(f"try({term})", term.type),
    "cast_to_type": lambda term, like: term if like.type == types.UNKNOWN else cast(term, like.type, tries=True),
    "substr": lambda text, start, size: Term(f"substr({text}, {_positive(start)}, {_positive(size)})", TEXT),
    "split_part": _split_part,
    "regexp_matches": lambda text, p: Term(f"regexp_like({cast(text, TEXT)}, {_pattern(p)})", BOOLEAN),
    "regexp_full_match": lambda text, p: Term(f"regexp_like({cast(text, TEXT)}, {_pattern(p, True)})", BOOLEAN),
    "regexp_replace": _regexp_replace,
    "epoch_us": _epoch_us,
    **{part: lambda term, part=part: Term(f"{part}({cast(term, DATE)})", INTEGER) for part in ("year", "month", "day")},
}

AGGREGATES = {
    *("count", "min", "max", "sum", "fsum", "avg", "favg", "stddev_samp", "bool_and", "bool_or", "list"),
    *("arg_min", "arg_max", "arg_max_null", "row_number", "lag", "lead"),
}


@dataclass(frozen=True)
class _Modifiers:
    """What goes with an aggregate's call."""

    distinct: bool
    where: Term | None
    over: str

    def call(self, function: str, value: object) -> str:
        """Return a call. A window takes no FILTER, so the values of the rows that fail `where` are made NULL."""
        distinct = "DISTINCT " if self.distinct else ""
        argument = f"IF({self.where}, {value})" if self.where else value
        return f"{function}({distinct}{argument}){self.over}"


def aggregate(name: str, arguments: Sequence[Term], distinct: bool, where: Term | None, over: str) -> Term:
    """Return a call of an aggregate or window function."""
    modifiers = _Modifiers(distinct, where, over)
    value = arguments[0] if arguments else Term("1", INTEGER)
    kind = value.type.kind
    if name == "row_number":
        return Term(f"row_number(){over}", INTEGER)
    if name == "count":
        return Term(modifiers.call("count", cast(value, INTEGER) if kind is Kind.UNKNOWN else value), INTEGER)
    if kind is Kind.UNKNOWN:
        return Term(modifiers.call("min", "CAST(NULL AS boolean)"), types.UNKNOWN)
    if name in ("min", "max", "bool_and", "bool_or", "lag", "lead") and len(arguments) == 1:
        return _one_of_the_values(name, value, modifiers)
    if name.startswith("arg_") and arguments[1].type.kind is not Kind.FLOAT:
        return _value_at_extreme(name, value, arguments[1], modifiers)
    if name == "list" and not over and not distinct:
        return Term(f"array_agg({value}) FILTER (WHERE {where or 'TRUE'})", Nested("list", (value.type,)))
    return _statistic(name, value, modifiers)


def _one_of_the_values(name: str, value: Term, modifiers: _Modifiers) -> Term:
    sql = modifiers.call(name, value)
    if name == "max" and value.type.kind is Kind.FLOAT:  # NaN is the greatest
        has_nan = modifiers.call("bool_or", f"is_nan({value})")
        sql = f"IF({has_nan}, {cast(Term('nan()', FLOAT), value.type)}, {sql})"
    return Term(sql, value.type)


def _value_at_extreme(name: str, value: Term, order: Term, modifiers: _Modifiers) -> Term:
    """Return arg_min, arg_max or arg_max_null. Only the last may give a NULL value."""
    function = "min_by" if name == "arg_min" else "max_by"
    test = str(modifiers.where or "TRUE")
    if name != "arg_max_null":
        test += f" AND {value} IS NOT NULL"
    return Term(f"{function}({value}, IF({test}, {order})){modifiers.over}", value.type)


def _statistic(name: str, value: Term, modifiers: _Modifiers) -> Term:
    """Return a sum, a mean or a deviation. Exact numbers are summed in 38 digits, as DuckDB sums them."""
    kind = value.type.kind
    if kind is Kind.FLOAT and name in ("sum", "fsum", "avg", "favg", "stddev_samp"):
        return Term(modifiers.call(name.removeprefix("f"), cast(value, FLOAT)), FLOAT)
    if isinstance(value.type, types.Type) and kind in (Kind.INTEGER, Kind.DECIMAL) and name in ("sum", "avg"):
        wide = HUGE if kind is Kind.INTEGER else types.decimal(types.MAX_DIGITS, value.type.scale)
        total = Term(modifiers.call("sum", cast(value, wide)), wide)
        if name == "sum":
            return total
        return Term(f"({cast(total, FLOAT)} / {modifiers.call('count', value)})", FLOAT)
    raise NotPortableError(f"it has no exact form of {name}() for {type_sql(value.type)}")
