"""Floats spelled as the embedded workspace spells them. Trino's own text has another form, and at times more digits."""

from dwtools.core import types
from dwtools.core.types import Type
from dwtools.dialects.trino.terms import let, type_sql


def float_text(value: str, type: Type) -> str:
    """Return SQL for the fewest digits that give a float back."""

    def spell(x: str) -> str:
        finite = let(_shortest(f"abs({x})", type), _laid_out)
        size = f"CASE WHEN {x} = 0 THEN '0.0' WHEN is_infinite({x}) THEN 'inf' WHEN is_finite({x}) THEN {finite} END"
        return f"IF(is_nan({x}), 'nan', IF({x} < 0 OR 1e0 / {x} < 0, '-', '') || {size})"

    return let(f"CAST({value} AS double)", spell)


def _rounded(x: str, places: str) -> str:
    """Return SQL for text such as 1.50e+03. Java rounds a big whole double twice, so that goes as a decimal."""
    form = f"'%.' || CAST({places} AS varchar) || 'e'"
    whole = f"CAST(CAST({x} AS bigint) AS decimal(19, 0))"
    return (
        f"replace(IF({x} >= 1e16 AND {x} < {float(2**63)!r}, format({form}, {whole}), format({form}, {x})), ',', '.')"
    )


def _shortest(x: str, type: Type) -> str:
    """Return SQL that tries ever more digits, with an exponent, until they give the float back."""
    least_normal, sure = ("2.3e-308", 14) if type == types.FLOAT else ("1.2e-38", 5)

    def fits(text: str) -> str:
        return f"CAST({text} AS {type_sql(type)}) = {x}"

    def fitting(text: str) -> str:
        # Above a power of two the floats are further apart, so digits that are not the nearest may do.
        higher = f"regexp_replace({text}, '([0-8])e', last -> chr(codepoint(CAST(last[1] AS varchar(1))) + 1) || 'e')"
        found = f"element_at(filter(ARRAY[{text}, {higher}], digits -> {fits('digits')}), 1)"
        if type == types.FLOAT:
            return found
        # Where digits lie just between two reals, or a real just between two digits, DuckDB writes them all.
        every = f"replace(format('%.14e', {x}), ',', '.')"
        number = f"CAST({text} AS double)"
        is_edge = f"({fits(f'{number} * (1 + 1e-15)')}) <> ({fits(f'{number} * (1 - 1e-15)')})"
        is_tie = f"{fits(text)} AND regexp_like(substr({every}, places + 3), '^50*e')"
        return f"IF({x} < 1e15 AND ({is_edge} OR {is_tie}), {every}, {found})"

    return (
        f"reduce(sequence(IF({x} < {least_normal}, 0, {sure}), 19), CAST(NULL AS varchar), "
        f"(found, places) -> coalesce(found, {let(_rounded(x, 'places'), fitting)}), found -> found)"
    )


def _laid_out(text: str) -> str:
    """Return SQL that drops the exponent from such digits, where DuckDB would."""
    mantissa = f"rtrim(rtrim(split_part({text}, 'e', 1), '0'), '.')"
    exponent = f"split_part({text}, 'e', 2)"
    digits = f"replace({mantissa}, '.')"
    power = f"CAST({exponent} AS bigint)"
    return (
        f"CASE WHEN {power} NOT BETWEEN -4 AND 15 THEN {mantissa} || 'e' || {exponent} "
        f"WHEN {power} < 0 THEN '0.' || lpad({digits}, length({digits}) - {power} - 1, '0') "
        f"ELSE rpad({digits}, {power} + 1, '0') || '.' || coalesce(nullif(substr({digits}, {power} + 2), ''), '0') END"
    )


def every_digit(value: str) -> str:
    """Return SQL for a whole double's text.

    A big one is its mantissa, doubled again and again in parts of 18 digits.
    """

    def spell(x: str) -> str:
        bits = f"from_big_endian_64(to_ieee754_64(abs({x})))"
        base = 10**18
        unit = 2**52
        first = f"ARRAY[{bits} % {unit} + {unit}] || repeat(BIGINT '0', 17)"
        doubled = f"zip_with(n, BIGINT '0' || slice(n, 1, 17), (own, low) -> own * 2 % {base} + low * 2 / {base})"
        parts = f"reduce(sequence(1, {bits} / {unit} - 1075), {first}, (n, turn) -> {doubled}, n -> reverse(n))"
        digits = f"ltrim(array_join(transform({parts}, part -> lpad(CAST(part AS varchar), 18, '0')), ''), '0')"
        return f"IF(abs({x}) >= 1e18, IF({x} < 0, '-', '') || {digits}, CAST(CAST({x} AS bigint) AS varchar))"

    return let(value, spell)
